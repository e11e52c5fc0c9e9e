"""The input of an exported model: float images from 0 to 1."""

from collections.abc import Sequence

import torch
from torch import Tensor


def example_images(size: Sequence[int], channels: int = 3) -> Tensor:
    return torch.rand(3, channels, *size, generator=torch.Generator().manual_seed(0))
