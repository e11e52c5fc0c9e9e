"""A case with each kind of batch norm."""

import math

from timm.layers import BatchNormAct2d
from torch import nn

from tests.training.cases import Case

NORMS = {
    "1d": (lambda: nn.BatchNorm1d(16), (16,)),
    "1d-sequence": (lambda: nn.BatchNorm1d(4), (4, 4)),
    "2d": (lambda: nn.BatchNorm2d(4), (4, 2, 2)),
    "2d-large": (lambda: nn.BatchNorm2d(2), (2, 8, 8)),
    "3d": (lambda: nn.BatchNorm3d(2), (2, 2, 2, 2)),
    "timm": (lambda: BatchNormAct2d(4, act_layer=nn.SiLU), (4, 2, 2)),
    "not-affine": (lambda: nn.BatchNorm2d(4, affine=False), (4, 2, 2)),
    "untracked": (lambda: nn.BatchNorm2d(4, track_running_stats=False), (4, 2, 2)),
    "cumulative": (lambda: nn.BatchNorm2d(4, momentum=None), (4, 2, 2)),
    "frozen": (lambda: nn.BatchNorm2d(4).eval(), (4, 2, 2)),
}


class Normed(Case):
    norm = "2d"

    def model(self):
        make, shape = NORMS[self.norm]
        width = math.prod(shape)
        return nn.Sequential(nn.Linear(4, width), nn.Unflatten(1, shape), make(), nn.Flatten(), nn.Linear(width, 4))
