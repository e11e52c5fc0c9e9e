"""Semantic segmentation: a class for each pixel."""

from safedist.tasks.segmentation.bisenet import BiSeNetV2
from safedist.tasks.segmentation.data import SegmentationData
from safedist.tasks.segmentation.metrics import SegmentationScores
from safedist.tasks.segmentation.model import SegmentationModel
from safedist.tasks.segmentation.trainer import SegmentationTrainer

__all__ = ["BiSeNetV2", "SegmentationData", "SegmentationModel", "SegmentationScores", "SegmentationTrainer"]
