"""Time and memory of `fit` on 2 ranks, with ten times the steps, samples and parameter tensors."""

import statistics
import time
from functools import partial
from typing import Any

import psutil
import torch
from _turns import Turn, report_of
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanSquaredError

from safedist import SafeTrainer, TrainerConfig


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


def median_of_three(**size: int) -> list[float]:
    results = [report_of(partial(measure, **size), ranks=2) for _ in range(3)]
    return [statistics.median(column) for column in zip(*results, strict=True)]


if __name__ == "__main__":
    for name, size in (("steps", 400), ("samples", 12_800), ("tensors", 100)):
        (seconds, memory), (more_seconds, more_memory) = (median_of_three(**{name: n}) for n in (size, 10 * size))
        print(
            f"{size:,} to {10 * size:,} {name}: {seconds:.1f} to {more_seconds:.1f} s ({more_seconds / seconds:.1f} "
            f"times), {memory:.0f} to {more_memory:.0f} MiB"
        )
