"""Metrics, and ways of updating them, whose scores change with where the batches are cut."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torchmetrics import CatMetric, CriticalSuccessIndex, MeanMetric, Metric
from torchmetrics.classification import (
    BinaryFairness,
    BinaryGroupStatRates,
    MulticlassConfusionMatrix,
    MulticlassExactMatch,
    MulticlassStatScores,
    MultilabelRankingLoss,
)
from torchmetrics.image import (
    MultiScaleStructuralSimilarityIndexMeasure,
    PeakSignalNoiseRatioWithBlockedEffect,
    StructuralSimilarityIndexMeasure,
)
from torchmetrics.segmentation import GeneralizedDiceScore
from torchmetrics.wrappers import BootStrapper, Running

from safedist._data.parts import Part
from safedist._evaluation.divisors import Divisors
from safedist._evaluation.internals import is_users
from safedist.errors import SafedistError

_TAKE_THE_LARGEST = (MulticlassStatScores, MulticlassConfusionMatrix, MulticlassExactMatch)
_UPDATES_BEYOND_CHANCE = 8
_BATCHES_FOLLOWED = 8
_OWN_COUNT = "the count that the mean was divided by, as in update(loss, weight=(labels != -100).sum()) for tokens"
Fault = tuple[str, str]
"""What the metric does, and the cure."""


class Addition(NamedTuple):
    """What one rank's part of a batch added to one state."""

    samples: int
    given: list[float]
    """The single numbers that update() got."""
    divisors: list[float]


@dataclass
class Usage:
    """How one rank updated one metric."""

    batches: int = 0
    samples: int = 0
    updates: int = 0
    counters: set[str] = field(default_factory=set)
    """The states that rose by one, or grew by one number, with each update."""
    had_logits: dict[int, bool] = field(default_factory=dict)
    """For each batch, whether a prediction lay outside 0 to 1."""
    additions: dict[str, dict[int, Addition]] = field(default_factory=dict)
    """By state, and by the number of the batch."""


class UsageWatch:
    def __init__(self, name: str, metric: Metric) -> None:
        self._name, self._metric, self._usage = name, metric, Usage()
        self._had_logits: bool | None = None
        self._fault: Fault | None = None
        self._given: list[Any] = []
        self._takes_means = isinstance(metric, MeanMetric)
        self._batches_seen = 0

    @property
    def needs_divisors(self) -> bool:
        """Following them slows `eval_step`, so it is done for a few batches, and where a mean may be given."""
        return self._takes_means and self._batches_seen < _BATCHES_FOLLOWED

    @contextmanager
    def watching(self) -> Iterator[None]:
        metric, update = self._metric, self._metric.update
        is_classifier = any(kind.__module__.startswith("torchmetrics.classification") for kind in type(metric).__mro__)
        guesses_logits = is_classifier and not isinstance(metric, _TAKE_THE_LARGEST)
        check = None if is_users(metric) else input_check(metric)
        may_take_means = self._takes_means or is_users(metric)

        def noting_update(*args: Any, **kwargs: Any) -> None:
            predictions = args[0] if args else kwargs.get("preds")
            if guesses_logits and isinstance(predictions, Tensor) and predictions.is_floating_point():
                self._had_logits = self._had_logits or bool(((predictions < 0) | (predictions > 1)).any())
            if may_take_means:
                self._given += [value for value in (*args, *kwargs.values()) if _is_scalar(value)][:1]
            update(*args, **kwargs)
            if check:
                self._fault = self._fault or check(metric, *args, **kwargs)

        if guesses_logits or check or may_take_means:
            vars(metric)["update"] = noting_update
        try:
            yield
        finally:
            vars(metric)["update"] = update

    def note_batch(self, number: int, part: Part, divisors: Divisors | None) -> None:
        usage, fault, self._fault = self._usage, self._fault, None
        if fault and part.samples < part.total:
            refuse(self._name, self._metric, fault)
        if self._metric.update_count > usage.updates:
            usage.batches, usage.samples = usage.batches + 1, usage.samples + part.samples
            usage.updates = self._metric.update_count
        if self._had_logits is not None:
            usage.had_logits[number], self._had_logits = self._had_logits, None
        given, self._given = self._given, []
        if given and divisors and self.needs_divisors:
            for name, state in self._metric.metric_state.items():
                if terms := [1.0 if divisor is None else divisor for divisor in divisors.terms_of(state)]:
                    usage.additions.setdefault(name, {})[number] = Addition(part.samples, [*map(float, given)], terms)
        self._takes_means = bool(given) or (self._takes_means and not usage.updates)
        self._batches_seen += 1

    def usage(self) -> Usage:
        usage, states = self._usage, self._metric.metric_state
        for name, state in states.items():
            if isinstance(state, Tensor):
                is_counter = state.numel() == 1 and state.item() == usage.updates
            else:
                # Beside a list of counts, such a list holds totals and not means.
                is_counter = len(states) == 1 and len(state) == usage.updates and all(map(_is_one_number, state))
            if is_counter:
                usage.counters.add(name)
        return usage

    def concerns(self, by_rank: Sequence[Usage]) -> Iterator[str]:
        if len(usages := [usage for usage in by_rank if usage.updates]) < 2:
            return
        opening = f"the score of metric {self._name!r} depends on the number of ranks:"
        if _counts_batches(self._metric, usages):
            cure = "Add up sums over the samples and count the samples, or keep a value for each sample"
            if isinstance(self._metric, MeanMetric):
                cure = f"Give update() a value for each sample, or a weight: {_OWN_COUNT}"
            yield f"{opening} it counts calls to update(), and each rank calls it for its part of a batch. {cure}."
        elif any(
            _is_misweighted([usage.additions.get(name, {}) for usage in usages]) for name in self._metric.metric_state
        ):
            yield (
                f"{opening} update() gets a value from each rank's part of a batch, with a weight that does not turn "
                "it back into a sum, as when a mean over tokens is weighted by the samples. Weight it by "
                f"{_OWN_COUNT}. Take any exp, log or root afterwards."
            )
        verdicts = {verdict for usage in usages for verdict in usage.had_logits.items()}
        if any((number, not had_logits) in verdicts for number, had_logits in verdicts):
            yield (
                f"{opening} torchmetrics took one rank's logits for probabilities, because they all lay between 0 and "
                "1. Give it probabilities, from sigmoid or softmax."
            )


