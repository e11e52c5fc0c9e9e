"""Running the loss an extra time, and leaving no trace of it.

A rehearsal sees every write, and so undoes whatever the loss does. A real pass may have to be taken again too, but
cannot afford to watch, so its snapshot holds what the rehearsals have seen the loss change.
"""

import copy
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler

from safedist._compat import (
    Inventory,
    OperatorMode,
    buffer_table,
    copy_all,
    gradient_hooks_held,
    makes_new_tensors,
    storage_number,
    tree_leaves,
    tree_map_only,
    written_by,
)
from safedist._parallel.strategy import put_gradients, take_gradients
from safedist._runtime.activity import now, phase
from safedist._runtime.fingerprints import fingerprint
from safedist._runtime.holdings import Holdings, is_own_code, reachable, set_state, state_of
from safedist._runtime.randomness import capture_streams, restore_streams
from safedist._state import RunState
from safedist._step.window import Window

_LONGEST_CONTAINER = 100_000


@contextmanager
def rehearsal(state: RunState, batches: list[Any], loss_fn: Any = None, *, learns: bool = True) -> Iterator[Holdings]:
    """What `loss_fn` changes is noted for the snapshots of real passes, if the rehearsal `learns`."""
    program, streams, writes = _Program(state, batches, loss_fn), capture_streams(state.device), _Writes()
    leaves = [tensor for tensor in program.tensors if tensor.is_leaf]
    gradients = take_gradients(leaves)
    writes.expect_unseen(program.inputs)
    try:
        with phase(now.phase, mode="rehearsal"), gradient_hooks_held(leaves), writes:
            yield program.holdings
    finally:
        written = writes.undo()
        has_changed = program.restore()
        put_gradients(leaves, gradients)
        restore_streams(streams, state.device)
    if learns and loss_fn is not None:
        buffers, inputs = (
            set(map(storage_number, (b for _, _, b in Inventory(*state.modules.values()).buffers))),
            set(map(storage_number, program.inputs)),
        )
        written = [tensor for tensor in written if storage_number(tensor) not in buffers]
        if written or has_changed:
            state.side_effects = [tensor for tensor in written if storage_number(tensor) not in inputs]


@contextmanager
def uncompiled() -> Iterator[None]:
    """Compiled graphs cannot be traced op by op, nor go through backward twice."""
    with torch.compiler.set_stance("force_eager"):
        yield


class Snapshot:
    """Taken before a real pass."""

    def __init__(self, state: RunState, window: Window) -> None:
        self._device, self._slots = state.device, window.inventory.buffers
        self._streams = capture_streams(state.device)
        own = {id(buffer_table(module)) for module in window.inventory.batch_norms}
        self._statistics = _Copies(buffer for owner, _, buffer in self._slots if id(owner) in own)
        self._buffers = _Copies(buffer for owner, _, buffer in self._slots if id(owner) not in own)
        self._written, self._inputs, self._program = _Copies(state.side_effects or []), _Copies([]), None
        if state.side_effects is not None:
            self._program = _Program(state, window.batches, window.loss_fn)
            self._inputs = _Copies(self._program.inputs)

    def restore_buffers(self) -> None:
        for owner, name, buffer in self._slots:
            owner[name] = buffer
        self._statistics.restore()
        self._buffers.restore()

    def restore_for_next_piece(self) -> None:
        """Weights and buffers, but not the statistics of local batch norm, which count every piece."""
        if self._program:
            self._program.restore_views()
        for owner, name, buffer in self._slots:
            owner[name] = buffer
        self._written.restore()
        self._buffers.restore()

    def restore(self) -> None:
        if self._program:
            self._program.restore()
        for copies in (self._inputs, self._written):
            copies.restore()
        self.restore_buffers()
        restore_streams(self._streams, self._device)


class _Copies:
    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._others: list[tuple[Tensor, Tensor]] = []
        self._by_dtype: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
        with torch.no_grad():
            for tensor in tensors:
                if tensor.layout != torch.strided or tensor.is_quantized:
                    self._others.append((tensor, tensor.clone()))
                # Nothing can write to an expanded tensor, or to one that was made in inference mode.
                elif (
                    not is_lazy(tensor)
                    and not tensor.is_inference()
                    and (0 not in tensor.stride() or tensor.is_contiguous())
                ):
                    copies, originals = self._by_dtype.setdefault(tensor.dtype, ([], []))
                    copies.append(torch.empty_like(tensor))
                    originals.append(tensor)
            # One launch for each dtype, not one for each buffer.
            for copies, originals in self._by_dtype.values():
                copy_all(copies, originals)

    def restore(self) -> None:
        for tensor, value in self._others:
            tensor.data = value.clone()
        for copies, originals in self._by_dtype.values():
            for tensor, value in zip(originals, copies, strict=True):
                if tensor.shape != value.shape:
                    tensor.data = torch.empty_like(value)
            # Through .data, because a graph that was built before `optimize` may have saved the tensor.
            copy_all([tensor.data for tensor in originals], copies)


