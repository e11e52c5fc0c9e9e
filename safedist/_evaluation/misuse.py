"""The metrics of torchmetrics whose dependence on the split a probe of a few batches may not show."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torchmetrics import Metric
from torchmetrics.classification import (
    BinaryFairness,
    BinaryGroupStatRates,
    MulticlassConfusionMatrix,
    MulticlassExactMatch,
    MulticlassStatScores,
    MultilabelRankingLoss,
)
from torchmetrics.image import MultiScaleStructuralSimilarityIndexMeasure, StructuralSimilarityIndexMeasure
from torchmetrics.segmentation import GeneralizedDiceScore
from torchmetrics.wrappers import BootStrapper, Running

from safedist.errors import SafedistError

_TAKE_THE_LARGEST = (MulticlassStatScores, MulticlassConfusionMatrix, MulticlassExactMatch)


def refuse_if_order_counts(name: str, metric: Metric) -> None:
    """Whole batches would not help these."""
    if isinstance(metric, Running):
        fault = "keeps only its latest updates.\nUse the metric without the window"
    elif isinstance(metric, BootStrapper):
        fault = "resamples each batch at random.\nKeep each sample's values in a list state and resample in compute()"
    else:
        return
    raise SafedistError(
        f"metric {name!r} cannot give the score of one process on several: {type(metric).__name__} {fault}, or use "
        "one process."
    )


def known_dependence(metric: Metric) -> str | None:
    """Says what a metric does for some batches only."""
    is_ssim = isinstance(metric, StructuralSimilarityIndexMeasure | MultiScaleStructuralSimilarityIndexMeasure)
    if is_ssim and metric.data_range is None:
        return "has no data_range, and takes one from each batch"
    if isinstance(metric, BinaryFairness | BinaryGroupStatRates):
        return "renumbers the groups where a batch lacks one"
    if isinstance(metric, MultilabelRankingLoss):
        return "miscounts a batch in which each sample has all labels or none"
    if isinstance(metric, GeneralizedDiceScore) and not metric.per_class and metric.weight_type != "linear":
        return "weights a class that a sample lacks by the other samples of its batch"
    return None


@contextmanager
def watching_for_logits(metric: Metric, seen: set[bool]) -> Iterator[None]:
    """Notes for each update whether torchmetrics took it for logits, as it does if any value lies outside 0 to 1."""
    update = metric.update

    def noting_update(*args: Any, **kwargs: Any) -> None:
        predictions = args[0] if args else kwargs.get("preds")
        if isinstance(predictions, Tensor) and predictions.is_floating_point() and predictions.numel():
            seen.add(bool(((predictions < 0) | (predictions > 1)).any()))
        update(*args, **kwargs)

    is_classifier = any(kind.__module__.startswith("torchmetrics.classification") for kind in type(metric).__mro__)
    if is_classifier and not isinstance(metric, _TAKE_THE_LARGEST):
        vars(metric)["update"] = noting_update
    try:
        yield
    finally:
        vars(metric)["update"] = update
