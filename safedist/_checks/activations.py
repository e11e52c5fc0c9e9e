"""Summing what each module takes and gives, so that `verify` can name the first place where two runs part."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from safedist._checks.modules import modules_that_take_hooks
from safedist._compat import BatchNorm
from safedist._data.walking import tensors_in
from safedist._parallel.forward_pass import current_pass, is_replaying
from safedist._runtime.communication import gather_objects

_TOLERANCE = 1e-9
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
        "It draws random numbers for each sample from NumPy or `random`, which cannot be frozen. That is "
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
