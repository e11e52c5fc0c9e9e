"""Judging one step of N processes against the same step of one, and naming the first thing that differs."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from safedist._diagnosis.activations import Summaries, locate
from safedist._runtime import world
from safedist._wording import counted

_TOLERANCE = 1e-9
# Metrics often keep float32 states.
_METRIC_TOLERANCE = 1e-6


@dataclass
class Stage:
    """One step, or the evaluation. Each table maps a description to a tensor."""

    name: str
    activations: Summaries = field(default_factory=dict)
    tables: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    drew_at_random: bool = False
    state_after: dict[str, Any] | None = None


_CURES = {
    "loss terms": (
        "the loss term",
        "A scalar term must be a mean over this rank's samples. Return a sum, or a mean over some tokens, pixels or "
        "boxes, as Mean(total, count). Use all_gather or all_sum where samples meet.",
    ),
    "gradients": (
        "the gradient of",
        "The losses agree, so look for a hook, a custom backward, or a statistic of the local batch that only backward "
        "uses. A collective from torch.distributed passes no gradient: use safedist.all_gather or all_sum.",
    ),
    "weights": (
        "the value of",
        "It is changed from this rank's samples, outside the optimizer. Update it from safedist.all_sum or all_gather.",
    ),
    "metrics": (
        "the metric",
        "Its updates depend on how batches are split, as a mean of batch means does. Update it with each sample's "
        "values, or with a weight.",
    ),
}


def judge(model: torch.nn.Module, one: Stage, many: Stage) -> tuple[bool, str]:
    worst = 0.0
    for kind, expected in one.tables.items():
        actual = many.tables.get(kind, {})
        # A gradient that is zero by rights holds only the rounding errors of the large ones.
        floor = 1.0 if kind != "gradients" else max(map(_size, expected.values()), default=1.0)
        for name in expected | actual:
            noise = _is_noise(one.tables.get("gradients", {}), name) if kind == "weights" else None
            gap = _gap(expected.get(name), actual.get(name), floor, noise)
            if gap <= (_METRIC_TOLERANCE if kind == "metrics" else _TOLERANCE):
                worst = max(worst, gap)
                continue
            what, cure = _CURES[kind]
            symptom = f"{what} {name}: {_show(expected.get(name))} on one process, {_show(actual.get(name))} on "
            symptom += f"{world.size()} (relative difference {gap:.1e})."
            if many.drew_at_random and kind == "loss terms":
                cure = f"The loss draws random numbers, which differ between ranks and cannot be compared. Or: {cure}"
            place = locate(model, one.activations, many.activations, many.drew_at_random)
            first = f"{place}\nIt shows in {symptom}" if place else f"{symptom}\n{cure}"
            return False, f"DIFFERENT. The first thing that differs is {first}"
    sizes = ", ".join(f"{len(table)} {kind}" for kind, table in one.tables.items())
    outputs = counted(sum(kind == "output" for kind, _ in one.activations), "module")
    return True, f"same ({sizes}; {outputs} watched), largest relative difference {worst:.1e}"


def _size(tensor: Tensor) -> float:
    return (
        float(tensor.abs().max().double().nan_to_num(0, 0, 0)) if tensor.numel() and tensor.dtype != torch.bool else 0
    )


def _is_noise(gradients: dict[str, Tensor], name: str) -> Tensor | None:
    """Where Adam and its like blow a gradient that is mere rounding up to a whole step."""
    if name not in gradients:
        return None
    return (gradients[name].abs() < 1e-6) & (gradients[name] != 0) | (_size(gradients[name]) == 0)


def _gap(expected: Tensor | None, actual: Tensor | None, floor: float, ignored: Tensor | None) -> float:
    if expected is None or actual is None or expected.shape != actual.shape:
        return math.inf
    expected, actual = expected.to_dense(), actual.to_dense().cpu()
    apart = (expected != actual) & ~(expected.isnan() & actual.isnan())
    apart = apart if ignored is None else apart & ~ignored
    if not apart.any():
        return 0.0
    difference = (expected[apart] * 1.0 - actual[apart] * 1.0).abs().nan_to_num(math.inf, math.inf).max()
    return float(difference) / (max(_size(expected), floor) or 1.0)


def _show(tensor: Tensor | None) -> str:
    if tensor is None:
        return "absent"
    return f"{tensor.item():.10g}" if tensor.numel() == 1 else f"norm {(tensor * 1.0).norm():.10g}"
