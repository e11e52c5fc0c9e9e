"""One update, from top to bottom. Every rank takes the same decisions, from the same messages."""

import math
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safedist._reporting.journal import Journal
from safedist._runtime.activity import phase
from safedist._runtime.signals import Requests
from safedist._step.buffers import BufferCopy
from safedist._step.compiler import CompiledLoss, Compiler
from safedist._step.gradients import Combine, CombinedGradients, Gradients
from safedist._step.ledger import Results
from safedist._step.micro_batches import announce_micro_batch_size, is_cut
from safedist._step.outcomes import Outcomes
from safedist._step.plan import Plan, Plans
from safedist._step.reducers import Reducers
from safedist._step.rehearsal import uncompiled
from safedist._step.roll_call import RollCall
from safedist._step.snapshot import Snapshot
from safedist._step.summation import Summation
from safedist._step.window import Window
from safedist.errors import SafedistError


class Update(NamedTuple):
    roll: RollCall
    results: Results | None
    """None where the device has decided by itself, and the host has yet to hear of it."""

    @property
    def applied(self) -> bool:
        return self.results is None or (bool(self.results.values) and self.results.is_finite)

    @property
    def is_non_finite(self) -> bool:
        return self.results is not None and not self.results.is_finite


class _Attempt(NamedTuple):
    summation: Summation
    roll: RollCall
    undo: Callable[[], None]
    snapshot: Snapshot


class _LeaveStepError(Exception):
    """Leaves an optimizer's step from its closure, before it has changed anything."""


