"""The class that users subclass, and its loop."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from safedist._checkpoint.checkpointer import Checkpointer
from safedist._checkpoint.resuming import load_run
from safedist._diagnosis.drift import DriftWatch
from safedist._diagnosis.gradient_map import GradientMap
from safedist._diagnosis.inspector import Inspector
from safedist._diagnosis.leaks import LeakWatch
from safedist._evaluation.evaluator import Evaluator
from safedist._evaluation.model_state import eval_mode
from safedist._reporting.journal import Journal
from safedist._runtime import world
from safedist._runtime.activity import now, phase
from safedist._runtime.communication import any_rank, barrier
from safedist._runtime.notices import warn
from safedist._runtime.signals import INTERRUPTED_STATUS, Interrupted, Requests, signals_noted
from safedist._setup import planned_steps, start_run
from safedist._state import RunState
from safedist._step.stepper import Stepper, Watcher
from safedist._step.update import Updater
from safedist._step.window import autocast
from safedist.config import TrainerConfig
from safedist.errors import SafedistError

__all__ = ["SafeTrainer"]


class SafeTrainer:
    """Trains `model` on any number of processes, with the result of one.

    Override `compute_loss`, and `eval_step` to evaluate. The loaders are those that one process would use, and their
    batch sizes are global. `optimizer` and `scheduler` may each be a mapping from names.
    """

    _recipe_text: str | None = None
    _before_fit: ClassVar[list[Callable[[Any], None]]] = []
    """How `safedist check` and `verify` get hold of a script's trainer."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Mapping[str, Optimizer],
        train_loader: Iterable[Any],
        config: TrainerConfig,
        *,
        scheduler: Any = None,
        val_loader: Iterable[Any] | None = None,
        metrics: Any = None,
    ) -> None:
        self.train_loader, self.val_loader = train_loader, val_loader
        # Two underscores keep these clear of whatever a subclass names its own attributes.
        self.__has_own_folder = getattr(config, "output_dir", None) is not None
        state = self.__state = start_run(model, optimizer, scheduler, train_loader, config, self)
        self.__progress, self.__requests, self.__journal = state.progress, Requests(), Journal()
        self.__evaluator = Evaluator(state, metrics)
        if val_loader is not None:
            self.__evaluator.feed_for("val_loader", val_loader)
        self.__stepper, self.__updater = Stepper(state), Updater(state, self.__requests)
        self.__inspector = Inspector(
            state, self.__stepper, self.__journal, self.__requests, self.__evaluator.feeds.values()
        )
        self.__checkpointer, self.__leaks = Checkpointer(state), LeakWatch(state.device)
        self.__drift, self.__watcher = DriftWatch(state), Watcher()
        self.__has_fitted = False
        state.streams.start()

    # What a subclass overrides.

    def compute_loss(self, batch: Any) -> Any:
        """A term, or a mapping from names to terms. A term is a `Mean`, or the mean over this rank's samples."""
        raise SafedistError(f"{type(self).__name__} has no loss. Override compute_loss(self, batch).")

    def eval_step(self, batch: Any) -> None:
        """Updates `self.metrics`, without communicating."""
        raise SafedistError(f"{type(self).__name__} has a val_loader, but no eval_step(self, batch). Override it.")

    def predict(self, inputs: list[Path], out: Path) -> None:
        """What `safedist predict` calls, in eval mode and without gradients."""
        raise SafedistError(f"{type(self).__name__} cannot predict. Override predict(self, inputs, out).")

    def train_step(self, batches: list[Any]) -> Any:
        """One step, on this rank's part of `accumulation_steps` batches."""
        self.optimize(self.compute_loss, batches)

    def state_dict(self) -> dict[str, Any]:
        """The subclass's own state, for checkpoints."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes back what `state_dict` returned."""

    # What a program calls.

    def fit(self, resume: str | Path | None = None) -> dict[str, float]:
        """Trains, and returns the last evaluation. `resume` is a checkpoint's path, or "auto" for the newest."""
        for command in SafeTrainer._before_fit:
            command(self)
        with self.__running(resume):
            progress, moved = self.__progress, False
            try:
                while progress.unsettled or not progress.is_finished(self.config):
                    if not progress.unsettled:
                        self.__take_step()
                    self.__settle_step()
                    moved = True
            except Interrupted:
                self.__save_and_exit()
            if not moved and self.val_loader is not None and progress.scored_step != progress.step:
                self.__score()
            self.__drift.compare()
            self.__checkpointer.finish(with_checkpoint=moved)
            if self.__agree().interrupt:
                self.__exit()
        return dict(progress.scores)

    def evaluate(self) -> dict[str, float]:
        """The metrics over the validation set, equal on every rank. Every rank must call it."""
        if self.val_loader is None:
            raise SafedistError("there is nothing to evaluate on. Give the trainer a val_loader.")
        # A signal may cut in only where no code of the user's is left half done.
        may_abort = not self.__stepper.current and not self.__overrides("evaluate")
        feed = self.__evaluator.feed_for("val_loader", self.val_loader)
        scores = self.__evaluator.run(feed, self.__eval_batch, lambda: may_abort and self.__requests.interrupt)
        self.__leaks.observe()
        return scores

    def optimize(
        self,
        loss_fn: Callable[[Any], Any],
        batches: Iterable[Any],
        *,
        optimizer: str | None = None,
        combine: Callable[[Tensor], Tensor] | None = None,
    ) -> bool:
        """One update of the named optimizer, or of all. Returns whether it was applied.

        `combine` maps a matrix, with a row for the gradient of each top-level key of the losses, to a vector.
        """
        with self.__stepper.window(self.__watcher.wrap(loss_fn), batches, optimizer) as (step, window):
            if step.stand_in:
                step.stand_in(window)
                return True
            self.__inspector.before_update(window)
            update = self.__updater.update(window, combine)
            step.requests = update.ledger.requests
            label = self.__state.optimizers.label(optimizer)
            self.__journal.note_update(label, update.ledger.losses, update.gradient_norm, update.is_non_finite)
            self.__watcher.after_update(window, update.ledger.losses)
            self.__inspector.after_update(window, update)
        return update.applied

    def check(self) -> GradientMap:
        """Which loss term trains which module, found on the next batch with no side effect. Print the result."""
        progress = self.__progress
        self.__follow_loader()
        place = (progress.epoch + 1, 0) if progress.epoch_is_over else (progress.epoch, progress.position)
        parts = self.__state.feed.peek(*place, self.config.accumulation_steps)
        return self.__inspector.check(self.train_step, parts)

    def log(self, name: str, value: float | Tensor) -> None:
        """Records a number for the next line of the log, averaged over the ranks that gave one."""
        if now.mode != "rehearsal":
            self.__journal.log(name, value)

    def stop(self) -> None:
        """From any rank: all stop after this step."""
        if now.mode != "rehearsal":
            self.__requests.stop = True

    @property
    def model(self) -> Any:
        """The user's own module, never a wrapper."""
        return self.__state.model

    @property
    def optimizers(self) -> Mapping[str, Optimizer]:
        """By name. An optimizer that was given by itself is named "default"."""
        return self.__state.optimizers.by_name

    @property
    def metrics(self) -> Any:
        return self.__evaluator.metrics

    @property
    def config(self) -> TrainerConfig:
        return self.__state.config

    @property
    def device(self) -> torch.device:
        return self.__state.device

    @property
    def rank(self) -> int:
        return world.rank()

    @property
    def world_size(self) -> int:
        return world.size()

    @property
    def epoch(self) -> int:
        return self.__progress.epoch

    @property
    def step(self) -> int:
        """The number of finished `train_step` calls, skipped updates included."""
        return self.__progress.step

    # The parts of `fit`.

    @contextmanager
    def __running(self, resume: str | Path | None) -> Iterator[None]:
        config, state = self.config, self.__state
        if resume == "auto" and not self.__has_own_folder:
            raise SafedistError("resume='auto' needs to know where to look. Set output_dir (run.output_dir).")
        if config.monitor and self.val_loader is None:
            raise SafedistError(f"monitor is {config.monitor!r}, but nothing is evaluated. Give a val_loader.")
        if self.val_loader is not None and not self.__overrides("eval_step") and not self.__overrides("evaluate"):
            self.eval_step(None)
        self.__progress.stop_requested = False
        with phase("in fit"), signals_noted(self.__requests), state.streams.in_use(), ExitStack() as run:
            barrier("fit")
            run.callback(self.__leave_loader)
            run.enter_context(self.__drift.watching())
            if not self.step:
                self.__follow_loader()
            state.begin()
            if self.__watcher.keeps_the_run:
                run.enter_context(self.__checkpointer.opened(resume, self._recipe_text, goes_on=self.__has_fitted))
                self.__has_fitted = True
                now.step = self.step
                run.enter_context(self.__journal.opened(config, self.step, planned_steps(self.__state)))
                self.__journal.say(f"{'resuming' if self.step else 'training'} in {config.output_dir}")
            if not any(module.training for module in self.model.modules()):
                warn("the whole model is in eval mode, and fit leaves it so. Call model.train() first.")
            yield
        self.__requests.stop = False

    def __leave_loader(self) -> None:
        # After stop() the next fit goes on inside the epoch, which a loader with a state could not give again.
        if not self.__progress.stop_requested:
            self.__state.feed.close()

    def __take_step(self) -> None:
        progress, started = self.__progress, time.perf_counter()
        self.__follow_loader()
        parts = self.__state.feed.take(progress.epoch, progress.position, self.config.accumulation_steps)
        waited, is_custom = time.perf_counter() - started, self.__overrides("train_step")
        with self.__watcher.around_step(parts) as parts:
            with self.__stepper.stepping(parts, is_custom=is_custom) as step:
                self.train_step([part.batch for part in parts])
                if step.requests is None:
                    self.__drift.note_step_without_update()
                # The ledger has carried the requests, unless the user's code ran after it.
                requests = self.__agree() if is_custom or step.requests is None else step.requests
            progress.count_step(len(parts), parts[-1].is_last)
            now.step, progress.stop_requested = progress.step, requests.stop
        self.__journal.note_step(progress.step, progress.epoch, sum(part.total for part in parts), waited)
        self.__checkpointer.report_failure()
        self.__drift.after_step(requests.doubt)
        if progress.step % self.config.log_every == 0 or progress.is_finished(self.config):
            self.__write_line(None)
        if requests.interrupt:
            raise Interrupted

    def __settle_step(self) -> None:
        """Evaluates, ends the epoch and saves, as far as each is due."""
        progress, config, optimizers = self.__progress, self.config, self.__state.optimizers
        is_best = False
        if self.val_loader is not None and progress.is_due(config.eval_every):
            self.__score()
            if (score := progress.monitored(config)) is not None:
                is_best = progress.judge(score, config.monitor_mode)
                optimizers.follow_score(score)
        elif self.val_loader is not None and progress.is_finished(config):
            # Off the schedule, so it counts towards nothing: a run that is extended must equal an unbroken one.
            self.__score()
        should_save = is_best or progress.is_due(config.checkpoint_every)
        if progress.epoch_is_over:
            optimizers.end_epoch()
        progress.settle()
        if should_save and not progress.is_finished(config):
            self.__drift.compare()
            self.__checkpointer.save()

    def __score(self) -> None:
        progress = self.__progress
        with self.__journal.clock_stopped():
            progress.scores, progress.scored_step = dict(self.evaluate()), progress.step
        self.__write_line(progress.scores)
        progress.stop_requested |= self.__agree().stop

    def __write_line(self, scores: Mapping[str, float] | None) -> None:
        self.__journal.write_line(self.step, self.epoch, self.__state.optimizers.learning_rates(), scores)

    def __save_and_exit(self) -> NoReturn:
        self.__drift.compare()
        self.__checkpointer.finish(with_checkpoint=True)
        self.__exit()

    def __exit(self) -> NoReturn:
        self.__journal.say(f"interrupted: saved step {self.step} in {self.config.output_dir}; resume to go on")
        raise SystemExit(INTERRUPTED_STATUS) from None

    def __eval_batch(self, batch: Any) -> None:
        with autocast(self.device, self.config.precision):
            self.__watcher.wrap(self.eval_step)(batch)

    def __follow_loader(self) -> None:
        if self.__state.follow_loader():
            self.__progress.position = 0

    def __agree(self) -> Requests:
        return Requests(
            *any_rank("the end of a step", self.__requests.stop, self.__requests.interrupt, bool(now.doubts))
        )

    def __overrides(self, name: str) -> bool:
        return getattr(getattr(self, name), "__func__", None) is not getattr(SafeTrainer, name)

    # For the command line.

    def _watch(self, make_watcher: Callable[[RunState], Watcher]) -> None:
        self.__watcher = make_watcher(self.__state)

    def _load_run(self, run: Path, checkpoint: str | None) -> None:
        load_run(self.__state, run, checkpoint)

    def _predict_into(self, inputs: list[Path], out: Path) -> None:
        try:
            out.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SafedistError(f"cannot make the folder {out}: {error.strerror}. Give another --out.") from None
        with eval_mode(self.model), torch.no_grad():
            self.predict(inputs, out)
