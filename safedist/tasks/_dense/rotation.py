"""Turning an image with its map: torchvision's values, from one grid where it makes one for each."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F


def turned(pixels: Tensor, target: Tensor, degrees: float, grey: Sequence[int], blank: int) -> tuple[Tensor, Tensor]:
    """Anticlockwise about the centre. Pixels from outside become `grey` in the image and `blank` in the map."""
    grid = _sources(target.shape[0], target.shape[1], -math.radians(degrees % 360))
    # A fourth channel of ones tells how much of each new pixel comes from inside.
    planes = torch.ones(1, 4, *target.shape, dtype=torch.float32)
    planes[0, :3] = pixels
    colours, inside = F.grid_sample(planes, grid, align_corners=False)[0].split([3, 1])
    fill = torch.tensor(grey, dtype=torch.float32).view(3, 1, 1)
    moved = F.grid_sample((target.float() - blank)[None, None], grid, "nearest", align_corners=False)[0, 0]
    return colours.sub_(fill).mul_(inside).add_(fill).round_().to(torch.uint8), moved.add_(blank).to(target.dtype)


def _sources(height: int, width: int, angle: float) -> Tensor:
    """For each new pixel, the place that it comes from, from -1 to 1."""
    places = torch.ones(height, width, 3, dtype=torch.float32)
    places[..., 0] = torch.arange(width) - (width - 1) / 2
    places[..., 1] = torch.arange(height)[:, None] - (height - 1) / 2
    turn = places.new_tensor([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)], [0, 0]])
    return places.view(1, -1, 3).bmm(turn[None] / places.new_tensor([width / 2, height / 2])).view(1, height, width, 2)
