"""Detection with a transform, a backbone and a loss term of one's own. own_detection.yaml puts them in a recipe.

safedist launch examples/own_detection.yaml data.root=my-photos
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from safedist import Mean
from safedist.tasks.detection import DetectionTrainer


class Haze:
    """Blends a picture with white. It draws from torch's global generator, which safedist seeds for each sample."""

    def __init__(self, most: float) -> None:
        self.most = most

    def __call__(self, image: Tensor, target: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        share = self.most * torch.rand(())
        return (1 - share) * image / 255 + share, target


class SmallNet(nn.Module):
    """Gives feature maps from fine to coarse. The task finds their widths and strides by a trial."""

    def __init__(self, widths: tuple[int, ...] = (16, 32, 64, 96, 128)) -> None:
        super().__init__()
        self.stages = nn.ModuleList(
            nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())
            for inputs, outputs in pairwise((3, *widths))
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [images]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]


class QuietBackground(DetectionTrainer):
    """Adds a term that draws the finest features towards zero outside the boxes."""

    def compute_loss(self, batch: dict[str, Any]) -> dict[str, Any]:
        images, targets = batch["images"], batch["targets"]
        features = self.model.features(images)
        losses = self.model.detect(features, images.shape[-2:], targets)

        energy = features[0].float().square().mean(dim=1)
        ys, xs = (torch.arange(side, device=self.device) * self.model.strides[0] for side in energy.shape[-2:])
        # Each has the shape (images, boxes, 1, 1). The boxes that fill the batch up have no area.
        left, top, right, bottom = targets["boxes"][..., None, None].unbind(dim=2)
        outside = ~((left <= xs) & (xs < right) & (top <= ys[:, None]) & (ys[:, None] < bottom)).any(dim=1)
        # Images differ in their number of such places, and a Mean divides by that of the global batch.
        return losses | {"background": Mean((energy * outside).sum(), outside.sum())}
