"""Running the loss an extra time, and leaving no trace of it.

A rehearsal sees every write, and so undoes whatever the loss does. A real pass may have to be taken again too, but
cannot afford to watch, so its snapshot holds what the rehearsals have seen the loss change.
"""

import copy
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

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
    local,
    makes_new_tensors,
    storage_number,
    tree_leaves,
    tree_map_only,
    written_by,
)
from safedist._parallel.forward_pass import new_pass
from safedist._parallel.strategy import put_gradients, take_gradients
from safedist._runtime.fingerprints import fingerprint
from safedist._runtime.holdings import Holdings, is_own_code, reachable, set_state, state_of
from safedist._runtime.randomness import capture_streams, restore_streams, streams_preserved
from safedist._step.iterators import Bookmarks, iterators_rewound
from safedist._step.program import OwnState, Program, Stateful
from safedist._step.window import Window

_LONGEST_CONTAINER = 100_000


@contextmanager
def rehearsal(program: Program, batches: list[Any], loss_fn: Any = None) -> Iterator["Traces"]:
    with iterators_rewound(program.trainer), streams_preserved(program.device):
        objects, writes = _everything(program, batches, loss_fn), _Writes()
        leaves = [tensor for tensor in objects.tensors if tensor.is_leaf]
        gradients, traces = take_gradients(leaves), Traces(objects, writes)
        writes.expect_unseen(objects.inputs)
        try:
            with new_pass(mode="rehearsal"), gradient_hooks_held(leaves), writes:
                yield traces
        finally:
            traces.undo(program)
            put_gradients(leaves, gradients)


@contextmanager
def rehearsing(window: Window, *more_batches: Any) -> Iterator[None]:
    """A rehearsal of the window's loss, from which the snapshots of its real passes learn what to hold."""
    program = window.program
    with rehearsal(program, [*window.batches, *more_batches], window.loss_fn) as traces:
        yield
    if traces.side_effects:
        program.strategy.refuse_lost_writes(traces.side_effects.written)
        program.side_effects[window.optimizer] = traces.side_effects


class SideEffects(NamedTuple):
    """What a loss changes, beside its batch, the model's buffers and the random streams."""

    holders: list[Any]
    """Containers, arrays, generators, and tensors that it points to other memory."""
    written: list[Tensor]
    parts: list[Stateful]


