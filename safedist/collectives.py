"""Losses that span ranks: `Mean`, `all_gather` and `all_sum`, and cached groups for your own collectives."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from safedist._parallel.exchanges import can_trace, exchange, traced_exchange
from safedist._parallel.forward_pass import current_pass
from safedist._runtime import world
from safedist.errors import SafedistError

__all__ = ["Mean", "all_gather", "all_sum", "process_group"]


@dataclass(frozen=True, eq=False)
class Mean:
    """A loss term: the sum of all totals over the sum of all counts, across ranks and accumulated batches.

    With no count at all its value is zero. To weight the term, multiply it by a number.
    """

    total: Tensor | float
    count: Tensor | float

    def __post_init__(self) -> None:
        for name, value in (("total", self.total), ("count", self.count)):
            if isinstance(value, Tensor) and value.numel() != 1:
                raise SafedistError(f"a Mean's {name} has shape {list(value.shape)}. Sum it to one number first.")
        if isinstance(self.count, Tensor) and self.count.requires_grad:
            raise SafedistError(
                "a Mean's count requires a gradient, which it would not get. "
                "Detach it, or return all_sum(total) / all_sum(count)."
            )

    def __mul__(self, factor: Tensor | float) -> "Mean":
        return NotImplemented if isinstance(factor, Mean) else Mean(self.total * factor, self.count)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Tensor | float) -> "Mean":
        return NotImplemented if isinstance(divisor, Mean) else Mean(self.total / divisor, self.count)

    def __neg__(self) -> "Mean":
        return Mean(-self.total, self.count)

    def __add__(self, other: Any) -> NoReturn:
        raise SafedistError(
            "a Mean has no value until all ranks' counts are known, so nothing can be added to it.\n"
            "Return the terms in a dict, and safedist adds them: {'first': Mean(...), 'second': ...}."
        )

    __radd__ = __sub__ = __rsub__ = __add__


def all_gather(x: Tensor) -> Tensor:
    """All ranks' rows in rank order. Lengths may differ or be zero. Differentiable."""
    if x.ndim == 0:
        raise SafedistError("all_gather joins rows, and a scalar has none. Give it x[None], or use all_sum.")
    return _across_ranks(x, gather=True)


def all_sum(x: Tensor) -> Tensor:
    """The sum over ranks. Differentiable."""
    return _across_ranks(x, gather=False)


def _across_ranks(x: Tensor, gather: bool) -> Any:
    own = current_pass()
    own.mixes_samples = True
    if torch.compiler.is_compiling() and own.cache is None and isinstance(x, Tensor) and own.route is not None:
        if len(own.route.sizes) == 1:
            return x
        if can_trace(x, gather):
            return traced_exchange(x, gather)
    return _eagerly(x, gather)


@torch.compiler.disable
def _eagerly(x: Tensor, gather: bool) -> Any:
    if (cache := current_pass().cache) is not None:
        return cache.exchange(torch.as_tensor(x), gather)
    if world.size() == 1:
        return x
    # The dry run follows values from one operation to the next, and should see this as one.
    if has_torch_function((x,)):
        return handle_torch_function(exchange, (x,), x, gather)
    return exchange(torch.as_tensor(x), gather)


def process_group(ranks: Iterable[int]) -> dist.ProcessGroup:
    """A `torch.distributed` group, created once for each set of ranks. Every rank calls it, in the same order."""
    return world.users_group(tuple(sorted(set(ranks))))
