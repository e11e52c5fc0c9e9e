"""`check` and `verify` on the first fit of a script."""

from pathlib import Path

import pytest

from tests.cli.harness import safedist

SCRIPT = """
import sys
import torch
from torch.utils.data import DataLoader, TensorDataset
from safedist import SafeTrainer, TrainerConfig

class Trainer(SafeTrainer):
    def compute_loss(self, batch):
        errors = (self.model(batch[0] + torch.randn_like(batch[0])) - 1).square()
        return {"error": getattr(errors, sys.argv[1])()}

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Dropout(), torch.nn.Linear(3, 1))
loader = DataLoader(TensorDataset(torch.randn(12, 3)), 6)
config = TrainerConfig(max_epochs=1, output_dir="run", split_check="error")
Trainer(model, torch.optim.SGD(model.parameters(), 0.1), loader, config).fit("auto")
open("after", "w")
"""


@pytest.fixture(autouse=True)
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(SCRIPT)


def test_check_names_a_summed_term_and_writes_no_run():
    done = safedist("check", "train.py", "--", "sum")
    assert (done.status, "Finding: the term error is" in done.stdout) == (1, True), done.stderr
    assert not Path("run").exists() and not Path("after").exists()


def test_verify_sees_through_dropout_and_noise_and_writes_no_run():
    done = safedist("verify", "train.py", "--", "mean")
    assert "One process against 2," in done.stdout, done
    assert (done.status, "step 3: same" in done.stdout) == (0, True), done.stdout + done.stderr
    assert not Path("run").exists() and not Path("after").exists()


@pytest.mark.parametrize(
    "text, words", [("print('hello')", "ended without calling fit"), ("{}['planted']", "failed by itself")]
)
def test_a_script_that_does_not_reach_fit_gets_a_message(text, words):
    Path("train.py").write_text(text)
    done = safedist("check", "train.py", "--nproc", "1")
    assert (done.status, done.stdout) == (1, "")
    assert f"SafedistError: train.py {words}" in done.stderr
