"""Object detection with torchvision's detectors on timm backbones."""

from typing import TYPE_CHECKING

from safedist.tasks._answers.imports import metrics_on_demand
from safedist.tasks.detection.data import DetectionData
from safedist.tasks.detection.model import DetectionModel
from safedist.tasks.detection.trainer import DetectionTrainer

if TYPE_CHECKING:
    from safedist.tasks.detection.metrics import DetectionScores
else:
    __getattr__ = metrics_on_demand(__name__, "DetectionScores")

__all__ = ["DetectionData", "DetectionModel", "DetectionScores", "DetectionTrainer"]
