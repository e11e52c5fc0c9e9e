"""Infrared and visible fusion, trained together with detection."""

from safedist.tasks.fusion.data import FusionData
from safedist.tasks.fusion.metrics import FusionScores
from safedist.tasks.fusion.model import FusionModel
from safedist.tasks.fusion.trainer import FusionTrainer

__all__ = ["FusionData", "FusionModel", "FusionScores", "FusionTrainer"]
