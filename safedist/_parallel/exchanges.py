"""The differentiable sum and gather behind `all_sum` and `all_gather`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from safedist._parallel.forward_pass import Exchange, ForwardPass, Route, current_pass, is_replaying
from safedist._parallel.transfers import add_up, gather
from safedist._runtime import world
from safedist._runtime.communication import bytes_of, gather_number, gather_numbers, raise_out_of_step, tag_of
from safedist.errors import SafedistError


class _Exchanged(NamedTuple):
    value: Tensor
    own_rows: tuple[int, int] | None
    """Where they start and end, for a gather."""
    call: Exchange


def _is_planned(x: Tensor, is_gather: bool) -> bool:
    """Whether the ranks know what each other will send, and this one does send that."""
    own = current_pass()
    call = _planned_call(own, is_gather)
    if call is None or (x.requires_grad and not call.needs_gradient):
        return False
    if call.rows_per_sample is None or own.route is None:
        return True
    return own.samples == own.route.sizes[own.route.rank] and (
        not own.samples or len(x) == call.rows_per_sample * own.samples
    )


def can_trace(x: Tensor, is_gather: bool) -> bool:
    """A compiled graph has no backward for an input without a gradient, though another rank may need one."""
    call = _planned_call(current_pass(), is_gather)
    return call is not None and _is_planned(x, is_gather) and call.needs_gradient == x.requires_grad


def traced_exchange(x: Tensor, is_gather: bool) -> Tensor:
    own = current_pass()
    call: Any = _planned_call(own, is_gather)
    own.labels.append(_label(x, is_gather))
    own.exchanges.append(call)
    exchanged = _planned(x.detach(), call, own)
    if not (x.requires_grad and torch.is_grad_enabled()):
        return exchanged.value
    return _TracedExchange.apply(x, exchanged.value, exchanged.own_rows, own.route)


def exchange(x: Tensor, is_gather: bool) -> Tensor:
    own = current_pass()
    if own.mode == "evaluation":
        raise SafedistError(
            f"eval_step called {'all_gather' if is_gather else 'all_sum'}, but ranks evaluate different numbers of "
            "batches, so it would hang.\nUpdate a metric with this rank's values instead; safedist merges the "
            "metrics' states."
        )
    if own.is_local(_label(x, is_gather)):
        return x
    call = None if is_replaying() else _planned_call(own, is_gather)
    if call and not _is_planned(x, is_gather):
        return _off_route(x, call, own)
    return _exchange(x, is_gather, call, own)


def _exchange(x: Tensor, is_gather: bool, call: Exchange | None, own: ForwardPass) -> Tensor:
    def run() -> _Exchanged:
        exchanged = _planned(x.detach(), call, own) if call else (_ask_and_gather if is_gather else _ask_and_sum)(x)
        own.exchanges.append(exchanged.call)
        return exchanged

    exchanged = own.once(_label(x, is_gather), x.detach().clone(), run)
    # A reentrant checkpoint runs forward without gradients, and its replay with them.
    if not torch.is_grad_enabled() or not (exchanged.call.needs_gradient or x.requires_grad):
        return exchanged.value.clone()
    result, token = _joined(x, exchanged, own)
    own.link(token)
    return result


def sum_during_backward(x: Tensor, own: ForwardPass) -> Tensor:
    """A differentiable sum for backward passes that are themselves differentiated."""
    total, _ = _joined(x, _ask_and_sum(x), own)
    own.nodes.append(total.grad_fn)
    return total


def gather_rows(x: Tensor) -> tuple[Tensor, int]:
    """All ranks' rows, with no graph, and where this rank's start."""
    if world.size() == 1:
        return x, 0
    value, own_rows, _ = _ask_and_gather(x)
    return value, own_rows[0] if own_rows else 0


def _label(x: Tensor, is_gather: bool) -> str:
    return (
        f"all_gather of rows of {x.dtype} {list(x.shape[1:])}" if is_gather else f"all_sum of {x.dtype} {list(x.shape)}"
    )


def _planned_call(own: ForwardPass, is_gather: bool) -> Exchange | None:
    """The answer is the same on every rank."""
    if own.route is None or len(own.exchanges) >= len(own.route.exchanges):
        return None
    call = own.route.exchanges[len(own.exchanges)]
    return call if call.rows_per_sample != -1 and (call.rows_per_sample is not None) == is_gather else None


def _planned(x: Tensor, call: Exchange, own: ForwardPass) -> _Exchanged:
    route: Any = own.route
    if call.rows_per_sample is None:
        return _Exchanged(_summed(x, own), None, call)
    return _gathered(x, [call.rows_per_sample * size for size in route.sizes], route.rank, call, route)


def _off_route(x: Tensor, call: Exchange, own: ForwardPass) -> Tensor:
    """The others get what they expect, and the loss something that lets it end. The update is then taken again."""
    route: Any = own.route
    own.is_off_route = True
    if call.rows_per_sample is None:
        return _exchange(torch.zeros_like(x), False, call, own) + x
    start, rows = (call.rows_per_sample * size for size in (sum(route.sizes[: route.rank]), route.sizes[route.rank]))
    result = _exchange(x.new_zeros(rows, *x.shape[1:]), True, call, own)
    return torch.cat([result[:start], x, result[start + rows :]])


def _ask_and_sum(x: Tensor) -> _Exchanged:
    wanted = gather_number(_label(x, is_gather=False), x.requires_grad)
    return _Exchanged(_summed(x.detach(), current_pass()), None, Exchange(None, any(wanted)))


def _ask_and_gather(x: Tensor) -> _Exchanged:
    own, label = current_pass(), _label(x, is_gather=True)
    headers = gather_numbers(
        "all_gather", 0 if own.is_placeholder else len(x), own.samples, x.requires_grad, tag_of(label)
    )
    lengths, sizes, wanted, layouts = zip(*headers, strict=True)
    if len(set(layouts)) > 1:
        raise_out_of_step(label)
    each = sum(lengths) // max(sum(sizes), 1)
    call = Exchange(each if list(lengths) == [each * size for size in sizes] else -1, any(wanted))
    return _gathered(x.detach(), list(lengths), world.rank(), call, None)


def _summed(x: Tensor, own: ForwardPass) -> Tensor:
    total = x.to(torch.int64 if x.dtype == torch.bool else x.dtype, copy=True).contiguous()
    return add_up(total.zero_() if own.is_placeholder else total, own.route)


def _gathered(x: Tensor, lengths: list[int], rank: int, call: Exchange, route: Route | None) -> _Exchanged:
    padded = torch.cat([x[: lengths[rank]], x.new_zeros(max(lengths) - lengths[rank], *x.shape[1:])])
    if not padded.numel():
        stacked = padded.expand(len(lengths), *padded.shape)
    elif torch.compiler.is_compiling():
        stacked = gather(padded, route)
    else:
        # Bytes travel whatever their dtype.
        stacked = gather(bytes_of(padded), route).view(x.dtype).view(-1, *padded.shape)
    value, start = torch.cat([stacked[other, :length] for other, length in enumerate(lengths)]), sum(lengths[:rank])
    return _Exchanged(value, (start, start + lengths[rank]), call)


def _joined(x: Tensor, exchanged: _Exchanged, own: ForwardPass) -> tuple[Tensor, Tensor]:
    # Another rank's rows may need a gradient where this one's do not.
    return _Exchange.apply(x if x.requires_grad else x.detach().requires_grad_(), exchanged, own)


class _Exchange(torch.autograd.Function):
    """Joins a finished exchange to the graph. Both kinds sum their gradients over the ranks."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, exchanged: _Exchanged, own: ForwardPass) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.own_rows, ctx.forward_pass = exchanged.own_rows, own
        ctx.shapes, ctx.options = (x.shape, exchanged.value.shape), {"dtype": x.dtype, "device": x.device}
        return exchanged.value.clone(), x.new_empty(0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        own = ctx.forward_pass
        share = torch.zeros(ctx.shapes[1], **ctx.options) if gradient is None or own.is_placeholder else gradient
        if torch.is_grad_enabled():
            total = sum_during_backward(share, own)
        else:
            total = add_up(share.clone(memory_format=torch.contiguous_format), own.route)
        own.note_backward(is_reached=gradient is not None)
        # Zeros are not None: what no rank's loss reached must keep grad=None.
        if gradient is None and not total.any():
            return None, None, None
        if ctx.own_rows is None:
            return total, None, None
        return total.new_zeros(ctx.shapes[0]) if own.is_placeholder else total[slice(*ctx.own_rows)], None, None


class _TracedExchange(torch.autograd.Function):
    """The same where every rank has samples, and reaches the result."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, value: Tensor, own_rows: tuple[int, int] | None, route: Route) -> Tensor:
        ctx.own_rows, ctx.route = own_rows, route
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        total = add_up(gradient.contiguous(), ctx.route)
        return total if ctx.own_rows is None else total[ctx.own_rows[0] : ctx.own_rows[1]], None, None, None
