"""The two ways between the whole batch and a rank's rows. Each is the other's backward, so both differentiate twice."""

from typing import Any

import torch
from torch import Tensor

from safedist._data.whole import gather_along
from safedist._parallel.forward_pass import current_pass, is_replaying
from safedist._runtime import world
from safedist._runtime.communication import any_rank


def own_rows(whole: Tensor, axis: int, sizes: list[int]) -> Tensor:
    """Returns a copy of this rank's rows of a tensor that all ranks have. `sizes` gives each rank's number of rows."""
    rows = _OwnRows.apply(whole, axis, sizes)
    if whole.requires_grad and len(sizes) > 1 and not is_replaying():
        # Its backward is a collective, which every rank must run if any reaches it.
        own = current_pass()
        own.labels.append("the rows of a shared module")
        own.nodes.append(rows.grad_fn)
        own.is_irregular = True
    return rows


def own_use(whole: Tensor) -> Tensor:
    """For a tensor without rows, whose gradient is the sum of what the ranks' rows give it."""
    if not whole.requires_grad:
        return whole
    return own_rows(whole.expand(world.size(), *whole.shape), 0, [1] * world.size())[0]


def join_rows(own: Tensor, axis: int, sizes: list[int]) -> Tensor:
    """Returns all ranks' rows, in rank order."""
    return _JoinRows.apply(own, axis, sizes)


class _OwnRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, axis: int, sizes: list[int]) -> Tensor:
        ctx.set_materialize_grads(False)
        own = whole.split(sizes, axis)[world.rank()].clone()
        ctx.axis, ctx.sizes, ctx.shape, ctx.options = axis, sizes, own.shape, {"dtype": own.dtype, "device": own.device}
        return own

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None, None]:
        # Zeros are not None: what no rank's loss reached must keep grad=None.
        if not any_rank("the backward of a shared module", gradient is not None)[0]:
            return None, None, None
        own = torch.zeros(ctx.shape, **ctx.options) if gradient is None else gradient.to_dense()
        return join_rows(own / len(ctx.sizes), ctx.axis, ctx.sizes), None, None


class _JoinRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, axis: int, sizes: list[int]) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.axis, ctx.sizes = axis, sizes
        return gather_along(own, axis, sizes)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None, None]:
        # Every rank has the same gradient, so this needs no message.
        rows = None if gradient is None else own_rows(gradient.to_dense(), ctx.axis, ctx.sizes) * len(ctx.sizes)
        return rows, None, None
