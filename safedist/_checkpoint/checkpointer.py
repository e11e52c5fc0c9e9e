"""A run's checkpoints during `fit`. Every rank makes the same calls, and a thread of rank 0 touches the disk."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from safetensors import SafetensorError

from safedist._checkpoint import format
from safedist._checkpoint.contents import capture, restore, saveable_parts
from safedist._checkpoint.folder import locked, prune, set_aside_after, tidy
from safedist._checkpoint.format import Checkpoint
from safedist._checkpoint.frozen import FrozenWeights, untrained_names
from safedist._checkpoint.resuming import find_checkpoint
from safedist._checkpoint.values import Staging
from safedist._checkpoint.weights import split_state
from safedist._run.state import RunState
from safedist._runtime import world
from safedist._runtime.activity import phase
from safedist._runtime.communication import on_every_rank, on_rank
from safedist._runtime.drafts import write_whole
from safedist._runtime.notices import warn
from safedist.errors import SafedistError


class Checkpointer:
    def __init__(self, state: RunState) -> None:
        self._state, self._run = state, Path(state.config.output_dir or "")
        self._staging, self._frozen = Staging(), FrozenWeights(self._run / "checkpoints")
        self._pending: Future[str | None] | None = None

    @contextmanager
    def opened(self, resume: str | Path | None, recipe: str | None, goes_on: bool) -> Iterator[None]:
        """Holds the run folder, with the state put back to that of the checkpoint. A trainer `goes_on` from its own."""
        with ExitStack() as held:
            with phase("opening the run folder"):
                on_every_rank("checking the state", lambda: saveable_parts(self._state))
                self._claim(held)
                if checkpoint := None if goes_on and resume is None else find_checkpoint(self._state, resume):
                    source = f"the checkpoint of step {checkpoint.step} in {self._run if resume == 'auto' else resume}"
                    restore(self._state, checkpoint, source)
                del checkpoint
                on_rank("preparing the run folder", lambda: self._prepare(recipe))
            self._thread = held.enter_context(ThreadPoolExecutor(1, thread_name_prefix="safedist-checkpoint"))
            try:
                yield
            finally:
                self.report_failure(wait=True)
                self._staging = Staging()

    def _claim(self, held: ExitStack) -> None:
        on_rank("locking the run folder", lambda: self._lock(held))

    def _lock(self, held: ExitStack) -> None:
        held.enter_context(locked(self._run))
        tidy(self._run)

    def _prepare(self, recipe: str | None) -> None:
        try:
            set_aside_after(self._run, self._state.progress.step)
            if recipe is not None:
                write_whole(self._run / "recipe.yaml", recipe)
        except OSError as error:
            raise SafedistError(f"cannot write to {self._run}: {error.strerror}. Choose another output_dir.") from None

    def save(self) -> None:
        """Returns once the state is copied. It waits for the disk only if the last checkpoint is still on its way."""
        with phase("saving a checkpoint"):
            try:
                live = capture(self._state)
            except Exception as error:
                self._rescue_weights(error)
                raise
            if world.rank() == 0:
                self.report_failure(wait=True)
                weights = self._staging.copy(live.weights, "weights", contiguous=True)
                staged = live._replace(weights=weights, state=self._staging.copy(live.state, "state"))
                untrained = untrained_names(live.weights, self._state.optimizers.tensors())
                self._pending = self._thread.submit(self._write, staged, untrained)

    def _rescue_weights(self, error: Exception) -> None:
        """State that cannot be saved must not cost what was learnt."""
        if world.rank() == 0:
            self.report_failure(wait=True)
            self._write_weights()
        if isinstance(error, SafedistError):
            raise self._rescued(error) from None

    def _rescued(self, error: SafedistError) -> SafedistError:
        step, path = self._state.progress.step, self._run / format.WEIGHTS
        return SafedistError(f"{error}\nThe weights of step {step} are in {path}, for init_from.")

    def report_failure(self, *, wait: bool = False) -> None:
        if self._pending and (wait or self._pending.done()) and (problem := self._wait()):
            warn(problem)

    def finish(self, *, with_checkpoint: bool) -> None:
        """Returns when all is on the disk, the bare weights too. No later checkpoint will make up for a failure."""
        if with_checkpoint:
            self.save()
        with phase("saving the last checkpoint"):
            on_rank("the last checkpoint", self._write_out)

    def _wait(self) -> str | None:
        """What went wrong with the last checkpoint, if anything did."""
        pending, self._pending = self._pending, None
        with phase("writing a checkpoint"):
            return pending.result() if pending else None

    def _write(self, checkpoint: Checkpoint, untrained: list[str]) -> str | None:
        try:
            weights, frozen = self._frozen.split(checkpoint.weights, untrained)
            format.write(checkpoint._replace(weights=weights), self._run / "checkpoints", frozen)
            prune(self._run, self._state.config.keep_checkpoints, self._state.config.monitor_mode)
        except (OSError, RuntimeError, SafetensorError) as error:
            return self._failure(checkpoint.step, error)
        return None

    def _failure(self, step: int, error: Exception) -> str:
        # torch.save hides the OSError of a full disk behind an error of its own.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        return (
            f"the checkpoint of step {step} could not be written to {self._run}: {cause}\n"
            "Earlier checkpoints are untouched. Free some space, or check the folder's permissions."
        )

    def _write_out(self) -> None:
        if problem := self._wait():
            raise SafedistError(problem)
        self._write_weights()

    def _write_weights(self) -> None:
        weights = self._staging.copy(split_state(self._state.model)[0], "weights", contiguous=True)
        try:
            format.write_weights(weights, self._run / format.WEIGHTS)
            if average := self._state.average:
                weights = self._staging.copy(split_state(average.model)[0], "weights", contiguous=True)
                format.write_weights(weights, self._run / format.AVERAGE)
        except (OSError, SafetensorError) as error:
            raise SafedistError(self._unwritten(error)) from None

    def _unwritten(self, error: Exception) -> str:
        return (
            f"cannot write {self._run / format.WEIGHTS}: {error}\n"
            "The last checkpoint is whole. Free some space, and resume to write the file."
        )


def checkpointer_for(state: RunState) -> Checkpointer:
    if not state.strategy.divides_state:
        return Checkpointer(state)
    # torch.distributed.checkpoint takes a second to import.
    from safedist._checkpoint.divided import DividedCheckpointer

    return DividedCheckpointer(state)
