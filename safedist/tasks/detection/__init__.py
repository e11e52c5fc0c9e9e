"""Object detection with torchvision's detectors on timm backbones."""

from safedist.tasks.detection.data import DetectionData
from safedist.tasks.detection.metrics import DetectionScores
from safedist.tasks.detection.model import DetectionModel
from safedist.tasks.detection.trainer import DetectionTrainer

__all__ = ["DetectionData", "DetectionModel", "DetectionScores", "DetectionTrainer"]
