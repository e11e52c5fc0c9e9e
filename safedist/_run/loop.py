"""The parts of `fit`: opening a run, taking a step, what is due after it, and the end."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NoReturn

from safedist._checks.drift import DriftWatch
from safedist._checks.steps import Watcher
from safedist._reporting.journal import Journal
from safedist._run.saving import Saver
from safedist._run.setup import planned_steps
from safedist._run.state import RunState
from safedist._run.stepper import Stepper
from safedist._runtime.activity import now, phase
from safedist._runtime.communication import any_rank, barrier
from safedist._runtime.memory import describe_memory
from safedist._runtime.notices import warn
from safedist._runtime.saved_state import attributes_set
from safedist._runtime.signals import INTERRUPTED_STATUS, Interrupted, Requests, signals_noted
from safedist._step.update import Updater


class Loop:
    def __init__(
        self, state: RunState, stepper: Stepper, updater: Updater, journal: Journal, requests: Requests
    ) -> None:
        self.watcher = Watcher()
        self.hooks: dict[str, list[Callable[..., Any]]] = defaultdict(list)
        self.is_scoring = False
        self._state, self._stepper, self._journal, self._requests = state, stepper, journal, requests
        self._progress, self._drift = state.progress, DriftWatch(state.program, requests.doubts)
        self._updater, self.saver = updater, Saver(state, self._drift)

    @contextmanager
    def running(self, resume: str | Path | None, recipe: str | None) -> Iterator[None]:
        state, config = self._state, self._state.config
        self._progress.stop_requested = False
        self._requests.deadline = time.monotonic() + float(config.max_time or "inf")
        with phase("in fit"), signals_noted(self._requests), state.streams.in_use(), ExitStack() as run:
            barrier("fit")
            run.callback(self._leave)
            if not self._progress.step:
                self.follow_loader()
            run.enter_context(self.saver.opened(resume, recipe) if self.watcher.keeps_the_run else state.running())
            run.enter_context(self._drift.watching(self._stepper))
            state.begin()
            if self.watcher.keeps_the_run:
                step = now.step = self._progress.step
                run.enter_context(self._journal.opened(config, step, planned_steps(state), state.trainer))
                self._journal.say(f"{'resuming' if step else 'training'} in {config.output_dir}")
                self._journal.say(describe_memory(state.model, state.strategy.describe_state()))
            if not any(module.training for module in state.model.modules()):
                warn("the whole model is in eval mode, and fit leaves it so. Call model.train() first.")
            try:
                yield
            except Interrupted:
                self.finish(with_checkpoint=True)
                self._exit()
        self._requests.stop = False

    def take_step(self) -> None:
        self._journal.begin_step(self._progress.step)
        state, progress, started = self._state, self._progress, time.perf_counter()
        self.follow_loader()
        parts = self._stepper.next_parts()
        waited, is_custom = time.perf_counter() - started, state.overrides("train_step")
        self._journal.note_batches(progress.step, progress.epoch, progress.position, parts)
        with self.watcher.around_step(parts) as parts:
            step = self._stepper.take(parts, is_custom)
            if step.requests is None:
                self._drift.note_step_without_update()
            # The roll call has carried the requests, unless the user's code ran after it.
            with phase("in train_step"):
                requests = self._agree() if is_custom or step.requests is None else step.requests
            progress.count_step(len(parts), parts[-1].is_last)
            now.step, progress.stop_requested = progress.step, requests.stop
            self._updater.settle(wait=False)
            self._call_hooks("step")
        self._journal.note_step(progress.step, progress.epoch, sum(part.total for part in parts), waited)
        self.saver.checkpointer.report_failure()
        self._drift.after_step(requests.doubt)
        if progress.step % state.config.log_every == 0 or progress.is_finished(state.config):
            self._write_line(None)
        if requests.interrupt:
            raise Interrupted

    def settle_step(self) -> None:
        """Evaluates, ends the epoch and saves, as far as each is due."""
        state, progress, config = self._state, self._progress, self._state.config
        is_best, ends_epoch = False, progress.epoch_is_over
        if ends_epoch or progress.is_due(config.eval_every) or progress.is_due(config.checkpoint_every):
            self._updater.settle()
        has_epoch_hooks = ends_epoch and bool(self.hooks["epoch"])
        is_on_schedule = state.trainer.val_loader is not None and progress.is_due(config.eval_every)
        evaluates = is_on_schedule or (progress.is_finished(config) and self._lacks_scores())
        if evaluates or has_epoch_hooks:
            self._updater.settle()
            self.saver.save_before_users_code()
        if evaluates:
            self._score(has_hooks=has_epoch_hooks or bool(self.hooks["evaluation"]))
            # Off the schedule a score counts towards nothing: a run that is extended must equal an unbroken one.
            if (score := progress.monitored(config)) is not None and is_on_schedule:
                is_best = progress.judge(score, config.monitor_mode)
                state.optimizers.follow_score(score)
        should_save = is_best or progress.is_due(config.checkpoint_every)
        if ends_epoch:
            state.optimizers.end_epoch(progress.scores.get(config.monitor or ""))
        progress.settle()
        if ends_epoch and self.hooks["epoch"]:
            self._call_hooks("epoch")
            # After the last epoch no line of the log would carry them.
            self._journal.write_pictures(progress.step)
        self.saver.keep_scored_weights()
        if should_save and not progress.is_finished(config):
            self.saver.save()

    def score_last_step(self) -> None:
        """For a run that a hook has stopped, or that had no step left."""
        if self._lacks_scores():
            self._score(has_hooks=bool(self.hooks["evaluation"]))
            self.saver.keep_scored_weights()

    def finish(self, *, with_checkpoint: bool) -> None:
        self._updater.settle()
        self.saver.finish(with_checkpoint=with_checkpoint)
        if best := self.saver.describe_best():
            self._journal.say(best)

    def exit_if_interrupted(self) -> None:
        if self._agree().interrupt:
            self._exit()

    def follow_loader(self) -> None:
        if self._state.follow_loader():
            self._progress.position = 0

    def _lacks_scores(self) -> bool:
        return self._state.trainer.val_loader is not None and self._progress.scored_step != self._progress.step

    def _score(self, *, has_hooks: bool) -> None:
        progress = self._progress
        with attributes_set(self, is_scoring=True), self._journal.clock_stopped(), self.saver.rescuing():
            progress.scores, progress.scored_step = dict(self._state.trainer.evaluate()), progress.step
        if has_hooks:
            self.saver.watch_scored_weights()
        self._call_hooks("evaluation", dict(progress.scores))
        self._write_line(progress.scores)
        progress.stop_requested |= self._agree().stop

    def _call_hooks(self, event: str, *arguments: Any) -> None:
        if self.hooks[event]:
            with phase(f"in a function of after_{event}"), self.saver.rescuing():
                for function in list(self.hooks[event]):
                    function(*arguments)
                self._progress.stop_requested |= self._agree().stop

    def _write_line(self, scores: Mapping[str, float] | None) -> None:
        progress = self._progress
        self._updater.settle()
        self._journal.write_line(progress.step, progress.epoch, self._state.optimizers.learning_rates(), scores)

    def _agree(self) -> Requests:
        own = self._requests
        stop, interrupt, doubt = any_rank("the end of a step", own.wants_stop, own.interrupt, bool(own.doubts))
        return Requests(stop, interrupt, doubt)

    def _leave(self) -> None:
        # After stop() the next fit goes on inside the epoch, which a loader with a state could not give again.
        if not self._progress.stop_requested:
            self._state.feed.close()

    def _exit(self) -> NoReturn:
        step, folder = self._progress.step, self._state.config.output_dir
        self._journal.say(f"interrupted: saved step {step} in {folder}; resume to go on")
        raise SystemExit(INTERRUPTED_STATUS) from None
