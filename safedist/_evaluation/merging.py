"""Merging what the ranks added to one metric into the states that one process would hold."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torchmetrics import NormalizedRootMeanSquaredError, PearsonCorrCoef
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_max, dim_zero_min, dim_zero_sum

from safedist._evaluation.internals import put_states, take_over
from safedist._evaluation.recording import RULELESS, Contribution, Recording, adds_nothing, digest
from safedist.errors import SafedistError


def merge(own: Recording, shares: Sequence[Contribution]) -> None:
    """Gives this rank's metric the states of the ranks that updated it, which come in rank order."""
    is_updated = own.was_updated()
    if len(shares) == 1 and is_updated:
        return
    _refuse_unmergeable(own, shares, is_updated)
    states = {name: [share.states[name] for share in shares] for name in own.start}
    merged = {name: _interleaved(own, name, states.pop(name)) for name in own.growing_states}
    states = {name: [state.to(own.metric.device) for state in column] for name, column in states.items()}
    if isinstance(own.metric, NormalizedRootMeanSquaredError):
        merged |= _pooled_targets(states)
    if isinstance(own.metric, PearsonCorrCoef):
        states |= _widened_deviations(states)
    merged |= {name: _reduced(own, name, column) for name, column in states.items() if name not in merged}
    put_states(own.metric, merged, updates=max(sum(share.updates for share in shares), 1))


def _refuse_unmergeable(own: Recording, shares: Sequence[Contribution], is_updated: bool) -> None:
    kind = type(own.metric).__name__
    if fault := next((share.fault for share in shares if share.fault), None):
        raise SafedistError(f"{kind} {fault}")
    if own.outlives_reset and any(share.start != digest(own.start) for share in shares):
        raise SafedistError(
            f"{kind} keeps states through reset() that differ between ranks.\n"
            "Fill them in eval_step, or from the same data on every rank."
        )
    for name in sorted({name for share in shares for name in share.unmergeable}):
        digests = {share.unmergeable.get(name) for share in shares}
        # An attribute does not travel, so even a constant one is missing on a rank that has not updated.
        if len(digests) == 1 and None not in digests and (is_updated or name in own.reductions):
            continue
        if name not in own.reductions:
            raise SafedistError(
                f"{kind} keeps results in the plain attribute {name!r}, which cannot be merged across ranks.\n"
                "Declare them with self.add_state, as sums or lists. Keep a mere cache outside the metric."
            )
        reduction = {None: "None", dim_zero_cat: "'cat' on a tensor that does not start empty"}
        raise SafedistError(
            f"the state {name!r} of {kind} has dist_reduce_fx={reduction.get(own.reductions[name], 'mean')}, "
            "which cannot give the result of one process.\nKeep a total and a count with dist_reduce_fx='sum', or "
            "a list of each sample's values with 'cat', and divide in compute()."
        )
    if not own.start and len(take_over(own.metric)) == 1:
        raise SafedistError(
            f"{kind} declares no state, so what it has seen cannot be merged across ranks.\n"
            "Keep its results in states made by self.add_state, as sums or lists."
        )


def _interleaved(own: Recording, name: str, by_rank: Sequence[dict[int, Any]]) -> Any:
    """The entries in the dataset's order, which decides ties: by batch, then by rank."""
    batches = sorted({number for chunks in by_rank for number in chunks})
    ordered = [chunks[number] for number in batches for chunks in by_rank if number in chunks]
    start, own_entries = own.start[name], getattr(own.metric, name)
    if isinstance(start, Tensor):
        return torch.cat([chunk.to(own.metric.device) for chunk in ordered]) if ordered else start
    device = next((entry.device for entry in own_entries if isinstance(entry, Tensor)), own.metric.device)
    return start + [entry.to(device) if isinstance(entry, Tensor) else entry for part in ordered for entry in part]


def _reduced(own: Recording, name: str, states: list[Tensor]) -> Tensor:
    reduction = own.reductions[name]
    if len(shapes := {state.shape for state in states if state.ndim}) > 1:
        raise SafedistError(
            f"the state {name!r} of {type(own.metric).__name__} has shapes {sorted(map(list, shapes))} on "
            "different ranks.\nGive it its full shape in add_state, or keep a list with dist_reduce_fx='cat'."
        )
    if reduction is dim_zero_sum:
        return reduce(torch.add, states, own.start[name])
    if reduction in (dim_zero_min, dim_zero_max):
        return reduce(torch.minimum if reduction is dim_zero_min else torch.maximum, states)
    if len(states) == 1:
        return states[0]
    if isinstance(own.metric, PearsonCorrCoef) and reduction is None:
        return torch.stack(states)
    if reduction in RULELESS:
        return states[0]
    if not adds_nothing(reduction, states, own.start[name]):
        raise SafedistError(
            f"the state {name!r} of {type(own.metric).__name__} has a dist_reduce_fx whose result depends on the "
            "number of ranks.\nIt must reduce dimension 0 alone, and the state's default must add nothing to it. "
            "For a mean, keep a total and a count with dist_reduce_fx='sum'."
        )
    return reduction(torch.stack(states))


def _widened_deviations(states: Mapping[str, list[Tensor]]) -> dict[str, list[Tensor]]:
    """Pearson's divides by the largest distance from a rank's own mean, which is zero where its values are all one."""
    widened, counts = {}, torch.stack(states["n_total"])
    for axis in "xy":
        if (name := f"max_abs_dev_{axis}") in states:
            means = torch.stack(states[f"mean_{axis}"])
            # From the first rank's mean, so that equal means leave no rounding behind.
            gaps = means - means[0]
            gaps = gaps - (counts * gaps).sum(0) / counts.sum(0)
            widened[name] = list(torch.stack(states[name]).maximum(gaps.abs()))
    return widened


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
