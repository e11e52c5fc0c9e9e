"""Putting an image on a canvas of fixed size.

Padding to the largest image of a batch would make a sample's loss depend on which samples share its rank.
"""

import math
import random
from dataclasses import dataclass, replace

import torch
from PIL import Image
from torch import Tensor
from torchvision.ops import box_area, clip_boxes_to_image
from torchvision.transforms.v2.functional import pil_to_tensor

PADDING = 114
_MIN_VISIBLE_SHARE = 0.25


@dataclass(frozen=True)
class Placement:
    """Sizes are (height, width). `offset` is (left, top), and is negative where the image is cropped."""

    original: tuple[int, int]
    scaled: tuple[int, int]
    canvas: tuple[int, int]
    offset: tuple[int, int] = (0, 0)
    flipped: bool = False

    @classmethod
    def fitted(cls, image: Image.Image, canvas: tuple[int, int], zoom: float = 1.0) -> "Placement":
        """As large as fits with its shape kept, in the top left corner."""
        scale = zoom * min(canvas[0] / image.height, canvas[1] / image.width)
        scaled = max(round(image.height * scale), 1), max(round(image.width * scale), 1)
        return cls((image.height, image.width), scaled, canvas)

    @classmethod
    def drawn(cls, image: Image.Image, canvas: tuple[int, int], zoom: tuple[float, float], flip: float) -> "Placement":
        """At a random scale and position, and perhaps mirrored."""
        fitted = cls.fitted(image, canvas, math.exp(random.uniform(*map(math.log, zoom))))
        return replace(fitted.in_tile(canvas), flipped=random.random() < flip)

    def in_tile(self, tile: tuple[int, int]) -> "Placement":
        """At the same scale, at a random position in a canvas of this size."""
        top, left = (round(random.random() * (room - side)) for room, side in zip(tile, self.scaled, strict=True))
        return replace(self, canvas=tile, offset=(left, top))

    def image(self, image: Image.Image) -> Tensor:
        canvas = Image.new(image.mode, self.canvas[::-1], (PADDING,) * len(image.getbands()))
        canvas.paste(image.resize(self.scaled[::-1], Image.Resampling.BILINEAR), self.offset)
        return pil_to_tensor(canvas.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if self.flipped else canvas)

    def boxes(self, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """The boxes on the canvas, and which of them still show enough to learn from."""
        moved = clip_boxes_to_image(boxes, self.original) * self._scale(boxes) + boxes.new_tensor(self.offset * 2)
        if self.flipped:
            moved[:, [0, 2]] = self.canvas[1] - moved[:, [2, 0]]
        clipped = clip_boxes_to_image(moved, self.canvas).float()
        return clipped, box_area(clipped) > _MIN_VISIBLE_SHARE * box_area(moved)

    def restore(self, found: dict[str, Tensor]) -> dict[str, Tensor]:
        """Detections on a fitted canvas in the original's pixels, without those that lie in the padding."""
        boxes = found["boxes"].double()
        boxes = clip_boxes_to_image(boxes / self._scale(boxes), self.original)
        inside = box_area(boxes) > 0
        return {key: value[inside] for key, value in (found | {"boxes": boxes}).items()}

    def _scale(self, like: Tensor) -> Tensor:
        scale = [self.scaled[1] / self.original[1], self.scaled[0] / self.original[0]]
        return torch.tensor(scale * 2, dtype=like.dtype, device=like.device)
