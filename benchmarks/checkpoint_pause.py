"""How long training stands still for a checkpoint of ResNet-50 with Adam, beside `torch.save`."""

import time
from pathlib import Path
from typing import Any

import torch
import torchvision
from _turns import Turn, report_of, with_spread
from torch.utils.data import DataLoader

from safedist import SafeTrainer, TrainerConfig

ROUNDS = 12


class Trainer(SafeTrainer):
    """Every other step ends in a checkpoint. The time between two steps is then the pause."""

    pauses: list[float]
    saves: list[float]
    ended = 0.0

    def compute_loss(self, batch: Any) -> torch.Tensor:
        return self.model(batch).square().mean()

    def train_step(self, batches: list[Any]) -> None:
        if self.step and self.step % 2 == 0:
            self.pauses.append(time.perf_counter() - self.ended)
            while not Path(self.config.output_dir, f"checkpoints/step-{self.step:08d}").exists():
                time.sleep(0.05)
        elif self.step and self.rank == 0:
            started = time.perf_counter()
            state = {"model": self.model.state_dict(), "optimizer": self.optimizers["default"].state_dict()}
            torch.save(state, "plain.pt")
            self.saves.append(time.perf_counter() - started)
            Path("plain.pt").unlink()
        super().train_step(batches)
        self.ended = time.perf_counter()


def measure(turn: Turn) -> None:
    model = torchvision.models.resnet50()
    config = TrainerConfig(max_steps=2 * ROUNDS + 1, checkpoint_every=2, keep_checkpoints=1, output_dir="run")
    trainer = Trainer(model, torch.optim.Adam(model.parameters()), DataLoader(torch.randn(400, 3, 32, 32), 4), config)
    trainer.pauses, trainer.saves = [], []
    trainer.fit()
    turn.report((trainer.pauses, trainer.saves))


if __name__ == "__main__":
    pauses, saves = report_of(measure, ranks=2)
    ratios = [pause / save for pause, save in zip(pauses, saves, strict=True)]
    print(f"median (quartiles) of {ROUNDS} checkpoints on 2 ranks")
    print(f"  torch.save  {with_spread([1e3 * value for value in saves], '.0f')} ms")
    print(f"  safedist    {with_spread([1e3 * value for value in pauses], '.0f')} ms  {with_spread(ratios, '.2f')}")
    print(f"  the first, which allocates its copy: {1e3 * pauses[0]:.0f} ms")
