"""Semantic segmentation: a class for each pixel."""

from typing import TYPE_CHECKING

from safedist.tasks._answers.imports import metrics_on_demand
from safedist.tasks.segmentation.bisenet import BiSeNetV2
from safedist.tasks.segmentation.data import SegmentationData
from safedist.tasks.segmentation.model import SegmentationModel
from safedist.tasks.segmentation.trainer import SegmentationTrainer

if TYPE_CHECKING:
    from safedist.tasks.segmentation.metrics import SegmentationScores
else:
    __getattr__ = metrics_on_demand(__name__, "SegmentationScores")

__all__ = ["BiSeNetV2", "SegmentationData", "SegmentationModel", "SegmentationScores", "SegmentationTrainer"]
