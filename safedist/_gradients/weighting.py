"""The factor of each term that makes the ranks' gradients add up to those of one process on one large batch."""

from collections import defaultdict

import torch
from torch import Tensor

from safedist._data.parts import Part
from safedist._gradients.plan import Plan
from safedist._gradients.rewind import Rewind
from safedist._gradients.terms import TermKey
from safedist._gradients.window import Forward, Window
from safedist._runtime.communication import sum_in_place


class Weighting:
    """A scalar gets its part's share of the samples. A `Mean` gets one over its count, which is found in three ways.

    With one batch, the counts are summed between forward and backward. With several batches and no other term, any
    divisor will do, and the gradients are corrected afterwards. Otherwise a pass over the window counts first.
    """

    def __init__(self, window: Window, plan: Plan, rewind: Rewind) -> None:
        self._window, self._means = window, plan.means
        self.totals: dict[TermKey, list[Tensor]] = defaultdict(list)
        self.counts: dict[TermKey, list[Tensor]] = defaultdict(list)
        self.signature = 0
        self.provisional_count: float | None = None
        self._factors: dict[TermKey, Tensor | float] = {}
        if not self._means or len(window.parts) == 1:
            return
        if len(plan.terms) == 1:
            self.provisional_count = plan.expected_count
            self._factors = {self._means[0]: 1 / plan.expected_count}
        else:
            self._share_counts(sum(map(self._count, window.parts), self._zeros()))
            rewind.restore()

    def weigh(self, part: Part, forward: Forward, scale: float) -> dict[TermKey, Tensor]:
        """The terms as backward needs them. Their true values are kept for the ledger."""
        if self._means and len(self._window.parts) == 1:
            self._share_counts(self._counts_in(forward))
        self.signature += forward.tape.signature
        share = part.samples / self._window.samples
        weighted = {}
        for key, term in forward.terms.items():
            total, count = term.total, term.count
            weighted[key] = total * (scale * (self._factors.get(key, 0.0) if key.is_mean else share))
            if part.samples:
                self.totals[key].append(total.detach() if key.is_mean else total.detach() * share)
                self.counts[key] += [] if count is None else [count]
        return weighted

    def _zeros(self) -> Tensor:
        return torch.zeros(len(self._means), dtype=torch.float64, device=self._window.device)

    def _count(self, part: Part) -> Tensor:
        # Gradients stay on, since the loss may take some itself.
        with self._window.forward(part, rehearsal=True) as forward:
            return self._counts_in(forward)

    def _counts_in(self, forward: Forward) -> Tensor:
        counts = self._zeros()
        for index, key in enumerate(self._means):
            term = forward.terms.get(key)
            if term and term.count is not None and not forward.tape.is_placeholder:
                counts[index] = term.count
        return counts

    def _share_counts(self, counts: Tensor) -> None:
        counts = sum_in_place(counts, "gradients")
        self._factors = dict(zip(self._means, torch.where(counts != 0, 1 / counts, 0.0), strict=True))