class Traces:
    """What a rehearsal has done so far."""

    def __init__(self, objects: "_Objects", writes: "_Writes") -> None:
        self._objects, self._writes = objects, writes
        self.side_effects: SideEffects | None = None

    def undo(self, program: Program) -> None:
        written, (holders, parts) = self._writes.undo(), self._objects.restore()
        buffers = {storage_number(buffer) for _, _, buffer in Inventory(*program.modules.values()).buffers}
        written = [tensor for tensor in written if storage_number(tensor) not in buffers]
        if written or holders or parts:
            inputs, batch = set(map(storage_number, self._objects.inputs)), set(map(id, self._objects.batches))
            written = [tensor for tensor in written if storage_number(tensor) not in inputs]
            self.side_effects = SideEffects([holder for holder in holders if id(holder) not in batch], written, parts)

    @contextmanager
    def under(self, mode: OperatorMode) -> Iterator[None]:
        """As `with mode`, but each operator then comes to Python once, and not twice."""
        self._writes.inner = mode
        try:
            yield
        finally:
            self._writes.inner = None

    def has_drawn_unseen(self) -> bool:
        """From a generator of the program's own that is not torch's."""
        return self._objects.holdings.has_drawn(but=torch.Generator)

    def changed(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Those that are new, or have been written to."""
        untouched = {storage_number(view) for view, _ in self._objects.views} - self._writes.storages()
        return {name: tensor for name, tensor in tensors.items() if storage_number(tensor) not in untouched}


@contextmanager
def uncompiled() -> Iterator[None]:
    """Compiled graphs cannot be traced op by op, nor go through backward twice."""
    with torch.compiler.set_stance("force_eager"):
        yield


class Snapshot:
    """Taken before a real pass."""

    def __init__(self, window: Window) -> None:
        program = window.program
        self._device, self._slots = program.device, window.inventory.buffers
        self._streams, self._bookmarks = capture_streams(program.device), Bookmarks(program.trainer)
        own = {id(buffer_table(module)) for module in window.inventory.batch_norms}
        self._statistics = _Copies(buffer for owner, _, buffer in self._slots if id(owner) in own)
        self._buffers = _Copies(buffer for owner, _, buffer in self._slots if id(owner) not in own)
        self._written, self._inputs, self._objects = _Copies([]), _Copies([]), None
        if effects := program.side_effects.get(window.optimizer):
            holders = reachable(effects.holders, lambda _: False, but=_loaders(program))
            self._objects = _Objects(window.batches, holders, effects.parts)
            self._written, self._inputs = _Copies(effects.written), _Copies(self._objects.inputs)

    def restore_buffers(self) -> None:
        for owner, name, buffer in self._slots:
            owner[name] = buffer
        self._statistics.restore()
        self._buffers.restore()

    def restore_for_next_piece(self) -> None:
        """Weights, buffers and iterators, but not the statistics of local batch norm, which count every piece."""
        self._bookmarks.rewind()
        if self._objects:
            self._objects.restore_views()
        for owner, name, buffer in self._slots:
            owner[name] = buffer
        self._written.restore()
        self._buffers.restore()

    def restore(self) -> None:
        self._bookmarks.rewind()
        if self._objects:
            self._objects.restore()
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


class _Objects:
    """Some batches and other objects: what they hold, and which memory their tensors point to."""

    def __init__(self, batches: list[Any], others: Iterable[Any], parts: list[Stateful]) -> None:
        self.batches = list(reachable(batches, lambda value: not isinstance(value, Dataset)))
        self.inputs = [value for value in self.batches if isinstance(value, Tensor)]
        self.holdings = Holdings([*self.batches, *others], _LONGEST_CONTAINER)
        self.tensors = [tensor for tensor in dict.fromkeys(self.holdings.tensors) if not is_lazy(tensor)]
        self.views = [(local(tensor).data, tensor.requires_grad) for tensor in self.tensors]
        self._states = [(part, _copy_but_tensors(part.state_dict())) for part in parts]

    def restore(self) -> tuple[list[Any], list[Stateful]]:
        """Returns the objects that had changed, and the parts whose state lies where no attribute leads."""
        changed = [*self.holdings.restore(), *self.restore_views()]
        parts = [(part, saved) for part, saved in self._states if _outline(part.state_dict()) != _outline(saved)]
        for part, saved in parts:
            part.load_state_dict(_copy_but_tensors(saved))
        return changed, [part for part, _ in parts]

    def restore_views(self) -> list[Tensor]:
        changed = []
        for tensor, (view, requires_grad) in zip(self.tensors, self.views, strict=True):
            if _place_of(tensor) != _place_of(view):
                local(tensor).data = view
                changed.append(tensor)
            if tensor.requires_grad != requires_grad and tensor.is_leaf:
                tensor.requires_grad_(requires_grad)
        return changed


def _everything(program: Program, batches: list[Any], loss_fn: Any) -> _Objects:
    """All that a loss can reach."""
    tracked = program.tracked
    roots = [program.model, program.trainer, loss_fn, *program.optimizers.by_name.values(), *tracked.values()]
    ids = set(map(id, tracked.values()))
    others = reachable(roots, lambda value: id(value) in ids or _is_state(value), but=_loaders(program))
    parts = [OwnState(program.trainer), *(own for name, own in tracked.items() if name not in program.modules)]
    return _Objects(batches, others, parts)


def _loaders(program: Program) -> list[Any]:
    # A list of ready-made batches would take long to go through.
    return [program.trainer.train_loader, program.trainer.val_loader]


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
    tensor = local(tensor)
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return (storage_number(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()) if is_dense else ()


def _outline(state: Any) -> int:
    return fingerprint(tree_map_only(Tensor, lambda tensor: repr(_place_of(tensor)), state))


class _Writes(OperatorMode):
    """Keeps what was in each older tensor before the first write to it, and the state of each generator that draws."""

    def __init__(self) -> None:
        super().__init__()
        self.inner: OperatorMode | None = None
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
        result = self.inner.__torch_dispatch__(func, types, args, kwargs) if self.inner else func(*args, **kwargs or {})
        if makes_new_tensors(func):
            outputs = [result] if isinstance(result, Tensor) else tree_leaves(result)
            self._new.update(storage_number(output) for output in outputs if isinstance(output, Tensor))
        return result

    def storages(self) -> set[int | None]:
        return {storage_number(tensor) for tensor, _ in self._earlier.values()}

    def undo(self) -> list[Tensor]:
        for generator, state in reversed(self._generators):
            set_state(generator, state)
        for tensor, value in reversed(self._earlier.values()):
            # A block's gathered weights have been freed.
            if not _place_of(tensor) or tensor.untyped_storage().nbytes():
                tensor.data.copy_(value)
        # NaN is equal to nothing, so the bits decide.
        unequal = [pair for pair in self._exposed if not torch.equal(*pair)]
        unseen = [tensor.copy_(value) for tensor, value in unequal if fingerprint(tensor) != fingerprint(value)]
        return [*(tensor for tensor, _ in self._earlier.values()), *unseen]
