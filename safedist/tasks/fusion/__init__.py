"""Infrared and visible fusion, trained together with detection."""

from typing import TYPE_CHECKING

from safedist.tasks._answers.imports import metrics_on_demand
from safedist.tasks.fusion.data import FusionData
from safedist.tasks.fusion.model import FusionModel
from safedist.tasks.fusion.trainer import FusionTrainer

if TYPE_CHECKING:
    from safedist.tasks.fusion.metrics import FusionScores
else:
    __getattr__ = metrics_on_demand(__name__, "FusionScores")

__all__ = ["FusionData", "FusionModel", "FusionScores", "FusionTrainer"]