class Updater:
    def __init__(self, plans: Plans, requests: Requests, journal: Journal, average: Any) -> None:
        self.must_check: Callable[[Window, RollCall], bool] = lambda window, roll: False
        """The checks set this. An update for which it holds is voided, so that they can look first."""
        self.may_defer = True
        """Whether nobody needs an update's losses before the next one."""
        self._plans, self._requests, self._journal, self._average = plans, requests, journal, average
        self._reducers, self._outcomes, self._compiler = Reducers(), Outcomes(journal), Compiler(journal)
        self._buffers: BufferCopy | None = None
        self._have_state: set[Any] = set()

    def settle(self, *, wait: bool = True) -> None:
        """Lets the host learn how the last update went: for the log, the scheduler and the loss's scale."""
        self._outcomes.settle(wait)

    def update(self, window: Window, combine: Combine | None, with_closure: bool | None) -> Update | None:
        """Carries out the window's plan. None if a surprise has voided the update: the window then has a new plan."""
        optimizers = window.program.optimizers
        if with_closure is None and optimizers.needs_closure(window.optimizer):
            return self._step(window, combine, with_closure, [])
        if (attempt := self._differentiate(window, combine, self.must_check)) is None:
            return None
        if with_closure is None and self._can_leave_to_device(attempt):
            return self._step_unless_unsound(attempt)
        if (update := self._judge(attempt)) is None or not update.applied:
            return update
        return self._step(window, combine, with_closure, [update])

    def _differentiate(
        self, window: Window, combine: Combine | None, must_check: Callable[[Window, RollCall], bool]
    ) -> _Attempt | None:
        compiled = None if combine else self._compiler.loss_for(window, self._rehearse)
        attempt = self._attempt(window, combine, compiled)
        if attempt is None:
            return None
        is_stale = compiled is not None and compiled.is_void_after(attempt.roll.flags)
        if is_stale or must_check(window, attempt.roll):
            attempt.summation.gradients.drop()
            attempt.undo()
            return None
        announce_micro_batch_size(window)
        return attempt

    def _attempt(self, window: Window, combine: Combine | None, compiled: CompiledLoss | None) -> _Attempt | None:
        """The summed gradients, or None if the hosts have found that the plan was wrong."""
        if is_cut(window):
            self.settle()
        reducer, plan = self._reducers.for_window(window), window.plan
        gradients = CombinedGradients(window, reducer, combine) if combine else Gradients(window, reducer)
        summation, (snapshot, undo) = Summation(window, gradients, self._requests, compiled), self._remember(window)
        try:
            with uncompiled() if combine else nullcontext():
                # By then the device has this forward pass to work on, while the host hears of the last update.
                roll = summation.differentiate(before_backward=self.settle)
        except Exception:
            if compiled and compiled.is_on_trial:
                undo()
            raise
        if roll is not None:
            self._adopt(window, _plan_after(plan, roll))
        if roll is None or _has_wrong_weights(summation, plan, roll):
            gradients.drop()
            undo()
            return None
        summation.finish(roll)
        self._note_doubts(window)
        for own in summation.passes:
            for name, value in own.logged:
                self._journal.log(name, value, window.step, own.samples)
        return _Attempt(summation, roll, undo, snapshot)

    def _judge(self, attempt: _Attempt, is_first: bool = True) -> Update | None:
        """Waits for the device, and then gives the parameters their true gradients, or none."""
        summation, window = attempt.summation, attempt.summation.window
        with phase("summing gradients"):
            results, unused = summation.ledger.read(), summation.attendance.unused()
        trusted = [key for key in results.values if key.kind == "labels" and key not in summation.weighting.divided]
        if miscounted := [key for key in trusted if results.counts[key] != window.samples * summation.weighting.copies]:
            self._adopt(window, window.plan.counting_labels_of(miscounted))
        if not self._holds_after_backward(attempt) or miscounted:
            attempt.undo()
            return None
        has_overflowed = not math.isfinite(results.gradient_norm)
        # A hook may mend a NaN, but not an overflow.
        if results.values and not (has_overflowed and window.precision == "fp16"):
            results = summation.gradients.finish(results, unused)
        update = Update(attempt.roll, results)
        if not update.applied:
            summation.gradients.drop()
        if update.is_non_finite:
            attempt.snapshot.restore_buffers()
        self._outcomes.record(summation, results, has_overflowed, is_logged=is_first)
        if update.applied:
            self._have_state.add(_kind_of_step(summation, unused))
        return update

    def _step(
        self, window: Window, combine: Combine | None, with_closure: bool | None, updates: list[Update]
    ) -> Update | None:
        def closure() -> Tensor:
            update = None
            while update is None:
                # Once the optimizer has moved the weights, it is too late to void the update.
                attempt = self._differentiate(window, combine, (lambda *_: False) if updates else self.must_check)
                update = attempt and self._judge(attempt, is_first=not updates)
                if update is None and not updates:
                    raise _LeaveStepError
            updates.append(update)
            return _loss_for_closure(updates, window)

        with phase("in the optimizer"), suppress(_LeaveStepError):
            window.program.optimizers.step(window.optimizer, closure, with_closure)
            if not updates:
                raise SafedistError("the optimizer's step did not call its closure. Give optimize closure=True.")
            window.program.optimizers.advance(window.optimizer)
            if self._average:
                self._average.update()
        return updates[0] if updates else None

    def _can_leave_to_device(self, attempt: _Attempt) -> bool:
        """Whether nothing on the host depends on this update's being finite."""
        summation, window = attempt.summation, attempt.summation.window
        if window.device.type == "cpu" or window.is_custom or not self.may_defer or not attempt.roll.terms:
            return False
        return (
            window.program.optimizers.can_skip_on_device(window.optimizer)
            and summation.gradients.are_final()
            and not summation.weighting.trusts_labels
            # The update that ends the run must still have its batch, to explain why.
            and window.scaler.skipped_in_a_row + 1 < window.program.config.max_skipped_steps
            and (self._buffers is not None and self._buffers.fits(window.program.inventory()))
            # Fused SGD makes its momentum from the first gradient, skipped or not.
            and _kind_of_step(summation, summation.attendance.unused()) in self._have_state
        )

    def _step_unless_unsound(self, attempt: _Attempt) -> Update | None:
        """The device skips a non-finite update by itself, so the host need not wait for it."""
        summation, window = attempt.summation, attempt.summation.window
        optimizers, is_unsound = window.program.optimizers, summation.ledger.is_unsound()
        summation.ledger.send_to_host()
        summation.gradients.hand_over(summation.attendance.unused())
        with phase("in the optimizer"):
            if self._buffers:
                self._buffers.restore_if(is_unsound)
            optimizers.step_unless(window.optimizer, is_unsound)
            if self._average:
                self._average.update(~is_unsound)
        if not self._holds_after_backward(attempt):
            attempt.undo()
            return None
        self._outcomes.expect(summation, rewind=optimizers.advance_for_now(window.optimizer))
        return Update(attempt.roll, None)

    def _holds_after_backward(self, attempt: _Attempt) -> bool:
        window, attendance = attempt.summation.window, attempt.summation.attendance
        with phase("summing gradients"):
            if window.plan.is_regular and attendance.is_irregular():
                self._adopt(window, replace(window.plan, is_regular=False))
            if attendance.has_late_gradient():
                self._adopt(window, window.plan.after_late_gradient())
        return not attendance.has_late_gradient()

    def _rehearse(self, window: Window, compiled: CompiledLoss) -> Summation | None:
        """A real pass that is undone, for the compiler to look at."""
        attempt = self._attempt(window, None, compiled)
        if attempt is None:
            return None
        holds = self._holds_after_backward(attempt)
        compiled.observe(attempt.summation)
        attempt.summation.gradients.drop()
        attempt.undo()
        return attempt.summation if holds else None

    def _remember(self, window: Window) -> tuple[Snapshot, Callable[[], None]]:
        if self._buffers is None or not self._buffers.fits(window.inventory):
            can_hold = BufferCopy.can_hold(window.inventory.buffer_values, window.device)
            self._buffers = BufferCopy(window.inventory) if can_hold else None
        if self._buffers:
            self._buffers.take()
        snapshot, logged = Snapshot(window, self._buffers), self._journal.mark()

        def undo() -> None:
            snapshot.restore()
            self._journal.rewind(logged)

        return snapshot, undo

    def _adopt(self, window: Window, plan: Plan) -> None:
        self._plans[window.optimizer] = window.plan = plan

    def _note_doubts(self, window: Window) -> None:
        if window.strategy.surprises.was_cast:
            window.strategy.surprises.was_cast = False
            self._requests.doubts.add(
                "the model was cast or moved, which rounds its weights. Do that to a copy, or on all ranks."
            )


