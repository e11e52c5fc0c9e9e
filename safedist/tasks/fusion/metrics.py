"""Detection scores, and how much of its two sources a fused image keeps."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torchmetrics.utilities import dim_zero_cat

from safedist.tasks.detection.heads import Boxes
from safedist.tasks.detection.metrics import DetectionScores
from safedist.tasks.fusion.losses import ssim

_LEVELS = 256
QUALITIES = ("ssim", "entropy", "mutual_information")


class FusionScores(DetectionScores):
    """Adds the means over images of `ssim`, `entropy` and `mutual_information`. The last two are in bits.

    `update` also takes each fused image (height x width) and its sources (2 x height x width), from 0 to 1.
    """

    qualities: list[Tensor]

    def __init__(self, class_names: Sequence[str]) -> None:
        super().__init__(class_names)
        self.add_state("qualities", [], dist_reduce_fx="cat")

    def update(  # type: ignore[override]
        self, detections: Sequence[Boxes], targets: Sequence[Boxes], fused: Sequence[Tensor], sources: Sequence[Tensor]
    ) -> None:
        super().update(detections, targets)
        self.qualities.append(qualities_of(fused, sources))

    def compute(self) -> dict[str, Tensor]:
        means = dim_zero_cat(self.qualities).mean(dim=0)
        return super().compute() | dict(zip(QUALITIES, means, strict=True))


def qualities_of(fused: Sequence[Tensor], sources: Sequence[Tensor]) -> Tensor:
    """A row of `QUALITIES` for each image."""
    with torch.autocast(fused[0].device.type, enabled=False):
        return torch.stack([_quality(*images) for images in zip(fused, sources, strict=True)])


def _quality(fused: Tensor, sources: Tensor) -> Tensor:
    levels, *source_levels = (torch.cat([fused[None], sources]) * (_LEVELS - 1)).round().long()
    entropy = _entropy(levels)
    information = sum(entropy + _entropy(source) - _entropy(levels * _LEVELS + source) for source in source_levels)
    return torch.stack([ssim(fused[None, None], sources[None])[0].double(), entropy, torch.as_tensor(information)])


def _entropy(levels: Tensor) -> Tensor:
    shares = levels.flatten().bincount().double() / levels.numel()
    return torch.special.entr(shares).sum() / math.log(2)
