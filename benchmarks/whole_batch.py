"""What the cure costs: a step on the whole batch, beside one whose loss calls all_gather or all_sum by hand."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from _turns import Turn, megabytes, report_of, take_turns, with_spread
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from safedist import SafeTrainer, TrainerConfig, all_gather, all_sum
from safedist._runtime import communication

SIZE, CLASSES, SAMPLES_FOR_A_RANK = 64, 4, 16
Across = Callable[[Tensor], Tensor]


def convolutions(*widths: int, stride: int) -> list[nn.Module]:
    pairs = zip((3, *widths), widths, strict=False)
    return [layer for pair in pairs for layer in (nn.Conv2d(*pair, 3, stride, 1), nn.GroupNorm(4, pair[1]), nn.ReLU())]


def contrastive(model: nn.Module, batch: list[Tensor], gather: Across, _: Across) -> Tensor:
    first, second = (gather(F.normalize(model(view), dim=1)) for view in (batch[0], batch[0].flip(3)))
    return F.cross_entropy(first @ second.T / 0.1, torch.arange(len(first)))


def dice(model: nn.Module, batch: list[Tensor], _: Across, add: Across) -> Tensor:
    scores, truth = model(batch[0]).softmax(1), F.one_hot(batch[1].long(), CLASSES).movedim(-1, 1)
    both, each = add(torch.stack([(scores * truth).sum((0, 2, 3)), (scores + truth).sum((0, 2, 3))]))
    return 1 - ((2 * both + 1) / (each + 1)).mean()


MODELS: dict[str, Callable[[], list[nn.Module]]] = {
    "contrastive": lambda: [*convolutions(64, 128, 256, 256, stride=2), nn.Flatten(), nn.Linear(256 * 16, 128)],
    "dice": lambda: [*convolutions(32, 32, 32, 32, stride=1), nn.Conv2d(32, CLASSES, 1)],
}
LOSSES = {"contrastive": contrastive, "dice": dice}


def trainer_for(name: str, is_by_hand: bool, batch_size: int, steps: int = 10**6) -> SafeTrainer:
    across = (all_gather, all_sum) if is_by_hand else (lambda x: x, lambda x: x)

    class Trainer(SafeTrainer):
        def compute_loss(self, batch: Any) -> Tensor:
            return LOSSES[name](self.model, batch, *across)

    torch.manual_seed(0)
    model, count = nn.Sequential(*MODELS[name]()), 8 * batch_size
    labels = torch.randint(CLASSES, (count, SIZE, SIZE), dtype=torch.uint8)
    loader = DataLoader(TensorDataset(torch.randn(count, 3, SIZE, SIZE), labels), batch_size)
    config = TrainerConfig(device="cpu", max_steps=steps, checkpoint_every=10**6)
    return Trainer(model, torch.optim.SGD(model.parameters(), 1e-3), loader, config)


def timed(name: str, is_by_hand: bool, batch_size: int, turn: Turn) -> None:
    trainer = trainer_for(name, is_by_hand, batch_size)
    trainer.after_step(turn)
    trainer.fit()


def measured(name: str, is_by_hand: bool, batch_size: int, turn: Turn) -> None:
    """Reports the peak memory of a run with its checks, and the bytes of the collectives' tensors in its third step."""
    idle, sizes, start = megabytes("VmRSS"), [0], communication._launch

    def counting(operation: Any, purpose: Any, device: Any, *arguments: Any) -> Any:
        first = arguments[0]
        sizes[-1] += sum(tensor.nbytes for tensor in (first if isinstance(first, list) else [first]))
        return start(operation, purpose, device, *arguments)

    communication._launch = counting
    trainer = trainer_for(name, is_by_hand, batch_size, steps=3)
    trainer.after_step(lambda: sizes.append(0))
    trainer.fit()
    turn.report((megabytes("VmHWM") - idle, sizes[2] / 1e6))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--samples", type=int, default=SAMPLES_FOR_A_RANK, help="for each rank")
    parser.add_argument("--ranks", type=int, nargs="*", default=[2, 8], help="at which to measure memory and traffic")
    options = parser.parse_args()
    ways = {"by hand": True, "cured": False}
    for name in LOSSES:
        jobs = {way: partial(timed, name, is_by_hand, 2 * options.samples) for way, is_by_hand in ways.items()}
        seconds = take_turns(jobs, 2, options.steps)
        ratios = [cured / by_hand for by_hand, cured in zip(*seconds.values(), strict=True)]
        by_hand_ms = with_spread([1e3 * own for own in seconds["by hand"]], ".0f")
        print(f"{name}, 2 ranks: by hand {by_hand_ms} ms; cured, {with_spread(ratios, '.2f')} of that")
        for ranks in options.ranks:
            for way, is_by_hand in ways.items():
                memory, traffic = report_of(partial(measured, name, is_by_hand, ranks * options.samples), ranks)
                print(f"  {ranks} ranks, {way}: rank 0 peaks at {memory:.0f} MB, and gets {traffic:.2f} MB in a step")