def _plan_after(plan: Plan, roll: RollCall) -> Plan:
    if roll.flags.is_off_route:
        return replace(plan, exchanges=())
    if not roll.flags.has_news:
        return plan
    return replace(plan.with_terms(set(roll.terms)), mixes_samples=plan.mixes_samples or roll.lacks_gradient_cache)


def _has_wrong_weights(summation: Summation, plan: Plan, roll: RollCall) -> bool:
    if not roll.flags.has_news:
        return roll.flags.is_off_route
    # A new scalar had its right weight, and only lacked a slot in the messages.
    new = summation.window.plan
    is_right = new.means == plan.means and summation.gradients.can_take(new.groups)
    return not is_right or summation.weighting.is_provisional or roll.lacks_gradient_cache or roll.flags.is_off_route


def _kind_of_step(summation: Summation, unused: list[bool]) -> Any:
    return summation.gradients.reducer, bytes(unused)


def _loss_for_closure(updates: list[Update], window: Window) -> Tensor:
    results = updates[-1].results
    if len(updates) == 1 and not updates[0].applied:
        raise _LeaveStepError
    if results is None or not updates[-1].applied:
        raise SafedistError(
            f"the loss or its gradient was non-finite in call {len(updates)} of the optimizer's closure, when the step "
            "had already moved the weights.\nLower the learning rate, and resume from the last checkpoint."
        )
    return torch.tensor(sum(results.values.values()), dtype=torch.float64, device=window.device)
