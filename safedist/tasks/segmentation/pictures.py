"""Classes as a label map, and in colour."""

import numpy as np
from PIL import Image

from safedist.tasks._palette import class_colour


def label_map(classes: np.ndarray) -> Image.Image:
    return Image.fromarray(classes.astype(np.uint8 if classes.max() < 256 else np.uint16))


def overlay(image: Image.Image, classes: np.ndarray) -> Image.Image:
    """Ignored pixels, which are -1, take the last colour: black."""
    palette = np.array([*map(class_colour, range(classes.max() + 1)), (0, 0, 0)], np.uint8)
    return Image.blend(image, Image.fromarray(palette[classes]), 0.5)
