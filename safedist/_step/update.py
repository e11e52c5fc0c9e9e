"""One update, from top to bottom. Every rank takes the same decisions, from the same ledger."""

import math
from contextlib import nullcontext
from typing import Any, NamedTuple

from torch import Tensor

from safedist._parallel.strategy import Reducer, take_gradients
from safedist._runtime.activity import phase
from safedist._runtime.communication import gather_objects, require_agreement
from safedist._runtime.signals import Requests
from safedist._state import RunState
from safedist._step.gradients import Combine, CombinedGradients, Gradients
from safedist._step.ledger import Ledger, exchange_ledger
from safedist._step.optimizers import refuse_foreign_tensors
from safedist._step.rehearsal import Snapshot, uncompiled
from safedist._step.terms import TermKey
from safedist._step.weighting import Weighting
from safedist._step.window import Window


class Update(NamedTuple):
    ledger: Ledger
    own_terms: list[TermKey]
    applied: bool
    gradient_norm: Tensor | None = None

    @property
    def is_non_finite(self) -> bool:
        return bool(self.ledger.values) and not self.applied


class Updater:
    def __init__(self, state: RunState, requests: Requests) -> None:
        self._state, self._requests = state, requests
        self._reducers: dict[str | None, tuple[Any, Reducer]] = {}

    def update(self, window: Window, combine: Combine | None) -> Update:
        state, history = self._state, self._state.histories[window.optimizer]
        reducer = self._reducer_for(window)
        snapshot = Snapshot(state, window)
        with uncompiled() if combine else nullcontext():
            gradients, weighting, ledger = self._differentiate(window, reducer, snapshot, combine)
        if not ledger.values:
            take_gradients(reducer.parameters)
            return Update(ledger, [*weighting.totals], applied=False)

        is_finite = gradients.are_finite(ledger.gradient_sum)
        if window.precision == "fp16":
            history.adapt_scale(overflowed=not is_finite)
        if is_finite or window.precision != "fp16":
            is_finite = gradients.finish(
                weighting.correction(ledger.counts), [*ledger.values], ledger.unused, is_finite
            )
        if not is_finite or not math.isfinite(sum(ledger.values.values())):
            history.skipped_in_a_row += 1
            snapshot.restore_buffers()
            take_gradients(reducer.parameters)
            return Update(ledger, [*weighting.totals], applied=False)

        history.skipped_in_a_row = 0
        with phase("in the optimizer"):
            norm = state.strategy.clip(reducer.parameters)
            state.optimizers.step(window.optimizer)
        return Update(ledger, [*weighting.totals], applied=True, gradient_norm=norm)

    def _differentiate(
        self, window: Window, reducer: Reducer, snapshot: Snapshot, combine: Combine | None
    ) -> tuple[Gradients, Weighting, Ledger]:
        """For each batch: forward, weigh and backward. Then the sum over the ranks."""
        history = self._state.histories[window.optimizer]
        while True:
            weighting, shared = Weighting(self._state, window), (reducer, self._state.config.seed, window.device)
            gradients = CombinedGradients(*shared, history.groups, combine) if combine else Gradients(*shared)
            for part in window.parts:
                with window.forward(part, history.reading) as terms:
                    gradients.backward(weighting.weigh(part, terms), is_last=part is window.parts[-1])
                del terms
            with phase("summing gradients"):
                gradients.start_sum()
                ledger = exchange_ledger(self._state, window, weighting, gradients, self._requests)
                means = history.means
                if has_new_terms := ledger.has_new_terms:
                    history.add_terms(key for keys in gather_objects("new terms", [*weighting.totals]) for key in keys)
                    ledger = exchange_ledger(self._state, window, weighting, gradients, self._requests)
                history.count_labels(miscounted := ledger.with_ignored_labels(window.samples))
            # A new scalar had its right weight, and only lacked a slot in the ledger.
            lacked_weight = history.means != means or weighting.is_provisional or not gradients.can_take(history.groups)
            if not miscounted and not (has_new_terms and lacked_weight):
                return gradients, weighting, ledger
            snapshot.restore()

    def _reducer_for(self, window: Window) -> Reducer:
        """Freezing, replacing and adding parameters are all allowed, and each needs a new reducer."""
        state, name = self._state, window.optimizer
        held = state.optimizers.tensors(name)
        take_gradients(held)
        trained, has_idle = [p for p in held if p.requires_grad], state.histories[name].has_idle_parameters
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
