"""Judging one step of N processes against the same step of one, and naming the first thing that differs."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from safedist._checks.modules import modules_that_take_hooks
from safedist._compat import BatchNorm
from safedist._data.parts import tensors_in
from safedist._parallel.forward_pass import current_pass, is_replaying
from safedist._runtime import world
from safedist._runtime.communication import gather_objects
from safedist._wording import counted

_TOLERANCE = 1e-9
# Metrics often keep float32 states.
_METRIC_TOLERANCE = 1e-6
DATA = "data", ""
Summaries = dict[tuple[str, str], Tensor]


class Activations:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._sums: Summaries = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, module in modules_that_take_hooks(self._model):
                hooks.enter_context(module.register_forward_pre_hook(partial(self._see_input, name), with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(partial(self._see_output, name)))
            yield

    def _see_input(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.add(("input", name), (args, kwargs))

    def _see_output(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        self.add(("output", name), output)

    def add(self, key: tuple[str, str], value: Any) -> None:
        if current_pass().mode == "rehearsal" or current_pass().is_placeholder or is_replaying():
            return
        sums = self._sums.setdefault(key, torch.zeros(4, dtype=torch.float64))
        # A scalar is a loss or a statistic of this rank's part, and differs by rights.
        for tensor in filter(Tensor.dim, tensors_in(value)):
            flat = tensor.detach().to_dense().reshape(-1).real.double().nan_to_num(0, 0, 0)
            sums += torch.tensor([len(flat), flat.sum(), flat.abs().sum(), flat @ flat], dtype=torch.float64)

    def collect(self) -> Summaries:
        """Means over all ranks, in the order in which the modules finished. Every rank calls this."""
        merged: Summaries = {}
        for sums in gather_objects("the modules' outputs", self._sums):
            merged |= {key: merged.get(key, 0) + value for key, value in sums.items()}
        self._sums = {}
        # Means, not sums: a module that runs after all_gather sees every row on every rank.
        return {key: sums[1:] / sums[0].clamp(min=1) for key, sums in merged.items()}


def locate(model: nn.Module, one: Summaries, many: Summaries, drew_at_random: bool) -> str | None:
    """The place where the forward passes first part, and the likely cure. None if they do not."""

    def differs(key: tuple[str, str]) -> bool:
        if key not in one or key not in many:
            return False
        scale = torch.stack([one[key][1], one[key][1], one[key][2]])
        return bool(((one[key] - many[key]).abs() > _TOLERANCE * scale + 1e-30).any())

    cure = (
        "It draws random numbers for each sample from NumPy or `random`, which cannot be held steady. That is "
        "harmless. To compare the rest, draw with torch."
        if drew_at_random
        else "It mixes the samples of a batch, and sees only this rank's. Take the statistic over all ranks with "
        "safedist.all_sum or safedist.all_gather, or return the loss as a Mean."
    )
    changed = [name for kind, name in one if kind == "output" and differs((kind, name))]
    inner = [name for name in changed if not differs(("input", name))]
    if inner:
        module = model.get_submodule(inner[0])
        if isinstance(module, BatchNorm):
            cure = "Its statistics come from this rank's samples. Set batch_norm='sync', and track running statistics."
        name = inner[0] or "the model's own forward"
        return f"the output of {name} ({type(module).__name__}), whose input is the same.\n{cure}"
    if differs(DATA):
        return (
            "the data.\nThe loader's batches depend on how they are split. Look for a collate function that pads to "
            "the longest sample, mixes samples or draws at random. Pad to a fixed size, and augment in the dataset."
        )
    if changed:
        return f"the input of {changed[0] or 'the model'}, so the cause is in the code just before it.\n{cure}"
    return None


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
