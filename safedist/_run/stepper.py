"""What surrounds `train_step`: it gives each call of `optimize` its parts, or the whole batch."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property
from typing import Any, NoReturn

from safedist._checks.split_check import CURE_BY_HAND
from safedist._checks.step_start import StepStart
from safedist._checks.steps import StandIn, Step
from safedist._checks.together import CannotTellError
from safedist._data.feed import Feed, measure_parts, require_collated
from safedist._data.parts import Part, note_size
from safedist._data.whole import joined_parts
from safedist._parallel.blocks import matching_modules
from safedist._parallel.forward_pass import new_pass
from safedist._reporting.journal import Journal
from safedist._run.setup import planned_steps
from safedist._run.state import RunState
from safedist._runtime import world
from safedist._runtime.activity import phase
from safedist._runtime.communication import any_rank, broadcast_object
from safedist._runtime.failures import is_out_of_memory
from safedist._runtime.randomness import capture_streams, restore_streams
from safedist._runtime.saved_state import attributes_set
from safedist._step.plan import Plan
from safedist._step.recompute import recomputing
from safedist._step.rehearsal import rehearsal
from safedist._step.window import Window
from safedist.errors import SafedistError

_LEAST_STEPS_TO_COMPILE = 2000


class _LeaveStep(BaseException):
    """Leaves train_step, past any `except Exception` of the user's."""


def _leave_step(*_: Any) -> NoReturn:
    raise _LeaveStep


