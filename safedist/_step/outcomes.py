"""What follows from an update's results on the host, which may hear of them a step late."""

import math
from collections.abc import Callable
from functools import partial

from safedist._reporting.journal import Journal
from safedist._step.ledger import Ledger, Results
from safedist._step.summation import Summation
from safedist.errors import SafedistError


class Outcomes:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._expected: tuple[Ledger, Callable[[Results, bool, bool], None], Callable[[], None]] | None = None

    def record(self, summation: Summation, results: Results, has_overflowed: bool, is_logged: bool) -> None:
        self._recorder(summation)(results, has_overflowed, is_logged)

    def expect(self, summation: Summation, rewind: Callable[[], None]) -> None:
        """`rewind` takes the schedulers back, should the device have skipped the update."""
        self._expected = summation.ledger, self._recorder(summation), rewind

    def settle(self, wait: bool) -> None:
        if self._expected is None or not (wait or self._expected[0].has_arrived()):
            return
        (ledger, record, rewind), self._expected = self._expected, None
        results = ledger.receive()
        if not results.is_finite:
            rewind()
        record(results, not math.isfinite(results.gradient_norm), True)

    def _recorder(self, summation: Summation) -> Callable[[Results, bool, bool], None]:
        """It holds no batch, since it may outlive the step."""
        window, is_provisional = summation.window, summation.weighting.is_provisional
        optimizers, scaler, is_fp16 = window.program.optimizers, window.scaler, window.precision == "fp16"
        has_norm = summation.gradients.has_norm
        note = partial(self._journal.note_update, window.step, optimizers.label(window.optimizer))

        def record(results: Results, has_overflowed: bool, is_logged: bool) -> None:
            if results.have_rates_diverged:
                raise SafedistError(
                    "the ranks disagree on a learning rate that is a tensor.\n"
                    "Give every rank the same. The batch size is global, so the learning rate needs no scaling."
                )
            if not results.values:
                return
            if is_fp16:
                scaler.adapt_scale(has_overflowed)
            if is_provisional:
                scaler.expected_count = sum(results.counts.values()) or scaler.expected_count
            scaler.skipped_in_a_row = 0 if results.is_finite else scaler.skipped_in_a_row + 1
            if is_logged:
                note(
                    results.losses,
                    results.gradient_norm if results.is_finite and has_norm else None,
                    not results.is_finite,
                )

        return record
