"""A recipe's run folder of each released format resumes, evaluates and predicts.

Commit ca708f4 wrote `format-1-demo/run`, and commit bf6d395 `format-2-demo/run`: from narrow.yaml on two ranks, stopped
by SIGTERM inside the first epoch. Only the two absolute paths in recipe.yaml were made relative. The same commits wrote
all that is `expected`. Never rewrite them.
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


@pytest.fixture(autouse=True, params=["format-1-demo", "format-2-demo"])
def stopped(request, tmp_path, monkeypatch):
    """What the released commit got from the stopped run, whose project is the working folder."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / request.param, tmp_path / "project"))
    write_market(Path("data"), 6)
    return json.loads(Path("expected/stopped.json").read_text())


@pytest.mark.parametrize("world_size", [2, 1])
def test_it_resumes_to_the_weights_of_its_unbroken_run(command_pools, world_size):
    before = log_of("run")
    succeed(command_pools[world_size], "launch", "narrow.yaml", "run.output_dir=run", "--resume", "auto")
    assert_close(load_file("run/model.safetensors"), load_file("expected/unbroken.safetensors"))
    # Their timings show that the first steps were not taken again.
    assert log_of("run")[:2] == before
    assert [line["step"] for line in log_of("run") if "loss" in line] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("choice", [[], ["--checkpoint", "run/checkpoints/step-00000002"]], ids=["last", "checkpoint"])
def test_it_gets_the_scores_that_it_got(command_pools, stopped, choice):
    assert json.loads(succeed(command_pools[2], "eval", "run", *choice)) == pytest.approx(stopped["scores"])


def test_it_predicts_what_it_predicted(command_pools, stopped):
    succeed(command_pools[1], "predict", "run", "data/query", "--out", "out")
    np.testing.assert_allclose(np.load("out/embeddings.npz")["embeddings"], stopped["embeddings"], rtol=0, atol=1e-9)
