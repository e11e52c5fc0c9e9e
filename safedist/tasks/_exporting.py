"""The input of an exported model: float images from 0 to 1."""

from collections.abc import Sequence

import torch
from torch import Tensor

from safedist.tasks._images import IMAGENET_MEAN, IMAGENET_STD


def example_images(size: Sequence[int], channels: int = 3) -> Tensor:
    return torch.rand(3, channels, *size, generator=torch.Generator().manual_seed(0))


def normalised(images: Tensor) -> Tensor:
    mean, std = (images.new_tensor(values).view(3, 1, 1) for values in (IMAGENET_MEAN, IMAGENET_STD))
    return (images - mean) / std
