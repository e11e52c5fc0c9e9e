"""The worst maps of a validation set, beside their truth."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from safedist.tasks._answers.analysis import Sample, in_a_row, panel_size

Estimate = Callable[[list[tuple[Tensor, Sequence[int]]]], list[Tensor]]
Draw = Callable[[Image.Image, np.ndarray, np.ndarray], Sequence[Image.Image]]


def compared(
    samples: list[Sample], places: list[int], key: str, dataset: Any, estimate: Estimate, draw: Draw
) -> list[tuple[str, Image.Image]]:
    """For each place, the picture and the panels that `draw` makes of it, its truth and its estimate."""
    pictures = []
    # A trainer with several validation sets has no one data set to draw from.
    for place in places if dataset is not None else ():
        pixels, truth = dataset[place]
        width, height = panel_size(*truth.shape)
        truth = F.interpolate(truth[None, None].float(), (height, width), mode="nearest-exact")[0, 0].to(truth.dtype)
        picture, estimated = _shown(pixels).resize((width, height)), estimate([(pixels, (height, width))])[0].cpu()
        caption = f"{samples[place]['sample']}: {key} {samples[place][key]:.3f}"
        pictures.append((caption, in_a_row(picture, *draw(picture, truth.numpy(), estimated.numpy()))))
    return pictures


def _shown(pixels: Tensor) -> Image.Image:
    if pixels.is_floating_point():
        pixels = 255 * (pixels - pixels.min()) / (pixels.max() - pixels.min()).clamp(min=1e-6)
    return Image.fromarray(pixels.byte().permute(1, 2, 0).numpy())
