"""The differentiable sum and gather behind `all_sum` and `all_gather`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from safedist._parallel.forward_pass import ForwardPass, current_pass
from safedist._runtime import world
from safedist._runtime.communication import (
    bytes_of,
    gather_number,
    gather_numbers,
    gather_stacked,
    raise_out_of_step,
    sum_in_place,
    tag_of,
)
from safedist.errors import SafedistError


class _Exchanged(NamedTuple):
    value: Tensor
    own_rows: slice | None
    needs_gradient: bool


def exchange(x: Tensor, gather: bool) -> Tensor:
    tape, name = current_pass(), "all_gather" if gather else "all_sum"
    if current_pass().mode == "evaluation":
        raise SafedistError(
            f"eval_step called {name}, but ranks evaluate different numbers of batches, so it would hang.\n"
            "Update a metric with this rank's values instead; safedist merges the metrics' states."
        )
    exchanged = tape.once(name, x.detach().clone(), lambda: _gather(x) if gather else _sum(x))
    # A reentrant checkpoint runs forward without gradients, and its replay with them.
    if not torch.is_grad_enabled() or not (exchanged.needs_gradient or x.requires_grad):
        return exchanged.value.clone()
    return tape.link(_joined(x, exchanged, tape))


def sum_during_backward(x: Tensor, tape: ForwardPass) -> Tensor:
    """A differentiable sum for backward passes that are themselves differentiated."""
    total = _joined(x, _sum(x), tape)
    tape.nodes.append(total.grad_fn)
    return total


def _joined(x: Tensor, exchanged: _Exchanged, tape: ForwardPass) -> Tensor:
    # Another rank's rows may need a gradient where this one's do not.
    return _Exchange.apply(x if x.requires_grad else x.detach().requires_grad_(), exchanged, tape)


def _sum(x: Tensor) -> _Exchanged:
    wanted = gather_number(f"all_sum of {x.dtype} {list(x.shape)}", x.requires_grad)
    total = x.detach().to(torch.int64 if x.dtype == torch.bool else x.dtype, copy=True).contiguous()
    sum_in_place(total.zero_() if current_pass().is_placeholder else total, "graph")
    return _Exchanged(total, None, any(wanted))


def gather_rows(x: Tensor) -> tuple[Tensor, int]:
    """All ranks' rows, with no graph, and where this rank's start."""
    if world.size() == 1:
        return x, 0
    value, own_rows, _ = _gather(x)
    return value, own_rows.start if own_rows else 0


def _gather(x: Tensor) -> _Exchanged:
    rows = x.detach()[:0] if current_pass().is_placeholder else x.detach()
    layout = f"{x.dtype} {list(x.shape[1:])}"
    headers = gather_numbers("all_gather", len(rows), x.requires_grad, tag_of(layout))
    lengths, wanted, layouts = zip(*headers, strict=True)
    if len(set(layouts)) > 1:
        raise_out_of_step(f"all_gather of rows of {layout}")
    padded = rows.new_zeros(max(lengths), *rows.shape[1:])
    padded[: len(rows)] = rows
    if padded.numel():
        stacked = gather_stacked(bytes_of(padded), "graph").view(x.dtype).view(-1, *padded.shape)
    else:
        stacked = padded.expand(world.size(), *padded.shape)
    value = torch.cat([part[:length] for part, length in zip(stacked, lengths, strict=True)])
    start = sum(lengths[: world.rank()])
    return _Exchanged(value, slice(start, start + len(rows)), any(wanted))


class _Exchange(torch.autograd.Function):
    """Joins a finished exchange to the graph. Both kinds sum their gradients over the ranks."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, exchanged: _Exchanged, tape: ForwardPass) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.own_rows, ctx.tape, ctx.is_placeholder = exchanged.own_rows, tape, current_pass().is_placeholder
        ctx.shapes, ctx.options = (x.shape, exchanged.value.shape), {"dtype": x.dtype, "device": x.device}
        return exchanged.value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        own = torch.zeros(ctx.shapes[1], **ctx.options) if gradient is None or ctx.is_placeholder else gradient
        if torch.is_grad_enabled():
            total = sum_during_backward(own, ctx.tape)
        else:
            total = sum_in_place(own.clone(memory_format=torch.contiguous_format), "graph")
        # Zeros are not None: what no rank's loss reached must keep grad=None.
        if gradient is None and not total.any():
            return None, None, None
        if ctx.own_rows is None:
            return total, None, None
        return total.new_zeros(ctx.shapes[0]) if ctx.is_placeholder else total[ctx.own_rows], None, None
