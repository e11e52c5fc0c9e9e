"""The learning-rate schedule of the shipped recipes."""

import math
from collections.abc import Sequence
from typing import Literal

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

__all__ = ["warmup_then_decay"]


def warmup_then_decay(
    optimizer: Optimizer,
    total_steps: int,
    decay: Literal["cosine", "polynomial", "steps"] = "cosine",
    warmup_steps: int = 0,
    warmup_from: float = 0.1,
    hold: float = 0.0,
    final: float = 0.0,
    power: float = 0.9,
    milestones: Sequence[float] = (),
) -> LambdaLR:
    """A linear warm-up from `warmup_from` of the rate, times a decay.

    `cosine` and `polynomial` start after the share `hold` of the run and end at `final` of the rate. `steps` divides
    the rate by ten at each of the `milestones`, which are shares of the run too.
    """

    def factor(step: int) -> float:
        warmup = warmup_from + (1 - warmup_from) * step / warmup_steps if step < warmup_steps else 1.0
        if decay == "steps":
            return warmup * 0.1 ** sum(step >= round(milestone * total_steps) for milestone in milestones)
        done = min(max((step - hold * total_steps) / max((1 - hold) * total_steps, 1), 0.0), 1.0)
        left = (1 + math.cos(math.pi * done)) / 2 if decay == "cosine" else (1 - done) ** power
        return warmup * (final + (1 - final) * left)

    return LambdaLR(optimizer, factor)
