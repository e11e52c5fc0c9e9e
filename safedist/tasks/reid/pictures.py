"""A row of images with captions."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw

from safedist.tasks._images import read_rgb

_TILE_HEIGHT, _FRAME, _CAPTION = 128, 4, 16


def draw_row(tiles: Sequence[tuple[Path | Image.Image, str, str]], size: Sequence[int]) -> Image.Image:
    """Each image in a frame of its colour, above its caption."""
    width = max(_TILE_HEIGHT * size[1] // size[0], 32)
    pitch, bottom = width + 3 * _FRAME, _TILE_HEIGHT + 2 * _FRAME
    picture = Image.new("RGB", (pitch * len(tiles) - _FRAME, bottom + _CAPTION), "white")
    pen = ImageDraw.Draw(picture)
    for column, (image, caption, colour) in enumerate(tiles):
        left = column * pitch
        pen.rectangle((left, 0, left + width + 2 * _FRAME - 1, bottom - 1), colour)
        tile = read_rgb(image) if isinstance(image, Path) else image
        picture.paste(tile.resize((width, _TILE_HEIGHT)), (left + _FRAME, _FRAME))
        pen.text((left + _FRAME, bottom + 2), caption, "black")
    return picture
