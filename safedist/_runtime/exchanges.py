"""The differentiable sum and gather behind `all_sum` and `all_gather`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from safedist._runtime import world
from safedist._runtime.communication import (
    gather_number,
    gather_numbers,
    gather_stacked,
    raise_out_of_step,
    sum_in_place,
    tag_of,
)
from safedist._runtime.tape import Tape, current_tape, is_replaying
from safedist.errors import SafedistError


class _Outcome(NamedTuple):
    value: Tensor
    own_rows: slice | None
    needs_gradient: bool


def exchange(x: Tensor, gather: bool) -> Tensor:
    tape, name = current_tape(), "all_gather" if gather else "all_sum"
    if tape.evaluating:
        raise SafedistError(
            f"eval_step called {name}, but ranks evaluate different numbers of batches, so it would hang.\n"
            "Update a metric with this rank's values instead; safedist merges the metrics' states."
        )
    outcome = tape.once(name, x, lambda: _gather(x, tape) if gather else _sum(x, tape))
    # A reentrant checkpoint runs forward without gradients, and its replay with them.
    if not torch.is_grad_enabled() or not (outcome.needs_gradient or x.requires_grad):
        return outcome.value.clone()
    return tape.link(_Exchange, x, x, outcome, tape, replay=is_replaying())


def sum_during_backward(x: Tensor, tape: Tape) -> Tensor:
    """A differentiable sum for backward passes that are themselves differentiated."""
    return tape.link(_Exchange, x, x, _sum(x, tape), tape)


def _sum(x: Tensor, tape: Tape) -> _Outcome:
    wanted = gather_number(f"all_sum of {x.dtype} {list(x.shape)}", x.requires_grad)
    total = x.detach().to(torch.int64 if x.dtype == torch.bool else x.dtype, copy=True).contiguous()
    sum_in_place(total.zero_() if tape.is_placeholder else total, "graph")
    return _Outcome(total, None, any(wanted))


def _gather(x: Tensor, tape: Tape) -> _Outcome:
    rows = x.detach()[:0] if tape.is_placeholder else x.detach()
    layout = f"{x.dtype} {list(x.shape[1:])}"
    headers = gather_numbers("all_gather", len(rows), x.requires_grad, tag_of(layout))
    lengths, wanted, layouts = zip(*headers, strict=True)
    if len(set(layouts)) > 1:
        raise_out_of_step(f"all_gather of rows of {layout}")
    padded = rows.new_zeros(max(lengths), *rows.shape[1:])
    padded[: len(rows)] = rows
    if padded.numel():
        stacked = gather_stacked(padded.reshape(-1).view(torch.uint8), "graph").view(x.dtype).view(-1, *padded.shape)
    else:
        stacked = padded.expand(world.size(), *padded.shape)
    value = torch.cat([part[:length] for part, length in zip(stacked, lengths, strict=True)])
    start = sum(lengths[: world.rank()])
    return _Outcome(value, slice(start, start + len(rows)), any(wanted))


class _Exchange(torch.autograd.Function):
    """Joins a finished exchange to the graph. Both kinds sum their gradients over the ranks."""

    @staticmethod
    def forward(ctx: Any, token: Tensor, x: Tensor, outcome: _Outcome, tape: Tape) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.own_rows, ctx.tape = outcome.own_rows, tape
        ctx.shape, ctx.options = outcome.value.shape, {"dtype": outcome.value.dtype, "device": x.device}
        return token.clone(), outcome.value.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor | None, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        reached = gradient is not None and not ctx.tape.is_placeholder
        own = gradient if gradient is not None and reached else torch.zeros(ctx.shape, **ctx.options)
        message = torch.cat([own.reshape(-1), own.new_full((1,), reached)])
        summed = sum_during_backward(message, ctx.tape) if torch.is_grad_enabled() else sum_in_place(message, "graph")
        # Zeros are not None: what no rank's loss reached must keep grad=None.
        if not ctx.needs_input_grad[1] or not (reached or summed[-1] != 0):
            return None, None, None, None
        total = summed[:-1].view(ctx.shape)
        if ctx.own_rows is None:
            return None, total, None, None
        return None, None if ctx.tape.is_placeholder else total[ctx.own_rows], None, None
