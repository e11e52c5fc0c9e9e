"""Every rank holds the whole model, and DistributedDataParallel gathers its gradients into buckets.

DDP wraps a module that only holds the parameters and passes the finished loss through. The user's model is never
wrapped, so submodules and custom methods are synchronised like `forward`.
"""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import compress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from safedist._compat import GroupOfOne, Inventory, gradient_hooks_held, users_of_storage
from safedist._parallel.forward_pass import Backward, current_pass
from safedist._parallel.sparse import SparseReducer, sparse_weights
from safedist._parallel.strategy import Reducer, Strategy, put_gradients, take_gradients
from safedist._parallel.sync_batch_norm import GlobalBatchNorm
from safedist._runtime.activity import now
from safedist._runtime.communication import copy_from_first_rank, finish, require_agreement, start_sum
from safedist._wording import listing
from safedist.errors import SafedistError


class Replicated(Strategy):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._batch_norm = GlobalBatchNorm(self._model)

    def prepare(self) -> None:
        super().prepare()
        model = self._model
        tensors = dict(sorted((*model.named_parameters(), *model.named_buffers()), key=lambda entry: entry[0]))
        # A lazy module gets its weights, and rank 0's values, before the first update.
        tensors = {name: tensor for name, tensor in tensors.items() if not nn.parameter.is_lazy(tensor)}
        require_agreement(
            "the model's shape",
            {name: f"{tensor.dtype} {list(tensor.shape)}" for name, tensor in tensors.items()},
            "Every rank must build the same model. Look for a size that depends on the rank, or on its own data.",
        )
        if synced := [name for name, module in model.named_modules() if isinstance(module, nn.SyncBatchNorm)]:
            raise SafedistError(
                f"the model has nn.SyncBatchNorm in {listing(synced, most=3)}.\n"
                "Remove convert_sync_batchnorm: safedist takes ordinary batch norm over the global batch."
            )
        copy_from_first_rank([tensor for tensor in tensors.values() if tensor.layout == torch.strided], self._device)

    @contextmanager
    def stepping(self, inventory: Inventory) -> Iterator[None]:
        batch_norm = self._batch_norm.installed(inventory) if self._config.batch_norm == "sync" else nullcontext()
        # On one thread, backward takes its nodes in the reverse of their making, and so its collectives too.
        with batch_norm, torch.autograd.set_multithreading_enabled(False):
            yield

    def reducer(self, parameters: list[nn.Parameter], has_idle_parameters: bool) -> Reducer:
        # On a device, DDP's search costs pinned memory and a second wait. Idle parameters are found without it too.
        searches = has_idle_parameters and self._device.type == "cpu"
        tables = sparse_weights(self._model)
        dense, sparse = [p for p in parameters if p not in tables], [p for p in parameters if p in tables]
        reducer = BucketReducer(dense, searches) if dense else Reducer([])
        return SparseReducer(reducer, sparse) if sparse else reducer


