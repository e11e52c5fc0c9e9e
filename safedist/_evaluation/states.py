"""One metric's states, recorded on each rank and merged into what one process would hold.

This is the only module that touches torchmetrics' private attributes.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import ClasswiseWrapper, Metric, MetricCollection, NormalizedRootMeanSquaredError, PearsonCorrCoef
from torchmetrics.aggregation import SumMetric
from torchmetrics.image import RootMeanSquaredErrorUsingSlidingWindow
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_max, dim_zero_mean, dim_zero_min, dim_zero_sum

from safedist._evaluation.signatures import fields, is_blank, signature
from safedist.errors import SafedistError

_UNWEIGHTED = (None, dim_zero_mean, torch.mean)


def _never_distributed() -> bool:
    return False


def take_over(root: Metric | MetricCollection) -> list[Metric]:
    """Stops the metric and those inside it from communicating or sharing states, and returns them all."""
    metrics = []
    for module in _walk(root, set()):
        if isinstance(module, MetricCollection):
            # Groups are found from the first batch, so they would differ between ranks.
            module._enable_compute_groups, module._groups_checked, module._groups = False, False, {}
        elif isinstance(module, Metric):
            module.distributed_available_fn = _never_distributed
            metrics.append(module)
    return metrics


def _walk(value: Any, seen: set[int]) -> Iterator[nn.Module]:
    if id(value) in seen:
        return
    if isinstance(value, nn.Module):
        seen.add(id(value))
        yield value
        inside = [*value._modules.values(), *(_attributes(value).values() if isinstance(value, Metric) else ())]
    else:
        inside = list(value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ())
    for item in inside:
        if isinstance(item, nn.Module | dict | list | tuple):
            yield from _walk(item, seen)


def reset(metric: Metric) -> None:
    metric.reset()
    # Composed metrics pass the call on and keep their own count.
    metric._update_count = 0


def _reductions(metric: Metric) -> Mapping[str, Any]:
    # This wrapper lists its child's states as its own.
    return {} if isinstance(metric, ClasswiseWrapper) else metric._reductions


@cache
def _housekeeping() -> frozenset[str]:
    return frozenset(vars(SumMetric())) - {"sum_value", "nan_strategy", "state_name"}


def _attributes(metric: Metric) -> dict[str, Any]:
    """What the metric's own class keeps on it, other than through add_state."""
    skipped = _housekeeping() | metric._defaults.keys()
    if isinstance(metric, RootMeanSquaredErrorUsingSlidingWindow):
        # It is added up, but has no part in the result.
        skipped |= {"rmse_map"}
    return {name: value for name, value in {**vars(metric), **metric._buffers}.items() if name not in skipped}


def is_users(metric: Metric) -> bool:
    return not type(metric).update.__module__.startswith("torchmetrics.")


@dataclass
class Share:
    """What one rank added to one metric."""

    updates: int
    states: dict[str, Any]
    """For a state that grows, its new entries by the number of their batch. For a sum, its increase."""
    unmergeable: dict[str, int | None]
    """The signature of each value that changed and has no rule for merging. It is None if the value accumulates."""
    start: int
    """The signature of the states after the reset, which a metric may let some outlive."""
    fault: str | None
    """What the metric did that rules out merging, and the cure."""


