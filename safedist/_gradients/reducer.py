"""Summing gradients over the ranks with DistributedDataParallel, whatever each rank's loss reached.

DDP wraps a module that only holds the parameters and passes the finished loss through. The user's model is never
wrapped, so submodules and custom methods are synchronised like `forward`.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from safedist._gradients.rewind import gradients_set_aside
from safedist._runtime import world
from safedist._runtime.communication import finish, start_sum
from safedist._runtime.tape import graph_may_communicate


class LocalReducer:
    """With one process there is nothing to sum."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self.parameters = parameters

    def backward(self, loss: Tensor | None) -> list[bool]:
        """Runs the last backward of an update and starts the sums. Returns which parameters were idle on this rank."""
        if loss is not None:
            loss.backward()
        return [parameter.grad is None for parameter in self.parameters]

    def wait(self) -> list[Tensor]:
        """Tensors that hold all the summed gradients, and may be changed in place."""
        return [parameter.grad for parameter in self.parameters if parameter.grad is not None]


class Reducer(LocalReducer):
    def __init__(self, parameters: list[nn.Parameter], device: torch.device, find_unused_parameters: bool) -> None:
        super().__init__(parameters)
        self._device, self._sums = device, _Sums()
        self._accumulators = [get_gradient_edge(parameter).node for parameter in parameters]
        # DDP advises turning the flag off in any step that uses every parameter, and users have no flag to turn.
        never_used = [nn.Parameter(parameters[0].new_zeros(1))] * find_unused_parameters
        self.ddp = DistributedDataParallel(
            _Holder(parameters + never_used),
            process_group=world.own_group("gradients", device),
            find_unused_parameters=find_unused_parameters,
            gradient_as_bucket_view=True,
            init_sync=False,
        )
        self.ddp.register_comm_hook(self._sums, _start_bucket)
        if not find_unused_parameters:
            self._settle_buckets()

    def _settle_buckets(self) -> None:
        """DDP regroups its buckets after one step, which changes the order of sums. A resumed run must not differ."""
        self._sums.muted = True
        with gradients_set_aside(self.parameters):
            for _ in range(2):
                chain = self._zero()
                for parameter in self.parameters:
                    chain = _Reach.apply(chain, parameter)
                self.ddp(chain).backward()
        self._sums.muted = False

    def _zero(self) -> Tensor:
        return torch.zeros((), device=self._device)

    def backward(self, loss: Tensor | None) -> list[bool]:
        missed = None if loss is None else self._missed_by(loss)
        if loss is None or missed is None:
            super().backward(loss)
            loss, missed = self._zero(), self.parameters
        idle = self._sums.idle = set()
        if self.ddp.find_unused_parameters:
            # With that flag, DDP refuses an absent gradient that any backward since its last sum has touched.
            for parameter in missed:
                if parameter.grad is None:
                    idle.add(id(parameter))
                    parameter.grad = torch.zeros_like(parameter)
        self.ddp(_Reach.apply(loss, *missed) if missed else loss).backward()
        return [id(parameter) in idle for parameter in self.parameters]

    def _missed_by(self, loss: Tensor) -> list[nn.Parameter] | None:
        """The parameters outside the loss's graph, or None if the sums must wait until backward has ended."""
        # An idle branch delays a bucket on one rank only, and NCCL needs one order of collectives across groups.
        if graph_may_communicate() or loss.grad_fn is None:
            return None
        pending: list[Any] = [loss.grad_fn]
        nodes = {None, loss.grad_fn}
        for node in pending:
            for earlier, _ in node.next_functions:
                if earlier not in nodes:
                    nodes.add(earlier)
                    pending.append(earlier)
        missed = [p for p, node in zip(self.parameters, self._accumulators, strict=True) if node not in nodes]
        # A function written in Python may run a backward of its own, so that a gradient arrives unseen or twice.
        opaque = [kind.__name__.lower() for kind in set(map(type, pending)) if issubclass(kind, BackwardCFunction)]
        if opaque and (missed or self.ddp.find_unused_parameters or any("checkpoint" in name for name in opaque)):
            return None
        return missed

    def wait(self) -> list[Tensor]:
        started, self._sums.started = self._sums.started, []
        for work, _ in started:
            finish(work)
        return [bucket for _, bucket in started]


class _Holder(nn.Module):
    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__()
        self.held = nn.ParameterList(parameters)

    def forward(self, loss: Tensor) -> Tensor:
        return loss


class _Reach(torch.autograd.Function):
    """Makes backward visit parameters without giving them a gradient, so that DDP counts them as ready."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, *parameters: Tensor) -> Tensor:
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * (len(ctx.needs_input_grad) - 1)


class _Sums:
    """The hook's state. It must not refer to DDP, which would then never be freed."""

    def __init__(self) -> None:
        self.muted = False
        self.idle: set[int] = set()
        self.started: list[tuple[Any, Tensor]] = []


def _start_bucket(sums: _Sums, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    if not sums.muted:
        sums.idle.update(id(parameter) for parameter in bucket.parameters() if parameter.grad is None)
        sums.started.append((start_sum(bucket.buffer(), "gradients"), bucket.buffer()))
    # The sum lands in place. Waiting for it outside backward lets the ledger travel beside it, under the watchdog.
    done: torch.futures.Future[Tensor] = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done
