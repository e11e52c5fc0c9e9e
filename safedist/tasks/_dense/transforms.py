"""Turning an image and its map into tensors, with one augmentation for both."""

from typing import Annotated, NamedTuple

import numpy as np
import torch
from PIL import Image
from pydantic import Field
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms import v2

from safedist import SafedistError
from safedist.tasks._colours import ColourJitter
from safedist.tasks._dense.rotation import turned
from safedist.tasks._images import IMAGENET_MEAN
from safedist.tasks._own_transform import Transform, checked, own_transform

_Side = Annotated[int, Field(ge=32)]
Size = tuple[_Side, _Side]
_LARGE = 2**19
_GREY = [round(255 * mean) for mean in IMAGENET_MEAN]


def network_input(image: Image.Image, size: Size | None) -> Tensor:
    """The 8-bit image at `size`, or at its own size."""
    return v2.functional.pil_to_tensor(image.resize(size[::-1], Image.Resampling.BILINEAR) if size else image)


def _zoomed(image: Image.Image, target: Tensor, size: Size, rows: range, columns: range) -> tuple[Tensor, Tensor]:
    """These rows and columns of the image and its map at `size`. The other pixels are never computed."""
    if image.size == size[::-1] == target.shape[::-1] == (len(columns), len(rows)):
        return v2.functional.pil_to_tensor(image), target
    across, down = image.width / size[1], image.height / size[0]
    box = (
        columns.start * across,
        rows.start * down,
        min(columns.stop * across, image.width),
        min(rows.stop * down, image.height),
    )
    pixels = v2.functional.pil_to_tensor(image.resize((len(columns), len(rows)), Image.Resampling.BILINEAR, box))
    nearest_rows, nearest_columns = map(_nearest, target.shape, size, (rows, columns))
    return pixels, torch.from_numpy(target.numpy().take(nearest_rows, 0).take(nearest_columns, 1))


def _nearest(old: int, new: int, places: range) -> np.ndarray:
    """The old pixel under the centre of each new one, rounded as torch's "nearest-exact" does."""
    centres = np.arange(places.start, places.stop, dtype=np.float32) + np.float32(0.5)
    return (centres * (np.float32(old) / np.float32(new))).astype(np.intp).clip(max=old - 1)


class Zoom(NamedTuple):
    size: Size
    window: tuple[range, range] | None = None
    """The rows and columns to keep, where they are chosen before the image is scaled."""

    def top_share(self, height: int) -> float:
        """How far down an image of this height is needed. Scaling reads a little beyond the window."""
        return (self.window[0].stop + 1) / self.size[0] + 2 / height if self.window else 1.0


class Augmentation:
    """Zooms, turns, crops and flips an image with its map, changes the image's colours, then calls `transform`.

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
        transform: Transform | None = None,
    ) -> None:
        window = train_size or size
        if window is None:
            raise SafedistError("data.size and data.train_size are both null, but a batch needs one size. Set either.")
        if not 0 < zoom[0] <= zoom[1]:
            raise SafedistError(
                f"data.zoom is {list(zoom)}. Give the least and the greatest factor, as in [0.75, 1.5]."
            )
        self.size, self.window, self.zoom = size, window, zoom
        fill = {tv_tensors.Image: _GREY, tv_tensors.Mask: blank}
        self.rotation, self.blank = rotation, blank
        self.crop = v2.RandomCrop(window, pad_if_needed=True, fill=fill)
        self.flip = v2.RandomHorizontalFlip(0.5 if flip else 0.0)
        self.colours = ColourJitter(colour_jitter)
        self.transform = own_transform(transform, blank)

    def draw_zoom(self, height: int, width: int) -> Zoom:
        height, width = self.size or (height, width)
        zoom = torch.empty(()).uniform_(*self.zoom).item()
        size = max(round(height * zoom), 1), max(round(width * zoom), 1)
        if self.rotation or size[0] * size[1] < _LARGE or size[0] < self.window[0] or size[1] < self.window[1]:
            return Zoom(size)
        # Most of a large image would be scaled for nothing, so the window is chosen first.
        place = self.crop.make_params([torch.empty(3, *size, device="meta")])
        top, left = place["top"], place["left"]
        return Zoom(size, (range(top, top + self.window[0]), range(left, left + self.window[1])))

    def __call__(self, image: Image.Image, target: Tensor, zoom: Zoom | None = None) -> tuple[Tensor, Tensor]:
        size, window = zoom or self.draw_zoom(image.height, image.width)
        pixels, moved = _zoomed(image, target, size, *(window or map(range, size)))
        if self.rotation:
            degrees = torch.empty(()).uniform_(-self.rotation, self.rotation).item()
            pixels, moved = turned(pixels, moved, degrees, _GREY, self.blank)
        both = tv_tensors.Image(pixels), tv_tensors.Mask(moved)
        pixels, moved = self.flip(*(both if window else self.crop(*both)))
        pixels = self.colours(pixels.as_subclass(Tensor))
        if self.transform:
            pixels, moved = self.transform.pair(pixels, moved)
        return pixels, checked(moved, self.window, "a map").to(target.dtype)
