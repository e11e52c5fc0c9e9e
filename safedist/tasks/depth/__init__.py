"""Metric depth from one colour image."""

from typing import TYPE_CHECKING

from safedist.tasks._answers.imports import metrics_on_demand
from safedist.tasks.depth.data import DepthData
from safedist.tasks.depth.model import DepthModel
from safedist.tasks.depth.trainer import DepthTrainer

if TYPE_CHECKING:
    from safedist.tasks.depth.metrics import DepthScores
else:
    __getattr__ = metrics_on_demand(__name__, "DepthScores")

__all__ = ["DepthData", "DepthModel", "DepthScores", "DepthTrainer"]
