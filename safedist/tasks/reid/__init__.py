"""Re-identification: an embedding in which images of one person, vehicle or object lie close together."""

from safedist.tasks.reid.data import ReidData
from safedist.tasks.reid.demo import draw_demo_set
from safedist.tasks.reid.metrics import ReidScores
from safedist.tasks.reid.model import ReidModel
from safedist.tasks.reid.trainer import ReidTrainer

__all__ = ["ReidData", "ReidModel", "ReidScores", "ReidTrainer", "draw_demo_set"]
