"""The class that users subclass."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from safedist._checks.gradient_map import GradientMap
from safedist._checks.inspector import Inspector
from safedist._checks.leaks import LeakWatch
from safedist._checks.steps import Watcher
from safedist._evaluation.directions import members, sources_of
from safedist._evaluation.evaluator import Evaluator
from safedist._evaluation.model_state import eval_mode, without_tf32
from safedist._parallel.forward_pass import current_pass
from safedist._reporting.journal import Journal
from safedist._run.contents import load_run, load_weights
from safedist._run.loop import Loop
from safedist._run.settings import choose_monitor_mode
from safedist._run.setup import start_run
from safedist._run.state import RunState
from safedist._run.stepper import Stepper
from safedist._runtime import world
from safedist._runtime.saved_state import attributes_set
from safedist._runtime.signals import Requests
from safedist._step.update import Updater
from safedist._wording import listing, suggestion
from safedist.config import TrainerConfig
from safedist.errors import SafedistError

__all__ = ["SafeTrainer"]

Hook = TypeVar("Hook", bound=Callable[..., Any])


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
        optimizer: Optimizer | Mapping[str, Optimizer] | None = None,
        train_loader: Iterable[Any] | None = None,
        config: TrainerConfig | None = None,
        *,
        scheduler: Any = None,
        val_loader: Iterable[Any] | Mapping[str, Iterable[Any]] | None = None,
        metrics: Any = None,
    ) -> None:
        self.train_loader, self.val_loader = train_loader, val_loader
        # Two underscores keep these clear of whatever a subclass names its own attributes.
        self.__has_own_folder = getattr(config, "output_dir", None) is not None
        state = self.__state = start_run(model, optimizer, scheduler, train_loader, config, self)
        requests, journal = self.__requests, self.__journal = Requests(), Journal()
        self.__evaluator = Evaluator(state.program, metrics, state.micro_batch_size, state.average, state.running)
        self.__leaks = LeakWatch(state.device)
        choose_monitor_mode(state.config, self.metrics)
        if val_loader is not None:
            self.__evaluator.open(val_loader, "val_loader", keep=True)
        self.__stepper, self.__updater = Stepper(state, journal), Updater(state.plans, requests, journal, state.average)
        self.__inspector = Inspector(
            state.program, state.plans, self.__stepper, journal, self.__evaluator.feeds.values()
        )
        self.__updater.must_check = self.__inspector.must_check
        self.__loop = Loop(state, self.__stepper, self.__updater, journal, requests)
        state.streams.start()

    # What a subclass overrides.

    def compute_loss(self, batch: Any) -> Any:
        """A term, or a mapping from names to terms. A term is a `Mean`, or the mean over this rank's samples."""
        raise SafedistError(f"{type(self).__name__} has no loss. Override compute_loss(self, batch).")

    def eval_step(self, batch: Any) -> None:
        """Updates `self.metrics`, without communicating."""
        raise SafedistError(f"{type(self).__name__} has a val_loader, but no eval_step(self, batch). Override it.")

    def predict(self, inputs: list[Path], out: Path) -> None:
        """What `safedist predict` calls on one rank, in eval mode and without gradients."""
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
        self.__refuse_unready(resume)
        loop, progress, has_moved = self.__loop, self.__state.progress, False
        with loop.running(resume, self._recipe_text):
            while progress.unsettled or not progress.is_finished(self.config):
                if not progress.unsettled:
                    loop.take_step()
                loop.settle_step()
                has_moved = True
            loop.score_last_step()
            loop.finish(with_checkpoint=has_moved)
            loop.exit_if_interrupted()
        return dict(progress.scores)

    def evaluate(self, loader: Iterable[Any] | Mapping[str, Iterable[Any]] | None = None) -> dict[str, float]:
        """The metrics over a loader, or over `val_loader`, equal on every rank. Every rank must call it."""
        if loader is not None:
            sets = self.__evaluator.open(loader, "evaluate's loader", keep=False)
        elif self.val_loader is not None:
            sets = self.__evaluator.open(self.val_loader, "val_loader", keep=True)
        else:
            raise SafedistError("there is nothing to evaluate on. Give the trainer a val_loader.")
        # A signal may cut in only where no code of the user's is left half done.
        may_abort = self.__loop.is_scoring and not self.__state.overrides("evaluate")
        eval_step = self.__loop.watcher.wrap(self.eval_step)
        scores = self.__evaluator.evaluate(sets, eval_step, lambda: may_abort and self.__requests.interrupt)
        self.__leaks.observe()
        return scores

    def collect(self, function: Callable[[Any], Any], loader: Iterable[Any]) -> Any:
        """What `function(batch)` gives for each sample, once and in order, on every rank. Every rank must call it."""
        return self.__evaluator.collect(function, loader)

    def optimize(
        self,
        loss_fn: Callable[[Any], Any],
        batches: Iterable[Any],
        *,
        optimizer: str | None = None,
        combine: Callable[[Tensor], Tensor] | None = None,
        closure: bool | None = None,
    ) -> bool:
        """One update of the named optimizer, or of all. Returns whether it was applied.

        `combine` maps a matrix, with a row for the gradient of each top-level key of the losses, to a vector. With
        `closure=True` the optimizer's step finds the gradients, and gets a function that computes them again.
        """
        self.__state.optimizers.check_closure(optimizer, closure)
        if combine and self.__state.strategy.divides_gradients:
            raise SafedistError(
                "shard='model' cannot work with combine, which needs every term's whole gradient at once.\n"
                "Set shard='optimizer'."
            )
        with self.__stepper.window(self.__loop.watcher.wrap(loss_fn), batches, optimizer) as (step, window):
            if step.stand_in:
                step.stand_in(window)
                return True
            update = None
            while update is None:
                self.__inspector.before_update(window)
                update = self.__updater.update(window, combine, closure)
            step.requests = update.roll.requests
            if update.results:
                self.__loop.watcher.after_update(window, update.results.losses)
            self.__inspector.after_update(window, update)
        return update.applied

    def check(self) -> GradientMap:
        """Which loss term trains which module, found on the next batch with no side effect. Print the result."""
        self.__refuse_without_training("check")
        self.__loop.follow_loader()
        progress = self.__state.progress
        place = (progress.epoch + 1, 0) if progress.epoch_is_over else (progress.epoch, progress.position)
        return self.__inspector.check(self.__state.feed.peek(*place, self.config.accumulation_steps))

    def load_weights(self, source: str | Path) -> None:
        """From "best", a checkpoint, a run folder or a weights file. Every rank must call it."""
        self.__loop.saver.checkpointer.report_failure(wait=True)
        self.__state.optimizers.eval()
        load_weights(self.__state, source)
        self.__state.progress.scored_step = None

    def track(self, **objects: Any) -> None:
        """Makes objects with `state_dict` and `load_state_dict` a part of the run. Every rank must call it."""
        self.__state.tracked.add(objects)

    def after_step(self, function: Hook) -> Hook:
        """`fit` calls `function()` after each step, on every rank."""
        return self.__register("step", function)

    def after_epoch(self, function: Hook) -> Hook:
        """`fit` calls `function()` after each epoch and its evaluation, on every rank."""
        return self.__register("epoch", function)

    def after_evaluation(self, function: Hook) -> Hook:
        """`fit` calls `function(scores)` after each of its evaluations, on every rank."""
        return self.__register("evaluation", function)

    def log(self, name: str, value: Any) -> None:
        """Records a number for the next line of the log, averaged over the ranks that gave one, or a picture."""
        if torch.compiler.is_compiling():
            current_pass().logged.append((name, value.detach() if isinstance(value, Tensor) else value))
        elif current_pass().mode != "rehearsal":
            self.__journal.log(name, value, self.step, current_pass().samples)

    def stop(self) -> None:
        """From any rank: all stop after this step."""
        if current_pass().mode != "rehearsal":
            self.__requests.stop = True

    @property
    def model(self) -> Any:
        """The user's own module, never a wrapper."""
        return self.__state.model

    @cached_property
    def ema_model(self) -> Any:
        """With `ema_decay`, the average of the weights."""
        if not self.__state.average:
            raise AttributeError("there is no ema_model. Set ema_decay.")
        return self.__state.average.model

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
        """Inside a loss that spans micro-batches, each counts as a rank. On the whole batch there is one."""
        return self.__place()[0]

    @property
    def world_size(self) -> int:
        return self.__place()[1]

    @property
    def epoch(self) -> int:
        return self.__state.progress.epoch

    @property
    def step(self) -> int:
        """The number of finished `train_step` calls, skipped updates included."""
        return self.__state.progress.step

    def __place(self) -> tuple[int, int]:
        own = current_pass()
        return (0, 1) if own.hides_ranks else (own.cache and own.cache.place) or (world.rank(), world.size())

    def __register(self, event: str, function: Hook) -> Hook:
        if not callable(function):
            raise SafedistError(f"after_{event} was given a {type(function).__name__}. Give it the function itself.")
        if current_pass().mode != "rehearsal":
            self.__loop.hooks[event].append(function)
        return function

    def __refuse_without_training(self, action: str) -> None:
        given = {"an optimizer": self.optimizers or None, "a train_loader": self.train_loader}
        if lacking := [name for name, value in given.items() if value is None]:
            raise SafedistError(f"{action} needs {listing(lacking)}. This trainer can only evaluate and collect.")

    def __refuse_unready(self, resume: str | Path | None) -> None:
        config, overrides = self.config, self.__state.overrides
        self.__refuse_without_training("fit")
        if config.max_steps is None and config.max_epochs is None and config.max_time is None:
            raise SafedistError("the run has no end. Set max_steps or max_epochs, or max_time.")
        if resume == "auto" and not self.__has_own_folder:
            raise SafedistError("resume='auto' needs to know where to look. Set output_dir (run.output_dir).")
        is_scored_here = config.monitor and self.val_loader is not None and not overrides("evaluate")
        if is_scored_here and not any(sources_of(config.monitor or "", self.metrics)):
            hint = suggestion(config.monitor or "", dict(members(self.metrics)))
            raise SafedistError(f"monitor is {config.monitor!r}, but the evaluation has no such key. {hint}")
        if self.val_loader is not None and not overrides("eval_step") and not overrides("evaluate"):
            self.eval_step(None)

    # For the command line.

    def _watch(self, make_watcher: Callable[[RunState], Watcher]) -> None:
        self.__loop.watcher, self.__updater.may_defer = make_watcher(self.__state), False

    def _evaluate_samples(
        self, describe: Callable[[Any, Any], list[Any]]
    ) -> tuple[dict[str, float], dict[str, list[Any]]]:
        """Returns the scores, and by the prefix of each set, what `describe` makes of its samples in the same pass."""
        with attributes_set(self.__evaluator, describe=describe, descriptions={}):
            return self.evaluate(), self.__evaluator.descriptions

    def _running(self) -> AbstractContextManager[None]:
        return self.__state.running()

    def _load_run(self, run: Path, checkpoint: str | None, ema: bool = False) -> None:
        load_run(self.__state, run, checkpoint, ema)

    @contextmanager
    def _inferring(self) -> Iterator[None]:
        precision = without_tf32() if self.config.precision == "fp32" else nullcontext()
        with eval_mode(nn.ModuleList(self.__state.program.modules.values())), torch.no_grad(), precision:
            yield
