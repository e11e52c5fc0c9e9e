"""Watching what `train_step` does before it calls `optimize`, so that the step can be taken again."""

from contextlib import ExitStack

from torch.nn.modules.lazy import LazyModuleMixin

from safedist._checks.together import failing_together
from safedist._data.parts import Part
from safedist._data.reloading import digest_of
from safedist._runtime.randomness import capture_streams, restore_streams
from safedist._runtime.reach import holds_state, reachable
from safedist._runtime.saved_state import SavedState
from safedist._step.iterators import Bookmarks, iterators_rewound
from safedist._step.program import Program
from safedist._step.rehearsal import Traces


class StepStart(ExitStack):
    """It sees every write, as a rehearsal does, until it is closed. A failure until then is raised on every rank."""

    def __init__(self, program: Program, parts: list[Part]) -> None:
        super().__init__()
        self._program, self._batches = program, [part.batch for part in parts]
        self._digest, self._streams = digest_of(self._batches), capture_streams(program.device)
        self.has_changed_batches = False
        self._lazy = [own for _, own in program.named_modules() if isinstance(own, LazyModuleMixin)]
        self.enter_context(failing_together())
        # Iterators become rewindable, and are wound forward again unless the step is undone.
        self.callback(lambda: self._reached.rewind())
        self.enter_context(iterators_rewound(program.trainer))
        self._bookmarks = self._reached = Bookmarks(program.trainer)
        self._traces = Traces(program, self._batches, None)
        self.callback(self._note_end)
        self.enter_context(self._traces.writes)

    def _note_end(self) -> None:
        self._reached = Bookmarks(self._program.trainer)
        self.has_changed_batches = digest_of(self._batches) != self._digest

    def undo(self) -> None:
        # Lazy modules may have got their shapes since, and must keep them.
        shaped = SavedState(reachable(self._lazy, holds_state))
        self._traces.undo([])
        shaped.restore()
        self._bookmarks.rewind()
        restore_streams(self._streams, self._program.device)