class Stepper:
    def __init__(self, state: RunState, journal: Journal) -> None:
        self.current: Step | None = None
        self.whole, self.is_optimizing = state.whole, False
        self._state, self._journal = state, journal
        self._recomputed = list(matching_modules(state.model, state.config.recompute, "recompute").values())
        self._start: StepStart | None = None
        self._is_first_step, self._changes_batches_in_place = True, False

    @property
    def feed(self) -> Feed:
        return self._state.feed

    @property
    def is_custom(self) -> bool:
        return self._state.overrides("train_step")

    @cached_property
    def _compiles(self) -> bool:
        if (wish := self._state.config.compile) != "auto":
            return bool(wish)
        return self._state.device.type != "cpu" and (planned_steps(self._state) or 0) >= _LEAST_STEPS_TO_COMPILE

    def next_parts(self) -> list[Part]:
        feed, progress, is_whole = self._state.feed, self._state.progress, self.whole.is_on
        feed.divide("whole" if is_whole else "split")
        parts = feed.take(progress.epoch, progress.position, self._state.config.accumulation_steps)
        return self._whole_parts(parts) if is_whole else parts

    def take(self, parts: list[Part], is_custom: bool) -> Step:
        """Calls train_step, and again with whole batches if a check has found that it needs them."""
        try:
            if not self.whole.is_on:
                if step := self._take_split(parts, is_custom):
                    return step
                parts = self._whole_parts(parts)
            with self.stepping(parts, is_custom=is_custom, is_whole=True) as step:
                self._state.trainer.train_step([part.batch for part in parts])
            return step
        except Exception as error:
            if self.whole.is_on and is_out_of_memory(error):
                raise SafedistError(self.whole.refusal("it does not fit in memory", CURE_BY_HAND)) from error
            raise

    def _take_split(self, parts: list[Part], is_custom: bool) -> Step | None:
        """Returns None if the step has been undone. Only a job's first step can afford to watch for that."""
        state, logged, failure = self._state, None, None
        if self._is_first_step and state.config.split_check == "cure" and world.size() > 1:
            self._start, logged = StepStart(state.program, parts), self._journal.mark()
        self._is_first_step, start = False, self._start
        try:
            with start or nullcontext():
                require_collated(parts)
                with self.stepping(parts, is_custom=is_custom) as step:
                    state.trainer.train_step([part.batch for part in parts])
            return step
        except CannotTellError as error:
            failure = error
        except _LeaveStep as leaving:
            failure = leaving.args[0] if leaving.args else None
        finally:
            self._start = None
        if failure and not failure.may_follow_split:
            raise failure.original()
        if start and logged:
            start.undo()
            self._journal.rewind(logged)
        self.whole.cause = self.whole.cause or f"the step fails on a rank's part of a batch ({failure})"
        return None

    def go_whole(self, window: Window) -> None:
        """Takes the step again from its start. Where that is not needed or not possible, it changes the window."""
        step: Any = self.current
        if window.is_custom and step.is_train_step and world.size() > 1:
            if step.requests is None and (self._start or self._starts_without_effects(step)):
                raise _LeaveStep
            if step.changes_batches:
                reason = (
                    "train_step makes batches of its own, and cannot be taken again, since it has already changed some "
                    "state. With whole_batch=True it gets whole batches from the first step"
                )
                raise SafedistError(self.whole.refusal(reason, CURE_BY_HAND))
        if step.is_train_step and not step.changes_batches:
            window.parts = self._whole_parts(step.parts)
        else:
            window.parts = self._joined(window.parts)
        window.is_whole = True

    def _starts_without_effects(self, step: Step) -> bool:
        with rehearsal(self._state.program, [part.batch for part in step.parts]) as traces, suppress(_LeaveStep):
            self.rehearse(step.parts, _leave_step)
        return not any_rank("the start of train_step", bool(traces.side_effects or traces.writes.storages()))[0]

    def _whole_parts(self, parts: list[Part]) -> list[Part]:
        self._state.feed.divide("whole")
        self._share_streams()
        return self._state.feed.whole(parts)

    def _joined(self, parts: list[Part]) -> list[Part]:
        """Serves batches that no loader of the trainer's has made."""
        self._share_streams()
        try:
            batches = [self._state.feed.to_device(joined_parts(part)) for part in parts]
        except ValueError as error:
            reason = f"the ranks' batches cannot be joined: {error}"
            raise SafedistError(self.whole.refusal(reason, CURE_BY_HAND)) from None
        return [Part(batch, part.total, part.total, part.digest) for part, batch in zip(parts, batches, strict=True)]

    def _share_streams(self) -> None:
        """Rank 0's random streams are those of one process, and a hook may have drawn on some ranks only."""
        device = self._state.device
        restore_streams(broadcast_object("the random streams", capture_streams(device)), device)

    def rehearse(self, parts: list[Part], stand_in: StandIn) -> None:
        """Calls train_step inside a real one. The caller undoes what it does."""
        samples = sum(part.samples for part in parts)
        with attributes_set(self, current=Step(parts, None, stand_in), _start=None), new_pass(samples=samples):
            self._state.trainer.train_step([part.batch for part in parts])

    @contextmanager
    def stepping(
        self, parts: list[Part], *, is_custom: bool = True, stand_in: StandIn | None = None, is_whole: bool = False
    ) -> Iterator[Step]:
        try:
            with self._state.running():
                inventory = self._state.program.inventory()
                self.current = Step(parts, None if is_custom else inventory, stand_in, is_whole)
                self._state.optimizers.train()
                with (
                    phase("in train_step"),
                    new_pass(samples=sum(part.samples for part in parts), is_whole=is_whole),
                    self._state.strategy.stepping(inventory),
                    recomputing(self._recomputed),
                ):
                    yield self.current
        except Exception as error:
            note_size(error, parts[-1])
            raise
        finally:
            self.current = None

    @contextmanager
    def window(
        self, loss_fn: Callable[[Any], Any], batches: Iterable[Any], optimizer: str | None
    ) -> Iterator[tuple[Step, Window]]:
        state, batches, is_train_step = self._state, list(batches), self.current is not None
        if self._start:
            try:
                self._start.close()
            except CannotTellError as failure:
                raise _LeaveStep(failure) from None
            self._changes_batches_in_place |= any_rank("train_step's batches", self._start.has_changed_batches)[0]
        with nullcontext(self.current) if self.current else self.stepping(measure_parts(batches)) as step:
            if len(batches) != len(step.parts) or not batches:
                raise SafedistError(
                    f"optimize was given {len(batches)} batches, but train_step was given {len(step.parts)}.\n"
                    "Batches are weighted by position: transform each one, but pass a list with as many."
                )
            step.is_train_step, parts = is_train_step, []
            for part, batch in zip(step.parts, batches, strict=True):
                if batch is not part.batch or self._changes_batches_in_place:
                    step.changes_batches, part = True, part._replace(batch=batch, origin=None)
                parts.append(
                    part._replace(largest=0 if step.is_whole else part.largest or -(-part.total // world.size()))
                )
            inventory = step.inventory or state.program.inventory()
            window = Window(
                program=state.program,
                loss_fn=loss_fn,
                parts=parts,
                optimizer=optimizer,
                inventory=inventory,
                precision=state.config.precision,
                step=state.progress.step,
                micro_batch_size=state.micro_batch_size,
                scaler=state.plans.scalers[optimizer],
                compiles=self._compiles,
                is_custom=step.inventory is None,
                plan=state.plans.get(optimizer) or Plan(mixes_samples=True),
                is_whole=step.is_whole,
            )
            if self.whole.is_on and not (step.is_whole or step.stand_in):
                self.go_whole(window)
            outer, self.is_optimizing = self.is_optimizing, True
            try:
                yield step, window
            finally:
                self.is_optimizing = outer
