"""A run's checkpoints during `fit`. Every rank makes the same calls, and rank 0 touches the disk."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from safetensors import SafetensorError

from safedist._checkpoint import format
from safedist._checkpoint.folder import set_aside_after, tidy
from safedist._checkpoint.lock import locked
from safedist._checkpoint.resuming import find_checkpoint
from safedist._checkpoint.staging import Staging
from safedist._checkpoint.state import TrainingState
from safedist._checkpoint.weights import split_state
from safedist._checkpoint.writer import Writer
from safedist._drafts import write_whole
from safedist._runtime.activity import phase
from safedist._runtime.communication import on_every_rank, on_rank
from safedist.errors import SafedistError


class Keeper:
    def __init__(self, state: TrainingState, run: Path) -> None:
        self._state, self._run = state, run
        self._writer: Writer | None = None

    @contextmanager
    def opened(self, resume: str | Path | None, recipe: str | None) -> Iterator[None]:
        """Holds the run folder, with the state put back to that of the checkpoint."""
        with ExitStack() as held:
            with phase("opening the run folder"):
                on_every_rank("checking the state", self._state.refuse_unsaveable)
                on_rank("locking the run folder", lambda: self._lock(held))
                if checkpoint := find_checkpoint(self._run, resume):
                    source = f"the checkpoint of step {checkpoint.step} in {self._run if resume == 'auto' else resume}"
                    self._state.restore(checkpoint, source)
                del checkpoint
                on_rank("preparing the run folder", lambda: self._prepare(recipe, held))
            yield

    def _lock(self, held: ExitStack) -> None:
        held.enter_context(locked(self._run))
        tidy(self._run)

    def _prepare(self, recipe: str | None, held: ExitStack) -> None:
        try:
            set_aside_after(self._run, self._state.progress.step)
            if recipe is not None:
                write_whole(self._run / "recipe.yaml", recipe)
        except OSError as error:
            raise SafedistError(f"cannot write to {self._run}: {error.strerror}. Choose another output_dir.") from None
        self._writer = Writer(self._run, self._state.config)
        held.callback(self._writer.close)

    def save(self) -> None:
        with phase("saving a checkpoint"):
            checkpoint = self._state.capture()
            if self._writer:
                self._writer.submit(checkpoint)

    def report_failure(self) -> None:
        if self._writer:
            self._writer.report_failure()

    def finish(self, *, with_checkpoint: bool) -> None:
        """Returns when all is on the disk, the bare weights too. No later checkpoint will make up for a failure."""
        if with_checkpoint:
            self.save()
        with phase("saving the last checkpoint"):
            on_rank("the last checkpoint", self._write_out)

    def _write_out(self) -> None:
        if self._writer and (problem := self._writer.wait()):
            raise SafedistError(problem)
        weights = Staging().copy(split_state(self._state.model)[0], contiguous=True)
        try:
            format.write_weights(weights, self._run / format.WEIGHTS)
        except (OSError, SafetensorError) as error:
            raise SafedistError(
                f"cannot write {self._run / format.WEIGHTS}: {error}\n"
                "The last checkpoint is whole. Free some space, and resume to write the file."
            ) from None
