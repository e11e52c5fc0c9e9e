"""The numbers of an update that only the device knows: the losses, and whether the gradient is finite."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from safedist._runtime import world
from safedist._runtime.activity import wait_for
from safedist._step.messages import Post
from safedist._step.terms import TermKey
from safedist._step.weighting import Weighting
from safedist._step.window import Window

_RATES_AGREE_TO = 1e-12


class Results(NamedTuple):
    """A ledger as the host has read it. It is the same on every rank."""

    values: dict[TermKey, float]
    counts: dict[TermKey, float]
    gradient_norm: float
    """Unscaled, and before clipping."""
    have_rates_diverged: bool

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.gradient_norm + sum(self.values.values()))

    @property
    def losses(self) -> dict[str, float]:
        losses: dict[str, float] = {}
        for key, value in self.values.items():
            losses[key.name] = losses.get(key.name, 0.0) + value
        return losses


class Ledger:
    """One small sum that travels beside the gradients."""

    def __init__(self, window: Window, weighting: Weighting, is_void: bool, post: Post) -> None:
        """A rank that `is_void` makes every rank's device skip the update."""
        terms = self._terms = window.plan.terms
        self._divided = weighting.divided
        zero = torch.zeros((), dtype=torch.float64, device=window.device)
        totals, counts = ([_added(own[key], zero) for key in terms] for own in (weighting.totals, weighting.counts))
        rate = _added(
            [own.to(zero).reshape(()) for own in window.program.optimizers.tensor_rates(window.optimizer)], zero
        )
        square = zero if rate is zero else rate.square()
        sums = torch.stack([*totals, *counts, rate, square, zero + math.nan if is_void else zero])
        self._message, self._device = post.send(sums), window.device

    def count_of(self, key: TermKey) -> Tensor:
        return self._message.summed()[len(self._terms) + self._terms.index(key)]

    def close(self, norm: Tensor, present: list[TermKey]) -> None:
        """Adds the gradient's norm, and notes which terms some rank had."""
        self._present = present
        self._numbers = torch.cat([self._message.summed(), norm.to(self._device, torch.float64)[None]])

    def is_unsound(self) -> Tensor:
        """On the device."""
        return self._numbers.sum().isfinite().logical_not_()

    def read(self) -> Results:
        """It waits for the device."""
        return self._results(wait_for(self._numbers.tolist))

    def send_to_host(self) -> None:
        self._numbers, self._arrival = self._numbers.to("cpu", non_blocking=True), torch.Event(self._device)
        self._arrival.record()

    def has_arrived(self) -> bool:
        return self._arrival.query()

    def receive(self) -> Results:
        """It waits only for the end of its own update, and not for what has been queued since."""
        if not self._arrival.query():
            wait_for(self._arrival.synchronize)
        return self.read()

    def _results(self, numbers: list[float]) -> Results:
        size, (*_, rates, squares, _, norm) = len(self._terms), numbers
        counts = dict(zip(self._terms, numbers[size : 2 * size], strict=True))
        values = {
            key: total if key not in self._divided else total / counts[key] if counts[key] else total * 0.0
            for key, total in zip(self._terms, numbers[:size], strict=True)
            if key in self._present
        }
        return Results(values, counts, norm, world.size() * squares > rates**2 * (1 + _RATES_AGREE_TO))


def _added(values: list[Tensor], zero: Tensor) -> Tensor:
    return sum(values[1:], values[0]) if values else zero
