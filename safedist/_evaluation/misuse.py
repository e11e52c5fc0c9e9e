"""Ways of updating a sound metric that make its score depend on the number of ranks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torchmetrics import MeanMetric, Metric
from torchmetrics.classification import MulticlassConfusionMatrix, MulticlassExactMatch, MulticlassStatScores

_TAKE_THE_LARGEST = (MulticlassStatScores, MulticlassConfusionMatrix, MulticlassExactMatch)
_UPDATES_BEYOND_CHANCE = 8


@dataclass
class Usage:
    """How one rank updated one metric."""

    batches: int = 0
    samples: int = 0
    updates: int = 0
    counters: set[str] = field(default_factory=set)
    """The states that rose by one with each update."""
    had_logits: dict[int, bool] = field(default_factory=dict)
    """For each batch, whether a prediction lay outside 0 to 1."""


class UsageWatch:
    def __init__(self, metric: Metric) -> None:
        self._metric, self._usage = metric, Usage()
        self._had_logits: bool | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        metric, update = self._metric, self._metric.update

        def noting_update(*args: Any, **kwargs: Any) -> None:
            predictions = args[0] if args else kwargs.get("preds")
            if isinstance(predictions, Tensor) and predictions.is_floating_point():
                self._had_logits = self._had_logits or bool(((predictions < 0) | (predictions > 1)).any())
            update(*args, **kwargs)

        is_classifier = any(kind.__module__.startswith("torchmetrics.classification") for kind in type(metric).__mro__)
        if is_classifier and not isinstance(metric, _TAKE_THE_LARGEST):
            vars(metric)["update"] = noting_update
        try:
            yield
        finally:
            vars(metric)["update"] = update

    def note_batch(self, number: int, samples: int) -> None:
        usage = self._usage
        if self._metric.update_count > usage.updates:
            usage.batches, usage.samples = usage.batches + 1, usage.samples + samples
            usage.updates = self._metric.update_count
        if self._had_logits is not None:
            usage.had_logits[number], self._had_logits = self._had_logits, None

    def usage(self) -> Usage:
        self._usage.counters = {
            name
            for name, state in self._metric.metric_state.items()
            if isinstance(state, Tensor) and state.numel() == 1 and state.item() == self._usage.updates
        }
        return self._usage


def concerns(name: str, metric: Metric, by_rank: Sequence[Usage]) -> Iterator[str]:
    if len(usages := [usage for usage in by_rank if usage.updates]) < 2:
        return
    opening = f"the score of metric {name!r} depends on the number of ranks:"
    if _counts_batches(metric, usages):
        cure = "Give update() a value for each sample, or a weight"
        cure = cure if isinstance(metric, MeanMetric) else "Add up sums over the samples, and count the samples"
        yield f"{opening} it averages over calls to update(), and each rank calls it for its part of a batch. {cure}."
    verdicts = {verdict for usage in usages for verdict in usage.had_logits.items()}
    if any((number, not had_logits) in verdicts for number, had_logits in verdicts):
        yield (
            f"{opening} torchmetrics took one rank's logits for probabilities, because they all lay between 0 and 1. "
            "Give it probabilities, from sigmoid or softmax."
        )


def _counts_batches(metric: Metric, usages: Sequence[Usage]) -> bool:
    if any(usage.updates != usage.batches for usage in usages) or all(own.samples == own.batches for own in usages):
        return False
    counters = set.intersection(*(usage.counters for usage in usages))
    if isinstance(metric, MeanMetric):
        return "weight" in counters
    is_users = not type(metric).__module__.startswith("torchmetrics.")
    return is_users and bool(counters) and sum(usage.updates for usage in usages) >= _UPDATES_BEYOND_CHANCE
