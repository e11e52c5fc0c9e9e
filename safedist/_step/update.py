"""One update, from top to bottom. Every rank takes the same decisions, from the same ledger."""

import math
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safedist._parallel.strategy import Reducer, take_gradients
from safedist._reporting.journal import Journal
from safedist._run.state import RunState
from safedist._runtime.activity import phase
from safedist._runtime.communication import gather_objects, require_agreement
from safedist._runtime.signals import Requests
from safedist._step.gradients import Combine, CombinedGradients, Gradients
from safedist._step.ledger import Ledger, exchange_ledger
from safedist._step.micro_batches import announce_micro_batch_size, fitting_in_memory, pieces
from safedist._step.optimizers import refuse_foreign_tensors
from safedist._step.rehearsal import Snapshot, uncompiled
from safedist._step.terms import TermKey, Terms
from safedist._step.weighting import Weighting
from safedist._step.window import Window
from safedist.errors import SafedistError


class Update(NamedTuple):
    ledger: Ledger
    own_terms: list[TermKey]
    applied: bool
    gradient_norm: Tensor | None = None

    @property
    def is_non_finite(self) -> bool:
        return bool(self.ledger.values) and not self.applied


class _Sum(NamedTuple):
    gradients: Gradients
    weighting: Weighting
    ledger: Ledger
    snapshot: Snapshot


class _SkippedError(Exception):
    """Leaves an optimizer's step from its closure, before it has changed anything."""