def _is_one_number(entry: Any) -> bool:
    return entry.numel() == 1 if isinstance(entry, Tensor) else isinstance(entry, float)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, Tensor) and value.ndim == 0 and value.is_floating_point())


def _is_misweighted(by_rank: Sequence[dict[int, Addition]]) -> bool:
    additions = [addition for own in by_rank for addition in own.values()]
    # A loop over the samples adds terms for each, and these may well have divisors of their own.
    if len({len(addition.divisors) for addition in additions}) != 1:
        return False
    if all(len(addition.divisors) % addition.samples == 0 for addition in additions):
        return False
    for number in {number for own in by_rank for number in own}:
        for one, other in pairwise(own[number] for own in by_rank if number in own):
            # A number that is the same on both ranks comes from no sample.
            if one.given != other.given and any(_are_unlike(one, other)):
                return True
    return False


def _are_unlike(one: Addition, other: Addition) -> Iterator[bool]:
    for first, second in zip(one.divisors, other.divisors, strict=True):
        # x.mean(0).mean() divides by the samples before there is a single number to follow.
        hides_samples = math.isclose(first * one.samples, second * other.samples, rel_tol=1e-4)
        yield not hides_samples and not math.isclose(first, second, rel_tol=1e-4)


def _counts_batches(metric: Metric, usages: Sequence[Usage]) -> bool:
    if any(usage.updates != usage.batches for usage in usages) or all(own.samples == own.batches for own in usages):
        return False
    counters = set.intersection(*(usage.counters for usage in usages))
    if isinstance(metric, MeanMetric):
        return "weight" in counters
    is_suspect = is_users(metric) or isinstance(metric, CatMetric)
    return is_suspect and bool(counters) and sum(usage.updates for usage in usages) >= _UPDATES_BEYOND_CHANCE


def refuse_if_batch_dependent(name: str, metric: Metric) -> None:
    if fault := _fault(metric):
        refuse(name, metric, fault)


def refuse(name: str, metric: Metric, fault: Fault) -> NoReturn:
    reason, cure = fault
    raise SafedistError(
        f"metric {name!r} cannot give the score of one process on several: {type(metric).__name__} {reason}.\n"
        f"{cure}, or use one process."
    )


def _fault(metric: Metric) -> Fault | None:
    if isinstance(metric, Running):
        return "keeps only its latest updates", "Use the metric without the window"
    if isinstance(metric, BootStrapper):
        return "resamples each batch at random", "Keep each sample's values in a list state and resample in compute()"
    if isinstance(metric, PeakSignalNoiseRatioWithBlockedEffect):
        return "adds a blocking factor for each batch", "Score each image, and average with a MeanMetric"
    is_ssim = isinstance(metric, StructuralSimilarityIndexMeasure | MultiScaleStructuralSimilarityIndexMeasure)
    if is_ssim and metric.data_range is None:
        return "takes its data_range from each batch", "Give it a data_range"
    if isinstance(metric, CriticalSuccessIndex) and metric.keep_sequence_dim:
        return "gives a sequence of scores for each batch", "Keep a CriticalSuccessIndex for each place in the sequence"
    return None


def input_check(metric: Metric) -> Callable[..., Fault | None] | None:
    """For a metric that depends on the batch only with some inputs: a test of the metric and update()'s arguments."""
    if isinstance(metric, BinaryFairness | BinaryGroupStatRates):
        return _skips_a_group
    if isinstance(metric, MultilabelRankingLoss):
        return _has_nothing_to_rank
    if isinstance(metric, GeneralizedDiceScore) and not metric.per_class and metric.weight_type != "linear":
        return _lacks_a_class
    return None


def _skips_a_group(metric: Any, preds: Tensor, target: Tensor, groups: Tensor) -> Fault | None:
    if len(groups.unique()) > groups.max():
        return None
    return "renumbers the groups when a rank's part of a batch lacks one", "Keep a BinaryStatScores for each group"


def _has_nothing_to_rank(metric: Any, preds: Tensor, target: Tensor) -> Fault | None:
    relevant = (target == 1).sum(1)
    if ((relevant > 0) & (relevant < metric.num_labels)).any():
        return None
    return (
        "miscounts a rank's part of a batch in which each sample has all labels or none",
        "Leave such samples out, or use MultilabelRankingAveragePrecision",
    )


def _lacks_a_class(metric: Any, preds: Tensor, target: Tensor) -> Fault | None:
    if metric.input_format == "index" or target.ndim < preds.ndim:
        present = torch.stack([(target == label).flatten(1).any(1) for label in range(metric.num_classes)], 1)
    else:
        present = target.flatten(2).any(2)
    if present[:, 0 if metric.include_background else 1 :].all():
        return None
    return (
        "weights a class that a sample lacks by the other samples of its batch",
        "Give it per_class=True or weight_type='linear'",
    )
