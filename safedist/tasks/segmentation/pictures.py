"""Classes as a label map, and in colour."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from safedist.tasks._palette import class_colour

_COLUMNS, _COLUMN_WIDTH, _ROW_HEIGHT, _MOST_NAMED = 6, 180, 22, 300


def label_map(classes: np.ndarray) -> Image.Image:
    return Image.fromarray(classes.astype(np.uint8 if classes.max() < 256 else np.uint16))


def legend(class_names: Sequence[str]) -> Image.Image:
    names = class_names[:_MOST_NAMED]
    picture = Image.new("RGB", (_COLUMNS * _COLUMN_WIDTH, -(-len(names) // _COLUMNS) * _ROW_HEIGHT), "white")
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(13)
    for label, name in enumerate(names):
        left, top = label % _COLUMNS * _COLUMN_WIDTH, label // _COLUMNS * _ROW_HEIGHT
        pen.rectangle((left, top + 3, left + 24, top + _ROW_HEIGHT - 4), class_colour(label))
        pen.text((left + 30, top + 3), name[:20], "black", font)
    return picture


def overlay(image: Image.Image, classes: np.ndarray) -> Image.Image:
    """Ignored pixels, which are -1, take the last colour: black."""
    palette = np.array([*map(class_colour, range(classes.max() + 1)), (0, 0, 0)], np.uint8)
    return Image.blend(image, Image.fromarray(palette[classes]), 0.5)