class _Program:
    """The objects that a loss can reach: what they hold, and which memory their tensors point to."""

    def __init__(self, state: RunState, batches: list[Any], loss_fn: Any) -> None:
        inputs = list(reachable(batches, lambda value: not isinstance(value, Dataset)))
        self.inputs = [value for value in inputs if isinstance(value, Tensor)]
        roots = [
            state.model,
            state.trainer,
            loss_fn,
            *state.optimizers.by_name.values(),
            *state.tracked.objects.values(),
        ]
        tracked = set(map(id, state.tracked.objects.values()))

        def opens(value: Any) -> bool:
            return id(value) in tracked or _is_state(value)

        self.holdings = Holdings([*inputs, *reachable(roots, opens)], _LONGEST_CONTAINER)
        self.tensors = [tensor for tensor in dict.fromkeys(self.holdings.tensors) if not is_lazy(tensor)]
        self._views = [(tensor.data, tensor.requires_grad) for tensor in self.tensors]
        # It may lie where no attribute leads.
        parts = [state.own, *(own for name, own in state.tracked.objects.items() if name not in state.tracked.modules)]
        self._states = [(part, _copy_but_tensors(part.state_dict())) for part in parts]

    def restore(self) -> bool:
        """Returns whether anything had changed."""
        has_changed = self.holdings.restore() | self.restore_views()
        for part, saved in self._states:
            if _outline(part.state_dict()) != _outline(saved):
                part.load_state_dict(_copy_but_tensors(saved))
                has_changed = True
        return has_changed

    def restore_views(self) -> bool:
        has_changed = False
        for tensor, (view, requires_grad) in zip(self.tensors, self._views, strict=True):
            if _place_of(tensor) != _place_of(view):
                tensor.data, has_changed = view, True
            if tensor.requires_grad != requires_grad and tensor.is_leaf:
                tensor.requires_grad_(requires_grad)
        return has_changed


def _copy_but_tensors(state: Any) -> Any:
    return copy.deepcopy(state, {id(value): value for value in reachable([state]) if isinstance(value, Tensor)})


def _is_state(value: Any) -> bool:
    kind: Any = type(value)
    return _holds_state(kind)


@cache
def _holds_state(kind: type) -> bool:
    if issubclass(kind, DataLoader | Dataset | Sampler):
        return False
    # A script that has been run by its path has no module left to ask.
    filename = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    is_own = kind.__module__ in ("__main__", "types", "argparse") or (filename and is_own_code(filename))
    return bool(is_own) or issubclass(kind, nn.Module | Optimizer) or hasattr(kind, "compute_loss")


def _place_of(tensor: Tensor) -> tuple[Any, ...]:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return (storage_number(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()) if is_dense else ()


def _outline(state: Any) -> int:
    return fingerprint(tree_map_only(Tensor, lambda tensor: repr(_place_of(tensor)), state))


class _Writes(OperatorMode):
    """Keeps what was in each older tensor before the first write to it, and the state of each generator that draws."""

    def __init__(self) -> None:
        super().__init__()
        self._new: set[int | None] = {None}
        self._earlier: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}
        self._generators: list[tuple[torch.Generator, Any]] = []
        self._exposed: list[tuple[Tensor, Tensor]] = []

    def expect_unseen(self, tensors: list[Tensor]) -> None:
        """A write through `.numpy()` passes no operator."""
        self._exposed = [(own.data, own.detach().clone()) for own in tensors if own.is_cpu and _place_of(own)]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in written_by(func, args, kwargs):
            if storage_number(tensor) not in self._new and _place_of(tensor) not in self._earlier:
                self._earlier[_place_of(tensor)] = tensor.data, tensor.detach().clone()
        if kwargs and (generator := kwargs.get("generator")) is not None:
            self._generators.append((generator, state_of(generator)))
        result = func(*args, **(kwargs or {}))
        if makes_new_tensors(func):
            outputs = [result] if isinstance(result, Tensor) else tree_leaves(result)
            self._new.update(storage_number(output) for output in outputs if isinstance(output, Tensor))
        return result

    def undo(self) -> list[Tensor]:
        for generator, state in reversed(self._generators):
            set_state(generator, state)
        for tensor, value in reversed(self._earlier.values()):
            tensor.data.copy_(value)
        unseen = [tensor.copy_(value) for tensor, value in self._exposed if fingerprint(tensor) != fingerprint(value)]
        return [*(tensor for tensor, _ in self._earlier.values()), *unseen]
