"""Decoding image files, whatever their mode, orientation or extension."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from safedist import SafedistError

MAX_PIXELS = 80_000_000
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
_QUARTER_TURNS = (5, 6, 7, 8)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    too_large = f"{path} has more than {MAX_PIXELS:,} pixels, which is the limit. Scale it down or cut it into tiles."
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise SafedistError(too_large)
            yield image
    except Image.DecompressionBombError:
        raise SafedistError(too_large) from None
    except (OSError, SyntaxError, ValueError) as error:
        raise SafedistError(f"cannot read the image {path}: {error}. Replace or remove it.") from None


def image_size(path: Path) -> tuple[int, int]:
    """The width and height of the upright image."""
    with _opened(path) as image:
        turned = image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
        return (image.height, image.width) if turned else image.size


def read_raw(path: Path) -> Image.Image:
    """The upright image in its own mode: for depth and label maps, whose values must not change."""
    with _opened(path) as image:
        return ImageOps.exif_transpose(image)


def read_rgb(path: Path) -> Image.Image:
    """The upright image as 8-bit RGB, with anything transparent on white."""
    image = read_raw(path)
    if image.mode.startswith("I"):
        # Pillow clips 16-bit values at 255 where it should scale them.
        image = Image.fromarray((np.asarray(image) // 257).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
