"""Metric depth from one colour image."""

from safedist.tasks.depth.data import DepthData
from safedist.tasks.depth.metrics import DepthScores
from safedist.tasks.depth.model import DepthModel
from safedist.tasks.depth.trainer import DepthTrainer

__all__ = ["DepthData", "DepthModel", "DepthScores", "DepthTrainer"]
