"""Label maps painted from polygons and run lengths, which the readers of detection's formats give."""

from typing import Any, NamedTuple

import numpy as np
import torch
from hotcoco import mask
from PIL import Image
from torch import Tensor

from safedist import SafedistError
from safedist.tasks._folders.class_tables import ClassRow
from safedist.tasks._folders.notes import brief
from safedist.tasks._images import image_size, read_rgb
from safedist.tasks.detection.layouts import WITH_OUTLINES, Layout, formats_in, read_splits
from safedist.tasks.detection.records import Box, Reading, Record, numbers
from safedist.tasks.segmentation.labels import IGNORED


class Painter:
    """Gives an image and the class of each pixel. Later objects cover earlier ones, and the rest is class 0."""

    def __init__(self, classes: list[int]) -> None:
        self._classes = classes

    def __call__(self, record: Record) -> tuple[Image.Image, Tensor]:
        return read_rgb(record.image), torch.from_numpy(self.labels(record))

    def labels(self, record: Record) -> np.ndarray:
        width, height = image_size(record.image)
        labels = np.zeros((height, width), np.int16)
        for shape in record.outlines:
            labels[_pixels(shape, height, width)] = self._classes[shape.label]
        return labels


class Outlined(NamedTuple):
    train: list[Record]
    val: list[Record]
    names: list[str]
    painter: Painter


def read_outlines(reading: Reading, layout: Layout = "auto") -> Outlined | None:
    """None if the folder has no labels in a format that can hold outlines."""
    if not formats_in(reading.inventory, list(WITH_OUTLINES)):
        return None
    splits = read_splits(reading, layout, WITH_OUTLINES)
    for shape in (shape for record in splits.train + splits.val for shape in record.outlines):
        if not shape.outline:
            raise SafedistError(
                f"{shape.place} has a box but no outline, and segmentation needs polygons or masks. "
                "Outline it, or train a detection recipe on the boxes."
            )
    rows = list(map(ClassRow, splits.class_names))
    objects = [row.name for row in rows if not row.is_background and not row.is_ignored]
    classes = [IGNORED if row.is_ignored else 0 if row.is_background else objects.index(row.name) + 1 for row in rows]
    background = next((row.name for row in rows if row.is_background), "background")
    return Outlined(splits.train, splits.val, [background, *objects], Painter(classes))


def _pixels(shape: Box, height: int, width: int) -> np.ndarray:
    outline: Any = shape.outline
    try:
        if isinstance(outline, dict):
            if list(outline["size"]) != [height, width]:
                raise ValueError(f"its size is {outline['size']}, and the image's {[height, width]}")
            runs = mask.frPyObjects(outline, height, width) if isinstance(outline["counts"], list) else outline
            return np.asarray(mask.decode(runs), bool).reshape(height, width)
        listed = outline if isinstance(outline[0], list) else [outline]
        # Four numbers would be taken for a box.
        polygons = [numbers(polygon, shape.place, "a polygon") for polygon in listed if len(polygon) >= 6]
        # The time and memory of painting grow with the length of an edge, also outside the image.
        if any(abs(value) > 100 * max(height, width) for polygon in polygons for value in polygon):
            raise ValueError("a point lies far outside the image")
        if not polygons:
            return np.zeros((height, width), bool)
        return np.asarray(mask.decode(mask.merge(mask.frPyObjects(polygons, height, width))), bool)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise SafedistError(f"{shape.place}: cannot read the outline: {brief(error)}. Correct or remove it.") from None
