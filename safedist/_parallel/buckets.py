"""Summing gradients in flat buckets, which start on their way while backward goes on."""

import weakref
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from safedist._compat import copy_all, users_of_storage, zero_all
from safedist._parallel.backward_pass import has_collectives_left
from safedist._parallel.forward_pass import current_pass
from safedist._parallel.strategy import Reducer, Surprises, put_gradients, take_gradients
from safedist._runtime.communication import finish, start_sum

# As in DDP: the first is small, so that the wire gets busy early.
_FIRST_BUCKET_BYTES, _BUCKET_BYTES = 2**20, 25 * 2**20
_ALIGNED_ELEMENTS = 8


class BucketReducer(Reducer):
    """Buckets go out in one order, and only after backward's own collectives, so every rank has the same sequence."""

    def __init__(self, parameters: list[nn.Parameter], idle: frozenset[Tensor], surprises: Surprises) -> None:
        """A bucket does not wait for those of its parameters that are expected to be `idle`."""
        super().__init__(parameters)
        self._buckets, self._surprises = [_Bucket(own, idle) for own in _in_buckets(parameters)], surprises
        self._accumulators: dict[Tensor, Any] = {}
        self._handles: list[Any] = []
        weakref.finalize(self, _remove_hooks, self._handles)
        self._add_hooks()
        self._is_listening = False
        self._sums: list[Any] = []

    @torch.enable_grad()
    def _add_hooks(self) -> None:
        _remove_hooks(self._handles)
        for bucket in self._buckets:
            for index in bucket.expected:
                node = self._accumulators[bucket.parameters[index]] = get_gradient_edge(bucket.parameters[index]).node
                self._handles.append(node.register_hook(partial(_on_gradient, weakref.ref(self), bucket, index)))

    def begin(self) -> None:
        super().begin()
        self._sums = []
        for bucket in self._buckets:
            bucket.reset()

    def backward(self, terms: Iterable[Tensor], *, is_last: bool = False, retain_graph: bool = False) -> None:
        # A placeholder must take part in backward's collectives, and leave nothing: zero times NaN is NaN.
        kept = take_gradients(self.parameters) if current_pass().is_placeholder else None
        self._is_listening = is_last and kept is None
        try:
            super().backward(terms, retain_graph=retain_graph)
        finally:
            was_listening, self._is_listening = self._is_listening, False
        if kept is not None:
            put_gradients(self.parameters, kept)
        if was_listening and self._has_lost_hooks():
            self._surprises.was_cast = True
            self._add_hooks()

    @torch.enable_grad()
    def _has_lost_hooks(self) -> bool:
        """A cast or a move replaces the accumulators, on which they sit."""
        unheard = [bucket.parameters[index] for bucket in self._buckets for index in bucket.pending]
        return any(
            own.grad is not None and get_gradient_edge(own).node is not self._accumulators[own] for own in unheard
        )

    def note_gradient(self, bucket: "_Bucket", index: int) -> None:
        if not self._is_listening:
            return
        bucket.pending.discard(index)
        if not bucket.pending and not bucket.views:
            bucket.pack()
        if self._has_next_ready() and not has_collectives_left():
            self._send_ready()

    def _has_next_ready(self) -> bool:
        return len(self._sums) < len(self._buckets) and bool(self._buckets[len(self._sums)].views)

    def _send_ready(self) -> None:
        while self._has_next_ready():
            self._sums.append(start_sum(self._buckets[len(self._sums)].flat, "gradients"))

    def start_sum(self) -> list[bool]:
        for bucket in self._buckets:
            if not bucket.views:
                bucket.pack()
            self._send_ready()
        # A reentrant checkpoint may add to a gradient a second time, and an idle parameter may wake.
        self._surprises.has_late_gradient |= not all(super().start_sum())
        idle = {parameter for bucket in self._buckets for parameter in bucket.idle}
        return [parameter in idle for parameter in self.parameters] if idle else [False] * len(self.parameters)

    def wait(self) -> list[Tensor]:
        for collective in self._sums:
            finish(collective)
        self._sums = []
        return [bucket.flat for bucket in self._buckets]

    def hand_over(self, unused: list[bool]) -> None:
        for bucket in self._buckets:
            put_gradients(bucket.parameters, bucket.views)
            bucket.reset()
        if any(unused):
            # Zeros are not None: weight decay would move a parameter that no rank used.
            take_gradients(
                [parameter for parameter, is_unused in zip(self.parameters, unused, strict=True) if is_unused]
            )


def _on_gradient(reducer: "weakref.ref[BucketReducer]", bucket: "_Bucket", index: int, *_: Any) -> None:
    # Autograd holds this hook, and would otherwise keep the buckets alive for ever.
    if (own := reducer()) is not None:
        own.note_gradient(bucket, index)


def _remove_hooks(handles: list[Any]) -> None:
    while handles:
        handles.pop().remove()


class _Bucket:
    def __init__(self, parameters: list[nn.Parameter], idle: frozenset[Tensor]) -> None:
        # Fused optimizers are fastest on aligned memory, so odd sizes come last.
        self.parameters = sorted(parameters, key=lambda parameter: parameter.numel() % _ALIGNED_ELEMENTS != 0)
        self.expected = [index for index, parameter in enumerate(self.parameters) if parameter not in idle]
        *self._offsets, self._size = accumulate((own.numel() for own in self.parameters), initial=0)
        self._shapes = [parameter.shape for parameter in self.parameters]
        # A fused optimizer needs the parameter's strides.
        self._strides = [torch.empty_like(parameter, device="meta").stride() for parameter in self.parameters]
        self._allocate()
        self.reset()

    def _allocate(self) -> None:
        self.flat = self.parameters[0].detach().new_empty(self._size)
        self._users = users_of_storage(self.flat)

    def reset(self) -> None:
        self.pending = set(self.expected)
        self.views: list[Tensor] = []
        self.idle: list[nn.Parameter] = []

    @torch.no_grad()
    def pack(self) -> None:
        if users_of_storage(self.flat) > self._users:
            # Someone has kept a gradient, and with it this memory.
            self._allocate()
        self.views = list(map(self.flat.as_strided, self._shapes, self._strides, self._offsets))
        rows = list(zip(self.parameters, self.views, take_gradients(self.parameters), strict=True))
        self.idle = [parameter for parameter, _, gradient in rows if gradient is None]
        if self.idle:
            zero_all([view for _, view, gradient in rows if gradient is None])
        if used := [(view, gradient) for _, view, gradient in rows if gradient is not None]:
            copy_all([view for view, _ in used], [gradient for _, gradient in used])


def _in_buckets(parameters: list[nn.Parameter]) -> Iterator[list[nn.Parameter]]:
    """From the last layer to the first. Nothing else decides, so a resumed run adds in the same order."""
    filling: dict[Any, list[nn.Parameter]] = {}
    sizes: dict[Any, int] = {}
    limit = _FIRST_BUCKET_BYTES
    for parameter in reversed(parameters):
        kind = parameter.dtype, parameter.device
        filling.setdefault(kind, []).append(parameter)
        sizes[kind] = sizes.get(kind, 0) + parameter.nbytes
        if sizes[kind] >= limit:
            yield filling.pop(kind)
            sizes[kind], limit = 0, _BUCKET_BYTES
    yield from filling.values()
