"""Running the loss an extra time, and leaving no trace of it.

A rehearsal sees every write, and so undoes whatever the loss does. A real pass may have to be taken again too, but
cannot afford to watch, so its snapshot holds what the rehearsals have seen the loss change.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

from safedist._compat import (
    Inventory,
    OperatorMode,
    gradient_hooks,
    gradient_hooks_held,
    makes_new_tensors,
    storage_number,
    tree_leaves,
    written_by,
)
from safedist._parallel.forward_pass import new_pass
from safedist._parallel.strategy import put_gradients, take_gradients
from safedist._runtime.fingerprints import fingerprint
from safedist._runtime.randomness import set_state, state_of, streams_preserved
from safedist._runtime.reach import holds_state, outer_state, reachable
from safedist._runtime.saved_state import SavedState, attributes_set, memory_of
from safedist._step.iterators import iterators_rewound
from safedist._step.program import OwnState, Program
from safedist._step.snapshot import LONGEST_CONTAINER, SideEffects, contents_of, loaders_of
from safedist._step.window import Window


@contextmanager
def rehearsal(program: Program, batches: list[Any], loss_fn: Any = None) -> Iterator["Traces"]:
    with iterators_rewound(program.trainer), streams_preserved(program.device):
        traces = Traces(program, batches, loss_fn)
        leaves = [tensor for tensor in traces.saved.tensors if tensor.is_leaf]
        gradients = take_gradients(leaves)
        try:
            with new_pass(mode="rehearsal"), gradient_hooks_held(leaves):
                try:
                    with traces.writes:
                        yield traces
                finally:
                    traces.undo([hooks for leaf in leaves for hooks in gradient_hooks(leaf) if hooks])
        finally:
            put_gradients(leaves, gradients)


@contextmanager
def rehearsing(window: Window, *more_batches: Any) -> Iterator[None]:
    """Rehearses the window's loss, so that the snapshots of its real passes learn what to hold."""
    program = window.program
    with rehearsal(program, [*window.batches, *more_batches], window.loss_fn) as traces:
        yield
    if traces.side_effects:
        program.strategy.refuse_lost_writes(traces.side_effects.written)
        program.side_effects[window.optimizer] = traces.side_effects


@contextmanager
def uncompiled() -> Iterator[None]:
    """Compiled graphs cannot be traced op by op, nor go through backward twice."""
    with torch.compiler.set_stance("force_eager"):
        yield


class Traces:
    """The state of all that a loss can reach, and what a rehearsal has done to it so far."""

    def __init__(self, program: Program, batches: list[Any], loss_fn: Any) -> None:
        self._program, self._batches = program, contents_of(batches)
        self._inputs = [value for value in self._batches if isinstance(value, Tensor)]
        tracked = program.tracked
        roots = [program.model, program.trainer, loss_fn, *program.optimizers.by_name.values(), *tracked.values()]
        ids = set(map(id, tracked.values()))
        others = reachable(roots, lambda value: id(value) in ids or holds_state(value), but=loaders_of(program))
        stateful = [OwnState(program.trainer), *(own for name, own in tracked.items() if name not in program.modules)]
        self.saved = SavedState([*self._batches, *others, *outer_state(others)], LONGEST_CONTAINER, stateful)
        self.writes = _Writes(self._inputs)
        self.side_effects: SideEffects | None = None

    def undo(self, new_gradient_hooks: list[dict[int, Any]]) -> None:
        written, changed = self.writes.undo(), [*self.saved.restore(), *new_gradient_hooks]
        for hooks in new_gradient_hooks:
            hooks.clear()
        stateful = self.saved.restore_stateful()
        buffers = {storage_number(buffer) for _, _, buffer in Inventory(*self._program.modules.values()).buffers}
        written = [tensor for tensor in written if storage_number(tensor) not in buffers]
        if written or changed or stateful:
            inputs, batch = set(map(storage_number, self._inputs)), set(map(id, self._batches))
            other_writes = [tensor for tensor in written if storage_number(tensor) not in inputs]
            other_changes = [value for value in changed if id(value) not in batch]
            changes_batch = len(other_writes) + len(other_changes) < len(written) + len(changed)
            self.side_effects = SideEffects(other_changes, other_writes, stateful, changes_batch)

    def under(self, mode: OperatorMode) -> AbstractContextManager[None]:
        """Acts as `with mode`, but each operator then comes to Python once, and not twice."""
        return attributes_set(self.writes, inner=mode)

    def has_drawn_unseen(self) -> bool:
        """Says whether the loss has drawn from a generator of the program's own that is not torch's."""
        return self.saved.has_drawn(but=torch.Generator)

    def changed(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns those that are new, or have been written to."""
        untouched = {storage_number(view) for view, _ in self.saved.views} - self.writes.storages()
        return {name: tensor for name, tensor in tensors.items() if storage_number(tensor) not in untouched}


class _Writes(OperatorMode):
    """Keeps what was in each older tensor before the first write to it, and the state of each generator that draws."""

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.inner: OperatorMode | None = None
        self._new: set[int | None] = {None}
        self._earlier: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}
        self._generators: list[tuple[torch.Generator, Any]] = []
        # A write through `.numpy()` passes no operator.
        self._exposed = [(own.data, own.detach().clone()) for own in inputs if own.is_cpu and memory_of(own)]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in written_by(func, args, kwargs):
            if storage_number(tensor) not in self._new and memory_of(tensor) not in self._earlier:
                self._earlier[memory_of(tensor)] = tensor.data, tensor.detach().clone()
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
            if not memory_of(tensor) or tensor.untyped_storage().nbytes():
                tensor.data.copy_(value)
        # NaN is equal to nothing, so the bits decide.
        unequal = [pair for pair in self._exposed if not torch.equal(*pair)]
        unseen = [tensor.copy_(value) for tensor, value in unequal if fingerprint(tensor) != fingerprint(value)]
        return [*(tensor for tensor, _ in self._earlier.values()), *unseen]