class Updater:
    def __init__(self, state: RunState, requests: Requests, journal: Journal) -> None:
        self._state, self._requests, self._journal = state, requests, journal
        self._reducers: dict[str | None, tuple[Any, Reducer]] = {}

    def update(self, window: Window, combine: Combine | None, with_closure: bool | None) -> Update:
        state, reducer = self._state, self._reducer_for(window)
        updates: list[Update] = []

        def closure() -> Tensor:
            updates.append(self._finish(window, reducer, *self._differentiate(window, reducer, combine)))
            return _loss_for_closure(updates, window)

        if with_closure is not None or not state.optimizers.needs_closure(window.optimizer):
            updates.append(self._finish(window, reducer, *self._differentiate(window, reducer, combine)))
            if not updates[0].applied:
                return updates[0]
        with phase("in the optimizer"), suppress(_SkippedError):
            state.optimizers.step(window.optimizer, closure, with_closure)
            if state.average:
                state.average.update()
        if not updates:
            raise SafedistError("the optimizer's step did not call its closure. Give optimize closure=True.")
        return updates[0]

    def _differentiate(self, window: Window, reducer: Reducer, combine: Combine | None) -> _Sum:
        """For each piece: forward, weigh and backward. Then the sum over the ranks. Again, if that taught something."""
        state, plan = self._state, self._state.plans[window.optimizer]
        snapshot, logged = Snapshot(window), self._journal.mark()
        # A pass that may be given up must not have sent anything.
        may_overlap = state.config.micro_batch_size != "auto"
        while True:
            shared = reducer, state.config.seed, window.device
            gradients = CombinedGradients(*shared, plan.groups, combine) if combine else Gradients(*shared)
            with fitting_in_memory(window) as attempt, uncompiled() if combine else nullcontext():
                weighting = Weighting(window)
                for piece in pieces(window, plan.reading):
                    with window.forward(piece, plan.reading) as terms:
                        gradients.backward(weighting.weigh(piece, terms), is_last=piece.ends_window and may_overlap)
                    del terms
            if not attempt.has_failed and (ledger := self._sum(window, weighting, gradients)):
                announce_micro_batch_size(window)
                return _Sum(gradients, weighting, ledger, snapshot)
            terms = Terms()  # It holds the graph of the failed pass.
            snapshot.restore()
            self._journal.rewind(logged)

    def _finish(
        self,
        window: Window,
        reducer: Reducer,
        gradients: Gradients,
        weighting: Weighting,
        ledger: Ledger,
        snapshot: Snapshot,
    ) -> Update:
        """Unscales and clips the gradients, or drops them."""
        plan, skipped = self._state.plans[window.optimizer], Update(ledger, [*weighting.totals], applied=False)
        if not ledger.values:
            take_gradients(reducer.parameters)
            return skipped
        is_finite = gradients.are_finite(ledger.gradient_sum)
        if window.precision == "fp16":
            plan.adapt_scale(overflowed=not is_finite)
        # A hook may mend a NaN, but not an overflow.
        if is_finite or window.precision != "fp16":
            is_finite = gradients.finish(
                weighting.correction(ledger.counts), [*ledger.values], ledger.unused, is_finite
            )
        if not is_finite or not math.isfinite(sum(ledger.values.values())):
            plan.skipped_in_a_row += 1
            snapshot.restore_buffers()
            take_gradients(reducer.parameters)
            return skipped
        plan.skipped_in_a_row = 0
        return skipped._replace(applied=True, gradient_norm=self._state.strategy.clip(reducer.parameters))

    def _sum(self, window: Window, weighting: Weighting, gradients: Gradients) -> Ledger | None:
        """None if the ranks have learnt that the terms had the wrong weights."""
        plan = self._state.plans[window.optimizer]
        exchange = partial(exchange_ledger, self._state, window, weighting, gradients, self._requests)
        with phase("summing gradients"):
            gradients.start_sum()
            ledger, is_right = exchange(), True
            if ledger.has_news:
                means, news = plan.means, gather_objects("new terms", ([*weighting.totals], weighting.lacks_relay))
                plan.take_terms({key for keys, _ in news for key in keys})
                lacks_relay = any(lacks for _, lacks in news)
                plan.mixes_samples |= lacks_relay
                # A new scalar had its right weight, and only lacked a slot in the ledger.
                is_right = plan.means == means and gradients.can_take(plan.groups)
                ledger, is_right = exchange(), is_right and not (weighting.is_provisional or lacks_relay)
        plan.count_labels(miscounted := ledger.with_ignored_labels(window.samples))
        return ledger if is_right and not miscounted else None

    def _reducer_for(self, window: Window) -> Reducer:
        """Freezing, replacing and adding parameters are all allowed, and each needs a new reducer."""
        state, name = self._state, window.optimizer
        held = state.optimizers.tensors(name)
        take_gradients(held)
        trained, has_idle = [p for p in held if p.requires_grad], state.plans[name].has_idle_parameters
        built_for = [(id(p), p.dtype) for p in trained], list(map(id, window.inventory.parameters)), has_idle
        if name not in self._reducers or self._reducers[name][0] != built_for:
            refuse_foreign_tensors(state.optimizers, state.model)
            names = {id(parameter): name for name, parameter in state.model.named_parameters()}
            # A rank that froze a parameter alone waits here, and the watchdog's report gives this phase.
            with phase("with a new set of trained parameters (frozen, unfrozen, cast or added)"):
                require_agreement(
                    "which parameters are trained",
                    {names[id(p)]: f"number {index}, {p.dtype} {list(p.shape)}" for index, p in enumerate(trained)},
                    "Freeze, unfreeze, cast and add parameters on every rank at the same step, in the same order.",
                )
            # The old one's buckets go first.
            self._reducers.pop(name, None)
            self._reducers[name] = built_for, state.strategy.reducer(trained, has_idle)
        return self._reducers[name][1]


def _loss_for_closure(updates: list[Update], window: Window) -> Tensor:
    if len(updates) == 1 and not updates[0].applied:
        raise _SkippedError
    if not updates[-1].applied:
        raise SafedistError(
            f"the loss or its gradient was non-finite in call {len(updates)} of the optimizer's closure, when the step "
            "had already moved the weights.\nLower the learning rate, and resume from the last checkpoint."
        )
    return torch.tensor(sum(updates[-1].ledger.values.values()), dtype=torch.float64, device=window.device)
