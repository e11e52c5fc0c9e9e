"""A run's checkpoints during `fit`. Every rank makes the same calls, and a thread of rank 0 touches the disk."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from torch import Tensor, nn

from safedist._checkpoint import format
from safedist._checkpoint.folder import link_best, prune, set_aside_after, tidy
from safedist._checkpoint.format import Checkpoint
from safedist._checkpoint.frozen import Frozen, FrozenWeights, frozen_averages, unfrozen, untrained_names
from safedist._checkpoint.lock import locked
from safedist._checkpoint.tensor_files import (
    Classes,
    FileFacts,
    digest_of,
    in_file_order,
    stream_weights,
    whole_of,
    write_weights,
)
from safedist._checkpoint.values import Staging
from safedist._checkpoint.weights import classes_of, split_state
from safedist._runtime import world
from safedist._runtime.activity import phase
from safedist._runtime.communication import broadcast_object, on_rank
from safedist._runtime.drafts import write_whole, writing_to
from safedist._runtime.notices import warn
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
            with writing_to(self._run, "output_dir"):
                (self._run / "checkpoints").mkdir(exist_ok=True)
                set_aside_after(self._run, step)
                link_best(self._run, self._program.config)
                if recipe is not None and (has_steps_left or not (self._run / "recipe.yaml").exists()):
                    write_whole(self._run / "recipe.yaml", recipe)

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
        weights, classes = split_state(self._program.model)[0], classes_of(self._program.model)
        digests = self._digests(weights)
        frozen = on_rank("the frozen weights", lambda: self._frozen.shared(weights, digests))
        trained = unfrozen(weights, frozen)
        files = {format.WEIGHTS: trained | weights} | ({format.TRAINED: trained} if frozen else {})
        files |= {} if average is None else {format.AVERAGE: split_state(average)[0]}
        for name, tensors in files.items():
            if problem := self._stream(tensors, self._run / name, classes):
                raise SafedistError(
                    f"cannot write {self._run / name}: {problem}\n"
                    "The last checkpoint is whole. Free some space, and resume to write the file."
                )
        on_rank("the weights' files", lambda: self._tidy_weights(frozen))

    def _digests(self, weights: dict[str, Tensor]) -> FileFacts:
        """Returns those of the untrained weights, on rank 0."""
        names = untrained_names(weights, self._program.optimizers.tensors()) if world.rank() == 0 else []
        return {name: digest_of(weights[name]) for name in names}

    def _stream(self, weights: dict[str, Tensor], path: Path, classes: Classes | None = None) -> str | None:
        """Rank 0 gets one whole tensor at a time. All ranks learn what went wrong, if anything did."""
        weights, problem = in_file_order(weights), None
        wholes = map(whole_of, weights.values())
        try:
            if world.rank() == 0:
                stream_weights(weights, wholes, path, classes)
        except OSError as error:
            problem = str(error)
        # The other ranks give their shards, and need rank 0 to take them even if it has failed.
        deque(wholes, maxlen=0)
        return broadcast_object("a file of weights", problem)

    def _tidy_weights(self, frozen: Frozen) -> None:
        if frozen:
            self._frozen.give_way_to(self._run / format.WEIGHTS, frozen)
        for name in [format.RESCUED] if frozen else [format.RESCUED, format.TRAINED]:
            (self._run / name).unlink(missing_ok=True)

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
            weights, averages = checkpoint.weights, checkpoint.state.get("ema", {}).get("tensors", {})
            digests: FileFacts = {name: digest_of(weights[name]) for name in untrained}
            if new := self._frozen.wanted(weights, digests):
                write_weights({name: weights[name] for name in new}, path := self._frozen.path_for(new))
                self._frozen.adopt(path, new)
            frozen = self._frozen.shared(weights, digests)
            for name in frozen_averages(averages, weights, frozen):
                del averages[name]
            format.write(checkpoint._replace(weights=unfrozen(weights, frozen)), self._run / "checkpoints", frozen)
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
