"""The share of a run that the dry run, the split check and the comparisons of the ranks' weights take together."""

import argparse
import time
from functools import partial
from typing import Any

import torch
from _turns import Turn, report_of
from step import Work
from torch.nn import functional as F
from torch.utils.data import DataLoader

from safedist import SafeTrainer, TrainerConfig
from safedist._checks.drift import DriftWatch
from safedist._checks.inspector import Inspector
from safedist._runtime.tuning import keep_freed_memory

CHECKS = ((Inspector, "before_update"), (Inspector, "after_update"), (DriftWatch, "compare"))


def run(work: Work, steps: int, turn: Turn) -> None:
    class Trainer(SafeTrainer):
        def compute_loss(self, batch: Any) -> torch.Tensor:
            return F.cross_entropy(self.model(batch[0]), batch[1])

    def with_clock(method: Any) -> Any:
        def timed(*arguments: Any) -> None:
            started = time.perf_counter()
            method(*arguments)
            checking.append(time.perf_counter() - started)

        return timed

    checking: list[float] = []
    for kind, name in CHECKS:
        setattr(kind, name, with_clock(getattr(kind, name)))
    keep_freed_memory()
    model, loader = work.model(), DataLoader(work.dataset(), work.batch_size, shuffle=True)
    trainer = Trainer(model, work.optimizer(model), loader, TrainerConfig(max_steps=steps, checkpoint_every=10**6))
    started = time.perf_counter()
    trainer.fit()
    turn.report((checking, time.perf_counter() - started))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["mlp", "resnet18"])
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    for name, batch_size in (("mlp", 64), ("resnet18", 32)):
        if options.model in (None, name):
            checking, whole = report_of(partial(run, Work(name, batch_size, "cpu", 2), options.steps), 2)
            longest = ", ".join(f"{seconds:.2f}" for seconds in sorted(checking, reverse=True)[:4])
            share = f"{sum(checking):.2f} s = {sum(checking) / whole:.2%}"
            print(f"{name}, {options.steps} steps in {whole:.1f} s: checks take {share}, the longest {longest} s")
