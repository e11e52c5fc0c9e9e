"""What must be put back if a real pass is taken again."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import Dataset

from safedist._compat import buffer_table
from safedist._runtime.randomness import capture_streams, restore_streams
from safedist._runtime.reach import reachable
from safedist._runtime.saved_state import SavedState, TensorCopies
from safedist._step.buffers import BufferCopy
from safedist._step.iterators import Bookmarks
from safedist._step.program import Program, Stateful
from safedist._step.window import Window

LONGEST_CONTAINER = 100_000


class SideEffects(NamedTuple):
    """What rehearsals have seen a loss change, beside the model's buffers and the random streams."""

    changed: list[Any]
    """Containers, arrays, generators, variables, and tensors that it points to other memory."""
    written: list[Tensor]
    stateful: list[Stateful]
    changes_batch: bool


def contents_of(batches: list[Any]) -> list[Any]:
    return reachable(batches, lambda value: not isinstance(value, Dataset))


def loaders_of(program: Program) -> list[Any]:
    """No walk enters these, since a list of ready-made batches would take long to go through."""
    return [program.trainer.train_loader, program.trainer.val_loader]


class Snapshot:
    """Holds the buffers, the random streams, the places of iterators, and the loss's known side effects."""

    def __init__(self, window: Window, buffers: BufferCopy | None = None) -> None:
        """`buffers` is a copy of all buffers that has just been taken, and spares the snapshot its own."""
        program = window.program
        self._device, self._slots = program.device, window.inventory.buffers
        self._streams, self._bookmarks = capture_streams(program.device), Bookmarks(program.trainer)
        slots = [] if buffers else self._slots
        own = {id(buffer_table(module)) for module in window.inventory.batch_norms} if slots else set()
        self._statistics = TensorCopies(buffer for owner, _, buffer in slots if id(owner) in own)
        self._buffers = buffers or TensorCopies(buffer for owner, _, buffer in slots if id(owner) not in own)
        effects = program.side_effects.get(window.optimizer)
        self._effects = effects and _SavedEffects(effects, window)

    def restore_buffers(self) -> None:
        for owner, name, buffer in self._slots:
            owner[name] = buffer
        self._statistics.restore()
        self._buffers.restore()

    def restore_for_next_micro_batch(self) -> None:
        """Restores weights, buffers and iterators. The statistics of local batch norm count every micro-batch."""
        self._bookmarks.rewind()
        if self._effects:
            self._effects.state.restore_views()
            self._effects.written.restore()
        for owner, name, buffer in self._slots:
            owner[name] = buffer
        self._buffers.restore()

    def restore(self) -> None:
        self._bookmarks.rewind()
        if self._effects:
            self._effects.restore()
        self.restore_buffers()
        restore_streams(self._streams, self._device)


class _SavedEffects:
    def __init__(self, effects: SideEffects, window: Window) -> None:
        batches = contents_of(window.batches) if effects.changes_batch else []
        # A container that the loss has replaced may be the next one that it changes.
        changed = reachable(effects.changed, lambda _: False, but=loaders_of(window.program))
        self.state = SavedState([*batches, *changed], LONGEST_CONTAINER, effects.stateful)
        self.written = TensorCopies(effects.written)
        self._inputs = TensorCopies(value for value in batches if isinstance(value, Tensor))

    def restore(self) -> None:
        self.state.restore()
        self.state.restore_stateful()
        self._inputs.restore()
        self.written.restore()
