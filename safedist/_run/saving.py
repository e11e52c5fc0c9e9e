"""When a run is saved, so that the user's code can neither lose its weights nor change those that were scored."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from safedist._checkpoint import format
from safedist._checkpoint.checkpointer import Checkpointer
from safedist._checkpoint.folder import BEST, best_checkpoint
from safedist._checkpoint.format import Checkpoint
from safedist._checkpoint.resuming import find_checkpoint
from safedist._checks.drift import DriftWatch
from safedist._run.contents import UnsaveableError, capture, restore, saveable_parts, scored_fingerprint
from safedist._run.settings import answer_differences, meet_saved_settings, saved_monitor_mode
from safedist._run.state import RunState
from safedist._runtime import world
from safedist._runtime.activity import phase
from safedist._runtime.communication import any_rank, barrier, gather_objects, on_every_rank, on_rank
from safedist._runtime.failures import is_out_of_memory
from safedist._runtime.saved_state import attributes_set
from safedist._step.program import Program
from safedist.errors import SafedistError

_MOST_LINES = 8


class Saver:
    """Every rank makes the same calls. It saves nothing until it is opened, which `verify` never does."""

    def __init__(self, state: RunState, drift: DriftWatch) -> None:
        self.checkpointer, self.is_open = _checkpointer_for(state.program), False
        self._state, self._drift, self._run = state, drift, Path(state.config.output_dir or "")
        self._has_run = False
        self._early_step: int | None = None
        self._watched: tuple[float, int] | None = None
        """A best score and the fingerprint of what was scored, while hooks run that may change it."""
        self._changed_step: int | None = None
        """The latest step whose score belongs to its early checkpoint."""

    @contextmanager
    def opened(self, resume: str | Path | None, recipe: str | None) -> Iterator[None]:
        """Holds the run folder and runs the model, with the state put back to that of the checkpoint."""
        state = self._state
        with self.checkpointer.opened():
            with phase("opening the run folder"):
                goes_on, lazily = self._has_run and resume is None, state.strategy.divides_state
                checkpoint = None if goes_on else find_checkpoint(self._run, resume, lazily=lazily)
                differences = self._take_settings(checkpoint) if checkpoint else []
            with state.running():
                with phase("opening the run folder"):
                    state.begin()
                    on_every_rank("checking the state", lambda: saveable_parts(state))
                    if checkpoint:
                        self._resume(checkpoint, self._run if resume == "auto" else resume, differences, recipe is None)
                    del checkpoint
                    self._refuse_unknown_direction()
                    has_steps_left = not state.progress.is_finished(state.config)
                    self.checkpointer.begin(state.progress.step, recipe, has_steps_left=has_steps_left)
                self._has_run, self._early_step, self._changed_step, self._watched = True, None, None, None
                with attributes_set(self, is_open=True):
                    yield

    def _take_settings(self, checkpoint: Checkpoint) -> list[str]:
        """It comes before the model first runs, since an average is sharded with it."""
        state = self._state
        differences = meet_saved_settings(state.config, checkpoint.state["settings"])
        state.average.set_decay(state.config.ema_decay)
        state.failed_init = None
        return differences

    def _resume(self, checkpoint: Checkpoint, place: object, differences: list[str], is_script: bool) -> None:
        state, config, saved = self._state, self._state.config, checkpoint.state["settings"]
        source = f"the checkpoint of step {checkpoint.step} in {place}"
        differences += self._meet_model_arguments(checkpoint) if is_script else []
        restore(state, checkpoint, source)
        # The command compares the arguments of a recipe's schedule, which says more than its function can.
        answer_differences([*differences, *state.optimizer_state.differences(is_script)], config, source)
        if (saved.get("monitor", config.monitor), saved_monitor_mode(saved)) != (config.monitor, config.monitor_mode):
            best = manifest.score if (manifest := on_rank("the best score", self._best)) else None
            if best != state.progress.best_score:
                state.progress.best_score, state.progress.evaluations_since_best = best, 0

    def _meet_model_arguments(self, checkpoint: Checkpoint) -> list[str]:
        """A script has no recipe to compare, so its modules are asked."""
        state, ranks = self._state, checkpoint.state["ranks"]
        has_same_ranks = len(ranks) == world.size()
        saved = (checkpoint.state | (ranks[world.rank()] if has_same_ranks else {})).get("arguments", {})
        keeps_saved = state.config.resume_settings == "saved"
        lines = state.changes.meet_saved_arguments(saved, keeps_saved=keeps_saved, has_same_ranks=has_same_ranks)
        return max(gather_objects("the model's arguments", lines), key=len)[:_MOST_LINES]

    def _refuse_unknown_direction(self) -> None:
        config = self._state.config
        if config.monitor and self._state.trainer.val_loader is None:
            raise SafedistError(f"monitor is {config.monitor!r}, but nothing is evaluated. Give a val_loader.")
        if config.monitor and not config.monitor_mode:
            raise SafedistError(
                f"monitor is {config.monitor!r}, and no metric says whether a higher score is better there.\n"
                "Set monitor_mode to 'max' or 'min' (run.monitor_mode), or give the metric a higher_is_better."
            )
        self._state.optimizers.check_plateaus()

    def save_before_users_code(self) -> None:
        """Comes before an evaluation or an epoch's hooks: the first, the last, and each that delays a checkpoint."""
        progress, config = self._state.progress, self._state.config
        is_first_or_last = self._early_step is None or progress.is_finished(config)
        if self.is_open and (is_first_or_last or progress.is_due(config.checkpoint_every)):
            self._save_early()
            if is_first_or_last:
                # A rank that fails ends the job, and with it a thread that still writes.
                self.checkpointer.report_failure(wait=True)
                barrier("the early checkpoint")

    def watch_scored_weights(self) -> None:
        """Comes after an evaluation that hooks will follow."""
        progress, config = self._state.progress, self._state.config
        score = progress.scores.get(config.monitor or "")
        if self.is_open and score is not None and progress.beats_best(score, config.monitor_mode):
            self._save_early()
            self._watched = score, scored_fingerprint(self._state)

    def keep_scored_weights(self) -> None:
        """Comes after those hooks."""
        watched, self._watched = self._watched, None
        if watched and any_rank("the scored weights", watched[1] != scored_fingerprint(self._state))[0]:
            self.checkpointer.score_early(self._state.progress.step, watched[0])
            self._changed_step = self._state.progress.step

    @contextmanager
    def rescuing(self) -> Iterator[None]:
        """Surrounds code of the user's that no checkpoint may have come before."""
        try:
            yield
        except Exception as error:
            step = self._state.progress.step
            is_needed = self.is_open and step != self._early_step and not is_out_of_memory(error)
            if is_needed and (path := self.checkpointer.rescue()):
                error.add_note(f"The weights of step {step} are in {path}, for init_from.")
            raise

    def save(self, *, is_early: bool = False) -> None:
        state = self._state
        with state.optimizers.in_eval_mode():
            self._drift.compare()
            if not self.is_open:
                return
            with phase("saving a checkpoint"), self.rescuing():
                try:
                    self.checkpointer.save(partial(capture, state, None if is_early else self._score(), is_early))
                    return
                except UnsaveableError as error:
                    problem = str(error)
            # Every rank has learnt of it, so all can give their shards.
            self.checkpointer.write_weights(state.average.model if state.average else None)
            place = self._run / format.WEIGHTS
            raise SafedistError(f"{problem}\nThe weights of step {state.progress.step} are in {place}, for init_from.")

    def finish(self, *, with_checkpoint: bool) -> None:
        state = self._state
        state.optimizers.eval()
        self.save() if with_checkpoint else self._drift.compare()
        if self.is_open:
            with phase("saving the last checkpoint"):
                self.checkpointer.finish(state.average.model if state.average else None)

    def _best(self) -> format.Manifest | None:
        folder = best_checkpoint(self._run, self._state.config) if self._state.config.monitor else None
        return format.read_manifest(folder) if folder else None

    def describe_best(self) -> str | None:
        if world.rank() != 0 or not (best := self._best()):
            return None
        return f"best: step {best.step}, with {self._state.config.monitor} {best.score:.4g}, in {self._run / BEST}"

    def _save_early(self) -> None:
        if self._early_step != self._state.progress.step:
            self.save(is_early=True)
            self._early_step = self._state.progress.step

    def _score(self) -> float | None:
        progress = self._state.progress
        is_of_these_weights = progress.scored_step == progress.step != self._changed_step
        score = progress.scores.get(self._state.config.monitor or "")
        return score if is_of_these_weights and score is not None and math.isfinite(score) else None


def _checkpointer_for(program: Program) -> Checkpointer:
    if not program.strategy.divides_state:
        return Checkpointer(program)
    # torch.distributed.checkpoint takes a second to import.
    from safedist._checkpoint.divided import DividedCheckpointer

    return DividedCheckpointer(program)