class BucketReducer(Reducer):
    """DDP has a group of its own rank alone, and our hook does the sums. So a rank can build a new DDP by itself."""

    def __init__(self, parameters: list[nn.Parameter], find_unused_parameters: bool) -> None:
        super().__init__(parameters)
        self._find_unused_parameters, self._gradients_are_kept = find_unused_parameters, False
        self._build()

    @torch.enable_grad()
    def _build(self) -> None:
        # The old DDP goes first, with its buckets and its hooks.
        self.ddp: Any = None
        self._buckets = _Buckets()
        self._bucket_users: list[int] = []
        self._accumulators, self._strides = self._wiring()
        self._storages = [weakref.ref(parameter.untyped_storage()) for parameter in self.parameters]
        # DDP advises turning the flag off in any step that uses every parameter, and users have no flag to turn.
        never_used = [nn.Parameter(self.parameters[0].new_zeros(1))] * self._find_unused_parameters
        self.ddp = nn.parallel.DistributedDataParallel(
            _Holder(self.parameters + never_used),
            process_group=GroupOfOne(),
            find_unused_parameters=self._find_unused_parameters,
            gradient_as_bucket_view=True,
            init_sync=False,
        )
        self.ddp.register_comm_hook(self._buckets, _bucket_is_ready)
        # DDP regroups its buckets after one step, which changes the order of sums. A resumed run must not differ.
        for _ in range(0 if self._find_unused_parameters else 2):
            chain = self.parameters[0].new_zeros((), dtype=torch.float32)
            for parameter in self.parameters:
                chain = _Reach.apply(chain, parameter)
            with gradient_hooks_held(self.parameters):
                self.ddp(chain).backward()
            take_gradients(self.parameters)
        self._buckets.reset()

    @torch.enable_grad()
    def _wiring(self) -> tuple[list[Any], list[tuple[int, ...]]]:
        return [get_gradient_edge(p).node for p in self.parameters], [p.stride() for p in self.parameters]

    def begin(self) -> None:
        super().begin()
        buckets = self._buckets
        is_stale = buckets.is_in_use
        if any(users_of_storage(b) > users for b, users in zip(buckets.ready, self._bucket_users, strict=False)):
            # Someone has kept a gradient. It keeps the old buckets, and later gradients are copies.
            is_stale = self._gradients_are_kept = True
        if any(seen() is not p.untyped_storage() for seen, p in zip(self._storages, self.parameters, strict=True)):
            self._storages = [weakref.ref(parameter.untyped_storage()) for parameter in self.parameters]
            # A cast or a move replaces the accumulators, on which DDP's hooks sit.
            if self._wiring() != (self._accumulators, self._strides):
                is_stale = True
                now.doubts.add(
                    "the model was cast or moved, which rounds its weights. Do that to a copy, or on all ranks."
                )
        if is_stale:
            self._build()
        self._buckets.reset()

    def backward(self, terms: Iterable[Tensor], *, is_last: bool = False, retain_graph: bool = False) -> None:
        if current_pass().is_placeholder:
            # It must take part in backward's collectives, and leave nothing: zero times NaN is NaN.
            gradients = take_gradients(self.parameters)
            super().backward(terms, retain_graph=retain_graph)
            put_gradients(self.parameters, gradients)
            return
        backward = Backward(terms, self._accumulators if is_last else (), strictly=self._find_unused_parameters)
        missed = backward.missed() if is_last else None
        with gradient_hooks_held(self.parameters):
            if backward.loss is None or missed is None:
                backward.run(retain_graph=retain_graph)
            else:
                self._buckets.sends_at_once = backward.keeps_order
                self._fill_buckets(backward.loss, list(compress(self.parameters, missed)))

    @torch.enable_grad()
    def _fill_buckets(self, loss: Tensor, missed: list[nn.Parameter]) -> None:
        self._buckets.is_in_use = True
        if self._find_unused_parameters:
            # With that flag, DDP refuses an absent gradient that any backward since its last sum has touched.
            for parameter in missed:
                if parameter.grad is None:
                    self._buckets.idle.add(id(parameter))
                    parameter.grad = torch.zeros_like(parameter)
        self.ddp(_Reach.apply(loss, *missed) if missed else loss).backward()

    def start_sum(self) -> list[bool]:
        if not self._buckets.is_in_use:
            with gradient_hooks_held(self.parameters):
                self._fill_buckets(self.parameters[0].new_zeros((), dtype=torch.float32), self.parameters)
        self._buckets.send()
        return [id(parameter) in self._buckets.idle for parameter in self.parameters]

    def wait(self) -> list[Tensor]:
        self._buckets.wait()
        self._buckets.is_in_use = False
        self._bucket_users = [users_of_storage(bucket) for bucket in self._buckets.ready]
        return list(self._buckets.ready)

    def hand_over(self, unused: list[bool], *, copy: bool = False) -> None:
        # DDP goes on using the very tensors that it has put there, so `grad.data = ...` must meet others.
        detach = Tensor.clone if copy or self._gradients_are_kept else Tensor.detach
        for parameter, is_unused in zip(self.parameters, unused, strict=True):
            # Zeros are not None: weight decay would move a parameter that no rank used.
            parameter.grad = None if is_unused or parameter.grad is None else detach(parameter.grad)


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


class _Buckets:
    """The hook's state. It must not refer to DDP, which would then never be freed."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.is_in_use = self.sends_at_once = False
        self.idle: set[int] = set()
        self.ready: list[Tensor] = []
        self.sums: list[Any] = []
        self._sent = 0

    def send(self) -> None:
        self.sums += [start_sum(bucket, "gradients") for bucket in self.ready[self._sent :]]
        self._sent = len(self.ready)

    def wait(self) -> None:
        while self.sums:
            finish(self.sums.pop(0))


def _bucket_is_ready(buckets: _Buckets, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    buckets.idle.update(id(parameter) for parameter in bucket.parameters() if parameter.grad is None)
    buckets.ready.append(bucket.buffer())
    if buckets.sends_at_once:
        buckets.send()
    # The sum lands in place. Waiting for it outside backward lets the ledger travel beside it, under the watchdog.
    done: torch.futures.Future[Tensor] = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done