class Recording:
    """Follows a metric through one evaluation on this rank, from just after its reset."""

    def __init__(self, metric: Metric) -> None:
        self.metric = metric
        self._reductions = _reductions(metric)
        self._start: dict[str, Any] = {}
        self._lengths: dict[str, list[tuple[int, int]]] = {}
        self._first_entries: dict[str, int] = {}
        self._inside = len(take_over(metric))
        for name in self._reductions:
            self._follow(name, getattr(metric, name))
        self._at_start = self._signatures()
        self._after_first_batch: dict[str, int] | None = None
        # After one batch, a count that is equal on all ranks by chance looks like a constant, but for its start.
        self._likely_counts = {name for name, value in self._ruleless().items() if is_users(metric) and is_blank(value)}

    @property
    def outlives_reset(self) -> bool:
        return type(self.metric).reset is not Metric.reset

    def _follow(self, name: str, state: Any) -> None:
        start = self._start[name] = list(state) if isinstance(state, list) else torch.as_tensor(state).clone()
        if isinstance(start, list) or (self._reductions[name] is dim_zero_cat and not start.numel()):
            self._lengths[name] = [(-1, len(start))]

    def _ruleless(self) -> dict[str, Any]:
        values = _attributes(self.metric)
        for name, value in list(values.items()) if is_users(self.metric) else ():
            values |= fields(name, value)
        if not isinstance(self.metric, PearsonCorrCoef | NormalizedRootMeanSquaredError):
            for name, reduction in self._reductions.items():
                if name not in self._lengths and reduction in (*_UNWEIGHTED, dim_zero_cat):
                    values[name] = getattr(self.metric, name)
        return values

    def _signatures(self) -> dict[str, int]:
        return {name: signature(value) for name, value in self._ruleless().items()}

    def note_batch(self, number: int) -> None:
        # update() may itself declare states, once it knows their shape.
        for name in list(self._reductions)[len(self._start) :]:
            self._follow(name, self.metric._defaults[name])
        for name, lengths in self._lengths.items():
            state = getattr(self.metric, name)
            if len(state) != lengths[-1][1]:
                lengths.append((number, len(state)))
                if name not in self._first_entries:
                    self._first_entries[name] = signature(state[:])
        if self._after_first_batch is None and self.metric.update_called:
            self._after_first_batch = self._signatures()

    def _was_updated(self) -> bool:
        if self.metric.update_called:
            return True
        # A wrapper does not count its updates, and a class may fill its states by a method of its own.
        return self._signatures() != self._at_start or any(
            signature(getattr(self.metric, name)) != signature(start) for name, start in self._start.items()
        )

    def share(self) -> Share | None:
        if not self._was_updated():
            return None
        unmergeable: dict[str, int | None] = {}
        for name, latest in self._signatures().items():
            if latest != self._at_start.get(name):
                kept_changing = self._after_first_batch and latest != self._after_first_batch.get(name)
                unmergeable[name] = None if kept_changing or name in self._likely_counts else latest
        added = {name: self._added_to(name) for name in self._start}
        return Share(self.metric.update_count, added, unmergeable, signature(self._start), self._fault())

    def _fault(self) -> str | None:
        if len(take_over(self.metric)) != self._inside:
            return "makes metrics in update(), so the ranks may hold different ones.\nMake them all in __init__."
        for name, first in self._first_entries.items():
            lengths = [length for _, length in self._lengths[name]]
            if lengths != sorted(lengths) or signature(getattr(self.metric, name)[: lengths[1]]) != first:
                return (
                    f"changes the earlier entries of its state {name!r}, so the ranks' entries cannot be joined.\n"
                    "Only append in update(), and join, sort or add up in compute()."
                )
        return None

    def _added_to(self, name: str) -> Any:
        state, start = getattr(self.metric, name), self._start[name]
        if name in self._lengths:
            return {number: state[first:last] for (_, first), (number, last) in pairwise(self._lengths[name])}
        state = torch.as_tensor(state)
        return state - start if self._reductions[name] is dim_zero_sum and start.any() else state

    def merge(self, shares: Sequence[Share]) -> None:
        """Gives this rank's metric the states of the ranks that updated it, which come in rank order."""
        is_updated = self._was_updated()
        if len(shares) == 1 and is_updated:
            return
        self._refuse_unmergeable(shares, is_updated)
        states = {name: [share.states[name] for share in shares] for name in self._start}
        merged = {name: self._interleaved(name, states.pop(name)) for name in self._lengths}
        states = {name: [state.to(self.metric.device) for state in column] for name, column in states.items()}
        if isinstance(self.metric, NormalizedRootMeanSquaredError):
            merged |= _pooled_targets(states)
        merged |= {name: self._reduced(name, column) for name, column in states.items() if name not in merged}
        for name, state in merged.items():
            setattr(self.metric, name, state)
        self.metric._update_count, self.metric._computed = max(sum(share.updates for share in shares), 1), None

    def _refuse_unmergeable(self, shares: Sequence[Share], is_updated: bool) -> None:
        kind = type(self.metric).__name__
        if fault := next((share.fault for share in shares if share.fault), None):
            raise SafedistError(f"{kind} {fault}")
        if self.outlives_reset and any(share.start != signature(self._start) for share in shares):
            raise SafedistError(
                f"{kind} keeps states through reset() that differ between ranks.\n"
                "Fill them in eval_step, or from the same data on every rank."
            )
        for name in sorted({name for share in shares for name in share.unmergeable}):
            signatures = {share.unmergeable.get(name) for share in shares}
            # An attribute does not travel, so even a constant one is missing on a rank that has not updated.
            if len(signatures) == 1 and None not in signatures and (is_updated or name in self._reductions):
                continue
            if name not in self._reductions:
                raise SafedistError(
                    f"{kind} keeps results in the plain attribute {name!r}, which cannot be merged across ranks.\n"
                    "Declare them with self.add_state, as sums or lists. Keep a mere cache outside the metric."
                )
            reduction = {None: "None", dim_zero_cat: "'cat' on a tensor that does not start empty"}
            raise SafedistError(
                f"the state {name!r} of {kind} has dist_reduce_fx={reduction.get(self._reductions[name], 'mean')}, "
                "which cannot give the result of one process.\nKeep a total and a count with dist_reduce_fx='sum', or "
                "a list of each sample's values with 'cat', and divide in compute()."
            )
        if not self._start and len(take_over(self.metric)) == 1:
            raise SafedistError(
                f"{kind} declares no state, so what it has seen cannot be merged across ranks.\n"
                "Keep its results in states made by self.add_state, as sums or lists."
            )

    def _interleaved(self, name: str, by_rank: Sequence[dict[int, Any]]) -> Any:
        """The entries in the dataset's order, which decides ties: by batch, then by rank."""
        batches = sorted({number for chunks in by_rank for number in chunks})
        ordered = [chunks[number] for number in batches for chunks in by_rank if number in chunks]
        start, own = self._start[name], getattr(self.metric, name)
        if isinstance(start, Tensor):
            return torch.cat([chunk.to(self.metric.device) for chunk in ordered]) if ordered else start
        device = next((entry.device for entry in own if isinstance(entry, Tensor)), self.metric.device)
        return start + [entry.to(device) if isinstance(entry, Tensor) else entry for part in ordered for entry in part]

    def _reduced(self, name: str, states: list[Tensor]) -> Tensor:
        reduction = self._reductions[name]
        if len(shapes := {state.shape for state in states if state.ndim}) > 1:
            raise SafedistError(
                f"the state {name!r} of {type(self.metric).__name__} has shapes {sorted(map(list, shapes))} on "
                "different ranks.\nGive it its full shape in add_state, or keep a list with dist_reduce_fx='cat'."
            )
        if reduction is dim_zero_sum:
            return reduce(torch.add, states, self._start[name])
        if reduction in (dim_zero_min, dim_zero_max):
            return reduce(torch.minimum if reduction is dim_zero_min else torch.maximum, states)
        if len(states) == 1:
            return states[0]
        if isinstance(self.metric, PearsonCorrCoef) and reduction is None:
            return torch.stack(states)
        if reduction in (*_UNWEIGHTED, dim_zero_cat):
            return states[0]
        # A sound rule gives the same result with one more rank that has seen nothing. A mean does not.
        merged = reduction(torch.stack(states))
        padded = reduction(torch.stack([*states, self._start[name].to(states[0]).expand_as(states[0])]))
        if not merged.shape == padded.shape == states[0].shape or not merged.allclose(padded, equal_nan=True):
            raise SafedistError(
                f"the state {name!r} of {type(self.metric).__name__} has a dist_reduce_fx whose result depends on the "
                "number of ranks.\nIt must reduce dimension 0 alone, and the state's default must add nothing to it. "
                "For a mean, keep a total and a count with dist_reduce_fx='sum'."
            )
        return merged


def _pooled_targets(states: Mapping[str, list[Tensor]]) -> dict[str, Tensor]:
    """NormalizedRootMeanSquaredError's own way to pool ranks forgets all but the first and the last."""
    counts, means, spreads, squares, lows, highs = (
        torch.stack(states[name]) for name in ("total", "mean_val", "var_val", "target_squared", "min_val", "max_val")
    )
    mean = (counts * means).sum(0) / counts.sum(0)
    return {
        "total": counts.sum(0),
        "mean_val": mean,
        "var_val": (spreads + counts * (means - mean).square()).sum(0),
        "target_squared": squares.sum(0),
        "min_val": lows.amin(0),
        "max_val": highs.amax(0),
    }
