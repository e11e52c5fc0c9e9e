"""Turning an image and its map into tensors, with one augmentation for both."""

from typing import Annotated

import torch
from PIL import Image
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F
from torchvision import tv_tensors
from torchvision.transforms import v2

from safedist import SafedistError
from safedist.tasks._images import IMAGENET_MEAN, IMAGENET_STD

_Side = Annotated[int, Field(ge=32)]
Size = tuple[_Side, _Side]
_GREY = [round(255 * mean) for mean in IMAGENET_MEAN]


def network_input(image: Image.Image, size: Size | None) -> Tensor:
    """The normalised image at `size`, or at its own size."""
    return _normalised(_resized(image, size or (image.height, image.width)))


def _resized(image: Image.Image, size: Size) -> Tensor:
    return v2.functional.pil_to_tensor(image.resize((size[1], size[0]), Image.Resampling.BILINEAR))


def _normalised(pixels: Tensor) -> Tensor:
    return v2.functional.normalize(pixels / 255, list(IMAGENET_MEAN), list(IMAGENET_STD))


class Augmentation:
    """Zooms, turns, crops and flips an image with its map, then changes the image's colours.

    Values of the map are moved but never blended, and pixels from outside it become `blank`.
    """

    def __init__(
        self,
        size: Size | None,
        train_size: Size | None,
        zoom: tuple[float, float],
        rotation: float,
        flip: bool,
        colour_jitter: float,
        blank: int,
    ) -> None:
        window = train_size or size
        if window is None:
            raise SafedistError("data.size and data.train_size are both null, but a batch needs one size. Set either.")
        if not 0 < zoom[0] <= zoom[1]:
            raise SafedistError(
                f"data.zoom is {list(zoom)}. Give the least and the greatest factor, as in [0.75, 1.5]."
            )
        self.size, self.zoom = size, zoom
        fill = {tv_tensors.Image: _GREY, tv_tensors.Mask: blank}
        turn = [v2.RandomRotation(rotation, v2.InterpolationMode.BILINEAR, fill=fill)] if rotation else []
        self.steps = v2.Compose(
            [
                *turn,
                v2.RandomCrop(window, pad_if_needed=True, fill=fill),
                v2.RandomHorizontalFlip(0.5 if flip else 0.0),
                v2.ColorJitter(colour_jitter, colour_jitter, colour_jitter),
            ]
        )

    def __call__(self, image: Image.Image, target: Tensor) -> tuple[Tensor, Tensor]:
        height, width = self.size or (image.height, image.width)
        zoom = torch.empty(()).uniform_(*self.zoom).item()
        size = max(round(height * zoom), 1), max(round(width * zoom), 1)
        # Plain "nearest" would shift the map by half a pixel against the image.
        zoomed = F.interpolate(target[None, None].float(), size, mode="nearest-exact")[0, 0].to(target.dtype)
        pixels, zoomed = self.steps(tv_tensors.Image(_resized(image, size)), tv_tensors.Mask(zoomed))
        return _normalised(pixels.as_subclass(Tensor)), zoomed.as_subclass(Tensor)
