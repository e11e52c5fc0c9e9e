"""A colour for each class."""

import colorsys

_GOLDEN_RATIO = 0.618034


def class_colour(index: int) -> tuple[int, int, int]:
    """Neighbouring indices get distant hues, however many classes there are."""
    saturation, value = ((0.85, 1.0), (0.9, 0.7), (0.5, 0.95))[index % 3]
    red, green, blue = colorsys.hsv_to_rgb((0.58 + index * _GOLDEN_RATIO) % 1, saturation, value)
    return round(255 * red), round(255 * green), round(255 * blue)
