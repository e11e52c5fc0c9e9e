"""The two collectives that run inside a model's graph.

Their eager and compiled forms put the same bytes on the wire, so ranks need not all run the same way.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from safedist._compat import traced_all_gather, traced_all_reduce
from safedist._parallel.forward_pass import Route, current_pass
from safedist._runtime import world
from safedist._runtime.communication import gather_stacked, is_summed_by_gathering, proceed_together, sum_in_place

# The watchdog can only see a collective on NCCL's own stream, which costs the host twice as much.
_WATCHED_EVERY = 16


def gather(own: Tensor, route: Route | None) -> Tensor:
    """Each rank's tensor, all of one shape, along a new first dimension."""
    if route is not None and torch.compiler.is_compiling():
        return traced_all_gather(own.reshape(-1), len(route.sizes), route.group).view(len(route.sizes), *own.shape)
    if route is None or not own.is_cuda or len(current_pass().labels) % _WATCHED_EVERY == 1:
        return gather_stacked(own, "graph")
    proceed_together()
    stacked = own.new_empty(len(route.sizes), *own.shape)
    dist.all_gather_into_tensor(stacked.view(-1), own.reshape(-1), world.own_group("graph", own.device))
    return stacked


def add_up(own: Tensor, route: Route | None) -> Tensor:
    """The sum over the ranks. It may take the place of `own`, which must be contiguous."""
    if route is not None and torch.compiler.is_compiling():
        is_small = is_summed_by_gathering(own, len(route.sizes))
        return gather(own, route).sum(0) if is_small else traced_all_reduce(own, route.group)
    if route is None or not own.is_cuda:
        return sum_in_place(own, "graph")
    proceed_together()
    dist.all_reduce(own, group=world.own_group("graph", own.device))
    return own
