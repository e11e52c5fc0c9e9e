"""A run folder of the first release resumes, evaluates and predicts.

That release wrote `format-1-demo/run` from narrow.yaml on two ranks, stopped by SIGTERM inside the first epoch. Only
the two absolute paths in its recipe.yaml were made relative. It also wrote all that is `expected`. Never rewrite them.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

from tests.commands import succeed
from tests.run_folder import log_of
from tests.tasks.drawn import write_market
from tests.training.cases import assert_close

FIXTURE = Path(__file__).parent / "format-1-demo"
STOPPED = json.loads((FIXTURE / "expected/stopped.json").read_text())


@pytest.fixture(autouse=True)
def released_project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "project"))
    write_market(Path("data"), 6)


@pytest.mark.parametrize("world_size", [2, 1])
def test_it_resumes_to_the_weights_of_its_unbroken_run(command_pools, world_size):
    before = log_of("run")
    succeed(command_pools[world_size], "launch", "narrow.yaml", "run.output_dir=run", "--resume", "auto")
    assert_close(load_file("run/model.safetensors"), load_file("expected/unbroken.safetensors"))
    # Their timings show that the first steps were not taken again.
    assert log_of("run")[:2] == before
    assert [line["step"] for line in log_of("run") if "loss" in line] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("choice", [[], ["--checkpoint", "run/checkpoints/step-00000002"]], ids=["last", "checkpoint"])
def test_it_gets_the_scores_that_it_got(command_pools, choice):
    assert json.loads(succeed(command_pools[2], "eval", "run", *choice)) == pytest.approx(STOPPED["scores"])


def test_it_predicts_what_it_predicted(command_pools):
    succeed(command_pools[1], "predict", "run", "data/query", "--out", "out")
    np.testing.assert_allclose(np.load("out/embeddings.npz")["embeddings"], STOPPED["embeddings"], rtol=0, atol=1e-9)
