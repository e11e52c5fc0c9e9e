"""The factor of each term that makes the ranks' gradients add up to those of one process on one large batch."""

from collections import defaultdict

import torch
from torch import Tensor

from safedist._data.parts import Part
from safedist._runtime.communication import sum_in_place
from safedist._step.gradient_cache import Alone
from safedist._step.micro_batches import is_cut, pieces
from safedist._step.rehearsal import rehearsing
from safedist._step.terms import TermKey, Terms
from safedist._step.window import Window


class Weighting:
    """A scalar gets its part's share of the samples. A `Mean` gets one over its count, which is found in three ways.

    With one batch, the counts are summed between forward and backward. With several batches and no other term, any
    divisor will do, and the gradients are corrected afterwards. Otherwise a pass over the window counts first.
    """

    def __init__(self, window: Window) -> None:
        plan = self._plan = window.plan
        self._window, self._means = window, plan.means
        self._scale = window.loss_scale()
        self.totals: dict[TermKey, list[Tensor]] = defaultdict(list)
        self.counts: dict[TermKey, list[Tensor]] = defaultdict(list)
        self.lacks_relay = False
        """Whether a piece has called all_gather or all_sum, and got only its own rows."""
        self._is_single = len(window.parts) == 1 and not is_cut(window)
        self.is_provisional = bool(self._means) and not self._is_single and len(plan.terms) == 1
        self._factors: dict[TermKey, Tensor | float] = dict.fromkeys(self._means, 1 / plan.expected_count)
        if self._means and not self._is_single and not self.is_provisional:
            with rehearsing(window):
                counts = [self._count(piece) for piece in pieces(window, plan.reading, with_gradients=False)]
            self._share_counts(torch.stack(counts).sum(0))

    def weigh(self, part: Part, terms: Terms) -> dict[TermKey, Tensor]:
        """The terms as backward needs them. Their true values are kept for the ledger."""
        if self._means and self._is_single:
            self._share_counts(self._counts_in(part, terms))
        self.lacks_relay |= type(part.relay) is Alone and bool(part.relay.seen)
        weighted = {}
        for key, (total, count, labels) in terms.items():
            factor = self._factor(key, part.samples)
            weighted[key] = total * (self._scale * factor)
            if part.samples:
                self.totals[key].append(total.detach() * factor if key.is_by_share else total.detach())
                self.counts[key] += [value for value in (count, labels) if value is not None]
        for key, carried in terms.carried.items():
            weighted[key] = carried * (self._scale * self._factor(key, part.total)) + weighted.get(key, 0.0)
        return weighted

    def _factor(self, key: TermKey, samples: int) -> Tensor | float:
        if key.is_by_share:
            return samples / self._window.samples
        return self._factors.get(key, 0.0) if key.kind == "mean" else 1.0

    def correction(self, counts: dict[TermKey, float]) -> float:
        """What the summed gradients must still be multiplied by."""
        if not self.is_provisional:
            return 1 / self._scale
        expected, count = self._plan.expected_count, counts[self._means[0]]
        self._plan.expected_count = count or expected
        return 1 / self._scale * (expected / count if count else 0.0)

    def _count(self, part: Part) -> Tensor:
        # Gradients stay on, since the loss may take some itself.
        with self._window.forward(part, self._plan.reading) as terms:
            return self._counts_in(part, terms)

    def _counts_in(self, part: Part, terms: Terms) -> Tensor:
        zero = torch.zeros((), dtype=torch.float64, device=self._window.device)
        counts = [terms[key].count if key in terms and part.samples else None for key in self._means]
        return torch.stack([zero if count is None else count for count in counts])

    def _share_counts(self, counts: Tensor) -> None:
        counts = sum_in_place(counts, "gradients")
        self._factors = dict(zip(self._means, torch.where(counts != 0, 1 / counts, 0.0), strict=True))
