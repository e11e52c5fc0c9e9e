"""`predict --nproc`: a trainer that knows nothing of ranks, one that shares its work, and a failure on one rank."""

from pathlib import Path

import pytest
import torch

from safedist._cli.recipe.predicting import predict
from safedist.tasks.depth import DepthTrainer
from tests.cli.harness import safedist
from tests.commands import command, succeed

OWN_TRAINERS = """

class Appending(Regression):
    def predict(self, inputs, out):
        with open(out / "lines", "a") as lines:
            print(self.collect(lambda names: list(names), DataLoader([path.name for path in inputs], 2)), file=lines)


class Sharing(Regression):
    def predict_on_all_ranks(self, inputs, out):
        self.collect(lambda texts: [*map(float, texts)], DataLoader([path.read_text() for path in inputs], 2))
"""


def test_an_own_predict_runs_once_and_a_failure_on_one_rank_is_told_once(project, command_pools, start):
    with open("toy.py", "a") as code:
        code.write(OWN_TRAINERS)
    Path("good").write_text("1")
    Path("bad").write_text("one")
    two, line = command_pools[2], ["predict", "run", "good", "bad", "--out", "out"]
    succeed(two, "launch", "toy.yaml", "run.max_steps=1")

    done = command(two, *line, "trainer=toy.Appending")
    assert (done.status, done.stderr.count("The predictions are in")) == (0, 1), done.stderr
    assert Path("out/lines").read_text() == "['good', 'bad']\n"

    status, _, stderr = start(*line, "trainer=toy.Sharing", "--nproc", "2").finish()
    assert (status, stderr.count("SafedistError"), "The predictions are in" in stderr) == (1, 1, False), stderr
    assert "rank 1 failed" in stderr and "could not convert string to float: 'one'" in stderr

    status, _, stderr = safedist(*line, "--ema")
    assert (status, "has no averaged weights. Train with run.ema_decay" in stderr) == (1, True), stderr


class Inheriting(DepthTrainer):
    def _write_predictions(self, inputs, out, each, workers, is_first):
        (out / "inherited").write_text(str([torch.get_num_threads() for _ in inputs]))


class Replacing(Inheriting):
    def predict(self, inputs, out):
        (out / "own").write_text(str(torch.get_num_threads()))


def predict_with_two_threads(kind, out):
    trainer = kind(torch.nn.Linear(1, 1))
    torch.set_num_threads(2)
    try:
        predict(trainer, [out] * 3, out)
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize(("kind", "files"), [(Inheriting, {"inherited": "[1, 1, 1]"}), (Replacing, {"own": "2"})])
def test_shared_work_takes_one_thread_and_never_passes_by_a_subclasss_predict(pools, tmp_path, kind, files):
    pools[1].run(predict_with_two_threads, kind, tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files
