"""The input of an exported model: float images from 0 to 1."""

from collections.abc import Sequence

import torch
from torch import Tensor


def preprocessing(
    size: Sequence[int], resize: str, interpolation: str = "bilinear", **more: object
) -> dict[str, object]:
    """How to make the exported file's input from a picture. Normalisation is inside the file."""
    fixed = {"channels": ["red", "green", "blue"], "layout": "NCHW", "range": [0, 1]}
    return {"size": [int(side) for side in size], "resize": resize, "interpolation": interpolation} | fixed | more


def example_images(size: Sequence[int], channels: int = 3) -> Tensor:
    return torch.rand(3, channels, *size, generator=torch.Generator().manual_seed(0))
