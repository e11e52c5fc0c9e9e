"""Metrics whose score changes with where the batches are cut, and so with the number of ranks."""

from torchmetrics import Metric
from torchmetrics.image import (
    MultiScaleStructuralSimilarityIndexMeasure,
    PeakSignalNoiseRatioWithBlockedEffect,
    StructuralSimilarityIndexMeasure,
)
from torchmetrics.wrappers import BootStrapper, Running

from safedist.errors import SafedistError


def refuse_if_batch_dependent(name: str, metric: Metric) -> None:
    if fault := _fault(metric):
        reason, cure = fault
        raise SafedistError(
            f"metric {name!r} cannot give the score of one process on several: {type(metric).__name__} {reason}.\n"
            f"{cure}, or use one process."
        )


def _fault(metric: Metric) -> tuple[str, str] | None:
    if isinstance(metric, Running):
        return "keeps only its latest updates", "Use the metric without the window"
    if isinstance(metric, BootStrapper):
        return "resamples each batch at random", "Keep each sample's values in a list state and resample in compute()"
    if isinstance(metric, PeakSignalNoiseRatioWithBlockedEffect):
        return "adds a blocking factor for each batch", "Score each image, and average with a MeanMetric"
    is_ssim = isinstance(metric, StructuralSimilarityIndexMeasure | MultiScaleStructuralSimilarityIndexMeasure)
    if is_ssim and metric.data_range is None:
        return "takes its data_range from each batch", "Give it a data_range"
    return None
