"""Following one metric through an evaluation, to tell what this rank added to its states."""

from collections.abc import Mapping, Sized
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric, NormalizedRootMeanSquaredError, PearsonCorrCoef
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_max, dim_zero_mean, dim_zero_min, dim_zero_sum

from safedist._evaluation.internals import default_of, is_users, plain_attributes, reductions_of, take_over
from safedist._runtime.fingerprints import fingerprint

RULELESS = (None, dim_zero_mean, torch.mean, dim_zero_cat)
"""Reductions that cannot merge a state of fixed size, unless it is the same on every rank."""


@dataclass
class Contribution:
    """What one rank added to one metric."""

    updates: int
    states: dict[str, Any]
    """For a state that grows, its new entries by the number of their batch. For a sum, its increase."""
    unmergeable: dict[str, int | None]
    """The digest of each value that changed and has no rule for merging. It is None if the value accumulates."""
    start: int
    """The digest of the states after the reset, which a metric may let some outlive."""
    fault: str | None
    """What the metric did that rules out merging, and the cure."""


class Recording:
    """Starts just after the metric's reset."""

    def __init__(self, metric: Metric) -> None:
        self.metric = metric
        self.reductions = reductions_of(metric)
        self.start: dict[str, Any] = {}
        self._lengths: dict[str, list[tuple[int, int]]] = {}
        self._first_entries: dict[str, int] = {}
        self._inside = len(take_over(metric))
        for name in self.reductions:
            self._follow(name, getattr(metric, name))
        self._at_start = self._digests()
        self._after_first_batch: dict[str, int] | None = None
        # After one batch, a count that is equal on all ranks by chance looks like a constant, but for its start.
        self._likely_counts = {
            name for name, value in self._ruleless().items() if is_users(metric) and _is_blank(value)
        }

    @property
    def outlives_reset(self) -> bool:
        return type(self.metric).reset is not Metric.reset

    @property
    def growing_states(self) -> list[str]:
        return list(self._lengths)

    @property
    def mergeable_states(self) -> list[str]:
        def is_sound(name: str) -> bool:
            rule, state = self.reductions[name], torch.as_tensor(getattr(self.metric, name))
            return rule in (dim_zero_sum, dim_zero_min, dim_zero_max) or (
                rule not in RULELESS and adds_nothing(rule, [state], self.start[name])
            )

        is_pooled = isinstance(self.metric, PearsonCorrCoef | NormalizedRootMeanSquaredError)
        return [
            name
            for name in self.start
            # Pearson's largest distance from a running mean only scales its sums.
            if name in self._lengths or (not name.startswith("max_abs_dev") if is_pooled else is_sound(name))
        ]

    def _follow(self, name: str, state: Any) -> None:
        start = self.start[name] = list(state) if isinstance(state, list) else torch.as_tensor(state).clone()
        if isinstance(start, list) or (self.reductions[name] is dim_zero_cat and not start.numel()):
            self._lengths[name] = [(-1, len(start))]

    def _ruleless(self) -> dict[str, Any]:
        values = plain_attributes(self.metric)
        for name, value in list(values.items()) if is_users(self.metric) else ():
            values |= _fields(name, value)
        if not isinstance(self.metric, PearsonCorrCoef | NormalizedRootMeanSquaredError):
            for name, reduction in self.reductions.items():
                if name not in self._lengths and reduction in RULELESS:
                    values[name] = getattr(self.metric, name)
        return values

    def _digests(self) -> dict[str, int]:
        return {name: digest(value) for name, value in self._ruleless().items()}

    def note_batch(self, number: int) -> None:
        # update() may itself declare states, once it knows their shape.
        for name in list(self.reductions)[len(self.start) :]:
            self._follow(name, default_of(self.metric, name))
        for name, lengths in self._lengths.items():
            state = getattr(self.metric, name)
            if len(state) != lengths[-1][1]:
                lengths.append((number, len(state)))
                if name not in self._first_entries:
                    self._first_entries[name] = digest(state[:])
        if self._after_first_batch is None and self.metric.update_called:
            self._after_first_batch = self._digests()

    def was_updated(self) -> bool:
        if self.metric.update_called:
            return True
        # A wrapper does not count its updates, and a class may fill its states by a method of its own.
        return self._digests() != self._at_start or any(
            digest(getattr(self.metric, name)) != digest(start) for name, start in self.start.items()
        )

    def share(self) -> Contribution | None:
        if not self.was_updated():
            return None
        unmergeable: dict[str, int | None] = {}
        for name, latest in self._digests().items():
            if latest != self._at_start.get(name):
                kept_changing = self._after_first_batch and latest != self._after_first_batch.get(name)
                unmergeable[name] = None if kept_changing or name in self._likely_counts else latest
        added = {name: self._added_to(name) for name in self.start}
        return Contribution(self.metric.update_count, added, unmergeable, digest(self.start), self._fault())

    def _fault(self) -> str | None:
        if len(take_over(self.metric)) != self._inside:
            return "makes metrics in update(), so the ranks may hold different ones.\nMake them all in __init__."
        for name, first in self._first_entries.items():
            lengths = [length for _, length in self._lengths[name]]
            if lengths != sorted(lengths) or digest(getattr(self.metric, name)[: lengths[1]]) != first:
                return (
                    f"changes the earlier entries of its state {name!r}, so the ranks' entries cannot be joined.\n"
                    "Only append in update(), and join, sort or add up in compute()."
                )
        return None

    def _added_to(self, name: str) -> Any:
        state, start = getattr(self.metric, name), self.start[name]
        if name in self._lengths:
            return {number: state[first:last] for (_, first), (number, last) in pairwise(self._lengths[name])}
        state = torch.as_tensor(state)
        return state - start if self.reductions[name] is dim_zero_sum and start.any() else state


def adds_nothing(reduction: Any, states: list[Tensor], start: Tensor) -> bool:
    """A sound rule gives the same result with one more rank that has seen nothing. A mean does not."""
    merged = reduction(torch.stack(states))
    padded = reduction(torch.stack([*states, start.to(states[0]).expand_as(states[0])]))
    return merged.shape == padded.shape == states[0].shape and merged.allclose(padded, equal_nan=True)


def digest(value: Any) -> int:
    if isinstance(value, Mapping):
        value = list(value.items())
    return fingerprint([value, _size(value)])


def _size(value: Any) -> int:
    return len(value) if isinstance(value, Sized) and not isinstance(value, Tensor | np.ndarray | type) else 0


def _is_blank(value: Any) -> bool:
    """Whether it is how a count or a collection starts."""
    if isinstance(value, Tensor | np.ndarray):
        return not value.any()
    if type(value) in (int, float):
        return value == 0
    return isinstance(value, Sized) and not isinstance(value, str | tuple | type) and not len(value)


def _fields(name: str, value: Any) -> dict[str, Any]:
    """What a helper object holds, by its path. Its collections may be huge, so they stand for their lengths."""
    if callable(value) or isinstance(value, Tensor):
        return {}
    return {f"{name}.{key}": _size(field) or field for key, field in getattr(value, "__dict__", {}).items()}
