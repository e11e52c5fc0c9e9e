"""Time and memory of `fit` on 2 ranks, with ten times the steps, samples and parameter tensors."""

import time
from functools import partial
from typing import Any

import numpy as np
import psutil
import torch
from _turns import Turn, report_of
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanSquaredError

from safedist import SafeTrainer, TrainerConfig

ROUNDS = 9


class Trainer(SafeTrainer):
    def compute_loss(self, batch: Any) -> torch.Tensor:
        return self.model(batch[0]).square().mean()

    def eval_step(self, batch: Any) -> None:
        self.metrics["error"].update(self.model(batch[0]), batch[0])


def measure(turn: Turn, steps: int | None = None, samples: int = 6400, tensors: int = 10) -> None:
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(tensors // 2)))
    loader = DataLoader(TensorDataset(torch.randn(samples, 8)), 64, shuffle=True)
    config = TrainerConfig(max_steps=steps, max_epochs=None if steps else 1, device="cpu")
    optimizer, metrics = torch.optim.Adam(model.parameters()), {"error": MeanSquaredError()}
    trainer = Trainer(model, optimizer, loader, config, val_loader=loader, metrics=metrics)
    started = time.perf_counter()
    trainer.fit()
    turn.report((time.perf_counter() - started, psutil.Process().memory_info().rss / 2**20))


def compare(name: str, size: int) -> str:
    """The two sizes take turns, so that a slow spell of the machine falls on both."""
    rounds = [[report_of(partial(measure, **{name: n}), ranks=2) for n in (size, 10 * size)] for _ in range(ROUNDS)]
    ratios = [large[0] / small[0] for small, large in rounds]
    (seconds, memory), (more_seconds, more_memory) = np.median(rounds, axis=0)
    return (
        f"{size:,} to {10 * size:,} {name}: {seconds:.1f} to {more_seconds:.1f} s, {np.median(ratios):.1f} times "
        f"({min(ratios):.1f} to {max(ratios):.1f}), {memory:.0f} to {more_memory:.0f} MiB"
    )


if __name__ == "__main__":
    for name, size in (("steps", 400), ("samples", 12_800), ("tensors", 100)):
        print(compare(name, size), flush=True)
