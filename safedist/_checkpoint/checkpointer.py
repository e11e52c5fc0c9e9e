"""A run's checkpoints during `fit`. Every rank makes the same calls, and a thread of rank 0 touches the disk."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch
from torch import nn

from safedist._checkpoint import format
from safedist._checkpoint.folder import link_best, prune, set_aside_after, tidy
from safedist._checkpoint.format import Checkpoint
from safedist._checkpoint.frozen import FrozenWeights, untrained_names
from safedist._checkpoint.lock import locked
from safedist._checkpoint.tensor_files import write_weights
from safedist._checkpoint.values import Staging, revive
from safedist._checkpoint.weights import classes_of, split_state
from safedist._runtime import world
from safedist._runtime.activity import phase
from safedist._runtime.communication import on_rank
from safedist._runtime.drafts import write_whole
from safedist._runtime.notices import warn
from safedist._runtime.randomness import CPU
from safedist._step.program import Program
from safedist.errors import SafedistError

Capture = Callable[..., Checkpoint]
"""Every rank calls it for the run's live state. It may be given a function that takes out this rank's shards."""


class Checkpointer:
    def __init__(self, program: Program) -> None:
        self._program, self._run = program, Path(program.config.output_dir or "")
        self._staging, self._frozen = Staging(), FrozenWeights(self._run / "checkpoints")
        self._pending: Future[str | None] | None = None

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Holds the run folder."""
        with ExitStack() as held:
            on_rank("locking the run folder", lambda: self._lock(held))
            self._thread = held.enter_context(ThreadPoolExecutor(1, thread_name_prefix="safedist-checkpoint"))
            try:
                yield
            finally:
                self.report_failure(wait=True)
                self._staging = Staging()

    def _lock(self, held: ExitStack) -> None:
        held.enter_context(locked(self._run))
        tidy(self._run)

    def begin(self, step: int, recipe: str | None, *, has_steps_left: bool) -> None:
        """Readies the folder for a run that is at this step. A finished run keeps its recipe."""

        def prepare() -> None:
            try:
                (self._run / "checkpoints").mkdir(exist_ok=True)
                set_aside_after(self._run, step)
                link_best(self._run, self._program.config)
                if recipe is not None and (has_steps_left or not (self._run / "recipe.yaml").exists()):
                    write_whole(self._run / "recipe.yaml", recipe)
            except OSError as error:
                cause = f"cannot write to {self._run}: {error.strerror}"
                raise SafedistError(f"{cause}. Choose another output_dir.") from None

        on_rank("preparing the run folder", prepare)

    def save(self, capture: Capture) -> None:
        """Returns once the state is copied. It waits for the disk only if the last checkpoint is still on its way."""
        live = capture()
        if world.rank() == 0:
            self.report_failure(wait=True)
            weights = self._staging.copy(live.weights, "weights", contiguous=True)
            staged = live._replace(weights=weights, state=self._staging.copy(live.state, "state"))
            untrained = untrained_names(live.weights, self._program.optimizers.tensors())
            self._pending = self._thread.submit(self._write, staged, untrained)

    def score_early(self, step: int, score: float) -> None:
        """Gives the step's score to its early checkpoint, which alone has the weights that were scored."""
        self.report_failure(wait=True)
        if world.rank() == 0:
            # If it could not be written, that has been reported.
            with suppress(OSError):
                format.set_score(self._run / "checkpoints" / format.folder_name(step, is_early=True), score)

    def report_failure(self, *, wait: bool = False) -> None:
        if self._pending and (wait or self._pending.done()) and (problem := self._wait()):
            warn(problem)

    def finish(self, average: nn.Module | None) -> None:
        """Returns when all is on the disk, the bare weights too. No later checkpoint will make up for a failure."""
        if problem := on_rank("the last checkpoint", self._wait):
            raise SafedistError(problem)
        self.write_weights(average)

    def write_weights(self, average: nn.Module | None) -> None:
        self.report_failure(wait=True)
        on_rank("the weights' files", lambda: self._write_weights(average))

    def rescue(self) -> Path | None:
        """Rank 0 saves the bare weights by itself, since after an error the other ranks may be anywhere."""
        if world.rank() == 0 and not self._program.strategy.divides_gradients:
            model = self._program.model
            with suppress(OSError, RuntimeError, ValueError):
                write_weights(split_state(model)[0], self._run / format.RESCUED, classes_of(model))
                return self._run / format.RESCUED
        return None

    def _wait(self) -> str | None:
        """What went wrong with the last checkpoint, if anything did."""
        pending, self._pending = self._pending, None
        with phase("writing a checkpoint"):
            return pending.result() if pending else None

    def _write(self, checkpoint: Checkpoint, untrained: list[str]) -> str | None:
        try:
            weights, frozen = self._frozen.split(checkpoint.weights, untrained)
            # An average takes from the model what its state lacks.
            averages = checkpoint.state.get("ema", {}).get("tensors", {})
            for name in averages.keys() & (checkpoint.weights.keys() - weights.keys()):
                if torch.equal(average := revive(averages[name], CPU), checkpoint.weights[name].to(average.dtype)):
                    del averages[name]
            format.write(checkpoint._replace(weights=weights), self._run / "checkpoints", frozen)
            prune(self._run, self._program.config)
        except (OSError, RuntimeError) as error:
            return self._failure(checkpoint.step, error)
        return None

    def _failure(self, step: int, error: Exception) -> str:
        # torch.save hides the OSError of a full disk behind an error of its own.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        return (
            f"the checkpoint of step {step} could not be written to {self._run}: {cause}\n"
            "Earlier checkpoints are untouched. Free some space, or check the folder's permissions."
        )

    def _write_weights(self, average: nn.Module | None) -> None:
        weights, classes = split_state(self._program.model)[0], classes_of(self._program.model)
        untrained = untrained_names(weights, self._program.optimizers.tensors())
        try:
            trained, frozen = self._frozen.split(weights, untrained, may_write=False)
            write_weights(trained | weights, self._run / format.WEIGHTS, classes)
            (self._run / format.TRAINED).unlink(missing_ok=True)
            if frozen:
                self._frozen.give_way_to(self._run / format.WEIGHTS, frozen)
                write_weights(trained, self._run / format.TRAINED, classes)
            if average is not None:
                write_weights(split_state(average)[0], self._run / format.AVERAGE, classes)
            (self._run / format.RESCUED).unlink(missing_ok=True)
        except OSError as error:
            raise SafedistError(self._unwritten(error)) from None

    def _unwritten(self, error: Exception) -> str:
        return (
            f"cannot write {self._run / format.WEIGHTS}: {error}\n"
            "The last checkpoint is whole. Free some space, and resume to write the file."
        )
