"""Re-identification: an embedding in which images of one person, vehicle or object lie close together."""

from typing import TYPE_CHECKING

from safedist.tasks._answers.imports import metrics_on_demand
from safedist.tasks.reid.data import ReidData
from safedist.tasks.reid.demo import draw_demo_set
from safedist.tasks.reid.model import ReidModel
from safedist.tasks.reid.trainer import ReidTrainer

if TYPE_CHECKING:
    from safedist.tasks.reid.metrics import ReidScores
else:
    __getattr__ = metrics_on_demand(__name__, "ReidScores")

__all__ = ["ReidData", "ReidModel", "ReidScores", "ReidTrainer", "draw_demo_set"]
