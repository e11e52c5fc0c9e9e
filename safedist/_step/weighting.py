"""The factor of each term that makes the ranks' gradients add up to those of one process on one large batch."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from safedist._data.parts import Part
from safedist._runtime import world
from safedist._runtime.communication import proceed_together, sum_in_place
from safedist._step.micro_batches import is_cut, micro_batches
from safedist._step.rehearsal import rehearsing
from safedist._step.terms import Term, TermKey, Terms
from safedist._step.window import Window


class Weighting:
    """A scalar gets its part's share of the samples. A `Mean` gets one over its count, which is found in three ways.

    With one batch, the counts are summed between forward and backward. With several batches and no other term, any
    divisor will do, and the gradients are corrected afterwards. Otherwise a pass over the window counts first.
    """

    def __init__(self, window: Window) -> None:
        self._window, plan = window, window.plan
        self.totals: dict[TermKey, list[Tensor]] = defaultdict(list)
        self.counts: dict[TermKey, list[Tensor]] = defaultdict(list)
        self.terms: set[TermKey] = set()
        """Those that this rank has had."""
        self._is_single = len(window.parts) == 1 and not is_cut(window)
        # Learning that a label was ignored would take a wait for the device, so it counts them where that is cheap.
        counts_labels = window.device.type != "cpu" and (self._is_single or len(plan.terms) == 1)
        self.divided = [key for key in plan.terms if key.kind == "mean" or (key.kind == "labels" and counts_labels)]
        self.is_provisional = bool(self.divided) and not self._is_single and len(plan.terms) == 1
        self.copies = world.size() if window.is_whole else 1
        """How many ranks have each sample."""
        self._factors: dict[TermKey, Tensor] = {}

    def count_first(self) -> None:
        window, plan = self._window, self._window.plan
        if self.divided and not self._is_single and not self.is_provisional:
            with rehearsing(window):
                counts = [self._count(part) for part in micro_batches(window, plan.reading, with_gradients=False)]
                # A rank with more micro-batches may still need this one's shards.
                proceed_together()
            self._share_counts(torch.stack(counts).sum(0))

    @property
    def trusts_labels(self) -> bool:
        """Whether a weight is right only if no label was ignored."""
        return any(
            key.kind == "labels" and key not in self.divided for key in self.terms.union(self._window.plan.terms)
        )

    def weigh(self, part: Part, terms: Terms) -> dict[TermKey, Tensor]:
        """The terms as backward needs them. Their true values are kept for the ledger."""
        # One process with one batch has nothing to weigh a cross-entropy against.
        is_alone = self._is_single and world.size() == 1 and not self._window.plan.means
        if self.divided and self._is_single and not is_alone:
            self._share_counts(self._counts_in(part, terms))
        scale, weighted = self._window.loss_scale(), {}
        for key, term in terms.items():
            is_divided = key in self.divided
            total, count = _as_quotient(term) if is_divided else (term.total, term.labels)
            factor = 1.0 if is_alone and is_divided else self._factor(key, part.samples)
            weighted[key] = times(term.total if is_alone else total, times(factor, scale))
            if part.samples:
                self.terms.add(key)
                self.totals[key].append(total.detach() if is_divided else times(total.detach(), factor))
                self.counts[key] += [] if count is None else [count]
        for key, carried in terms.carried.items():
            weighted[key] = carried * (scale * self._factor(key, part.total)) + weighted.get(key, 0.0)
        return weighted

    def correction(self, count_of: Callable[[TermKey], Tensor]) -> Tensor | float:
        """What the summed gradients must still be multiplied by."""
        unscaling = 1 / self._window.loss_scale()
        if not self.is_provisional:
            return unscaling
        return _reciprocal(count_of(self.divided[0])) * (self._window.scaler.expected_count * unscaling)

    def _factor(self, key: TermKey, samples: int) -> Tensor | float:
        if key in self.divided:
            return 1 / self._window.scaler.expected_count if self.is_provisional else self._factors[key]
        # A Mean that the plan lacks gets no weight, and the update is taken again.
        share = samples / self._window.samples if key.is_by_share else float(key.kind == "sum")
        return share / self.copies

    def _count(self, part: Part) -> Tensor:
        # Gradients stay on, since the loss may take some itself.
        with self._window.forward(part, self._window.plan.reading) as terms:
            return self._counts_in(part, terms)

    def _counts_in(self, part: Part, terms: Terms) -> Tensor:
        own = [terms.get(key) if part.samples else None for key in self.divided]
        counts = [None if term is None else term.labels if term.count is None else term.count for term in own]
        device = self._window.device
        return torch.stack([torch.zeros((), dtype=torch.float64, device=device) if n is None else n for n in counts])

    def _share_counts(self, counts: Tensor) -> None:
        self._factors = dict(zip(self.divided, _reciprocal(sum_in_place(counts, "gradients")).unbind(), strict=True))


def _as_quotient(term: Term) -> tuple[Tensor, Tensor | None]:
    if term.labels is None:
        return term.total, term.count
    # A mean over no label is NaN, though its gradient is zero.
    return (term.total * term.labels).where(term.labels.bool(), 0.0), term.labels


def _reciprocal(counts: Tensor) -> Tensor:
    """Zero where nothing was counted."""
    return counts.reciprocal().nan_to_num_(torch.nan, 0.0, 0.0)


def times(value: Any, factor: Tensor | float) -> Any:
    """A factor of one costs no launch."""
    return value if isinstance(factor, float) and factor == 1 else value * factor
