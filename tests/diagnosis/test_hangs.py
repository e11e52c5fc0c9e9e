"""Three ranks with no launcher to help them: a hang ends them all, with one report of who is where."""

import atexit
import os
import signal
import sys
import time
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torchmetrics import MeanMetric

from tests.ranks import CONTEXT, become_rank, free_port, kill_tree, rank_environment
from tests.training.cases import Case, CaseTrainer, layers

TIMEOUT = 2


class Faulty(Case):
    fault = None

    def model(self):
        spare = {"spare": None} if self.fault == "all slow" else {}
        return layers(body=None, norm=nn.BatchNorm1d(4) if self.fault == "branch" else nn.Tanh(), **spare)

    def loss(self, model, batch, step):
        hidden = model.body(batch[0])
        if not (step == 3 and dist.get_rank() == 1):
            hidden = model.norm(hidden)
        return hidden.square().mean()


class Trainer(CaseTrainer):
    def train_step(self, batches):
        fault = self.case.fault
        if self.step == 3:
            Path("fault").touch()
            if fault == "all slow":
                time.sleep(2 * TIMEOUT)
            elif fault == "no memory" and self.rank == 0:
                torch.empty(2**60, dtype=torch.uint8)
            elif self.rank == 1 and hasattr(self, fault):
                getattr(self, fault)()
        super().train_step(batches)

    def eval_step(self, batch):
        self.metrics["mean"].update(batch[0])

    def reduce_alone(self):
        dist.all_reduce(torch.ones(1))

    def evaluate_alone(self):
        self.evaluate()

    def freeze_alone(self):
        self.model.body.bias.requires_grad_(False)

    def freeze_up(self):
        os.kill(os.getpid(), signal.SIGSTOP)


def be_rank(environment, folder, fault):
    become_rank(environment, folder)
    os.dup2(os.open("stderr", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    case = Faulty(fault=fault, timeout_seconds=600, unused_parameters="ignore")
    try:
        # Starting beside other jobs is slow and uneven, so the short limit comes once the ranks have met.
        case.trainer().check()
        case.settings["timeout_seconds"] = TIMEOUT
        case.trainer(Trainer, val_loader=case.loader(), metrics={"mean": MeanMetric()}).fit()
    except Exception:
        sys.excepthook(*sys.exc_info())
        # multiprocessing leaves these out, and a script would not.
        atexit._run_exitfuncs()
        sys.exit(1)


class Ending(NamedTuple):
    statuses: list
    stderr: str
    seconds_after_fault: float


def run_to_the_end(folder, fault):
    port = free_port()
    ranks = [CONTEXT.Process(target=be_rank, args=(rank_environment(n, 3, port), folder, fault)) for n in range(3)]
    try:
        for rank in ranks:
            rank.start()
        deadline = time.monotonic() + 60
        for rank in ranks:
            rank.join(max(deadline - time.monotonic(), 0))
        seconds = time.time() - (folder / "fault").stat().st_mtime
        return Ending([rank.exitcode for rank in ranks], (folder / "stderr").read_text(), seconds)
    finally:
        for rank in ranks:
            if rank.is_alive():
                kill_tree(rank.pid)


@pytest.mark.parametrize(
    "fault, own_words, others_words",
    [
        ("reduce_alone", "dist.all_reduce(torch.ones(1))", "summing gradients"),
        ("evaluate_alone", "self.evaluate()", "summing gradients"),
        ("freeze_alone", "with a new set of trained parameters", "summing gradients"),
        ("branch", "summing gradients", "hidden = model.norm(hidden)"),
        ("freeze_up", "did not answer", "summing gradients"),
    ],
)
def test_a_hang_is_named_with_each_ranks_place(tmp_path, fault, own_words, others_words):
    statuses, stderr, seconds = run_to_the_end(tmp_path, fault)
    assert statuses == [1, -signal.SIGKILL if fault == "freeze_up" else 1, 1], stderr
    assert seconds < TIMEOUT + 10
    before, report = stderr.split("SafedistError:")
    others, own = report.split("\n  rank 1: ")
    assert "ranks 0 and 2: at step 3" in others
    assert others_words in others
    assert own_words in own
    assert own.endswith("raise timeout_seconds.\n")
    assert fault == "freeze_up" or "for the others. The job ends after 2 s" in before


def test_a_rank_without_memory_ends_the_others(tmp_path):
    statuses, stderr, seconds = run_to_the_end(tmp_path, "no memory")
    assert statuses == [1, 1, 1], stderr
    assert seconds < 10
    _, report = stderr.split("\nSafedistError:")
    assert report.startswith(" rank 0 failed at step 3")
    assert "can't allocate memory" in report


def test_neither_ranks_that_are_all_slow_nor_an_idle_module_raise_an_alarm(tmp_path):
    statuses, stderr, _ = run_to_the_end(tmp_path, "all slow")
    assert statuses == [0, 0, 0], stderr
    assert "Safedist" not in stderr
    assert "Warning" not in stderr
