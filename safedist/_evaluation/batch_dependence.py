"""Metrics whose score changes with where the batches are cut, and so with the number of ranks."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torchmetrics import CriticalSuccessIndex, Metric
from torchmetrics.classification import BinaryFairness, BinaryGroupStatRates, MultilabelRankingLoss
from torchmetrics.image import (
    MultiScaleStructuralSimilarityIndexMeasure,
    PeakSignalNoiseRatioWithBlockedEffect,
    StructuralSimilarityIndexMeasure,
)
from torchmetrics.segmentation import GeneralizedDiceScore
from torchmetrics.wrappers import BootStrapper, Running

from safedist.errors import SafedistError

Fault = tuple[str, str]
"""What the metric does, and the cure."""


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
