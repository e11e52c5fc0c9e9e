"""Decoding image files, whatever their mode, orientation or extension."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from PIL import ExifTags, Image, ImageFile

from safedist import SafedistError

MAX_PIXELS = 80_000_000
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
_QUARTER_TURNS = (5, 6, 7, 8)
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@contextmanager
def _opened(path: Path) -> Iterator[ImageFile.ImageFile]:
    too_large = f"{path} has more than {MAX_PIXELS:,} pixels, which is the limit. Scale it down or cut it into tiles."
    try:
        # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles it if it is turned.
        with open(path, "rb") as file, Image.open(file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise SafedistError(too_large)
            yield image
    except Image.DecompressionBombError:
        raise SafedistError(too_large) from None
    except Image.UnidentifiedImageError:
        raise SafedistError(f"cannot read the image {path}: its format is unknown. Replace or remove it.") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise SafedistError(f"cannot read the image {path}: {error}. Replace or remove it.") from None


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":
        return 1  # Pillow turns these itself.
    # PNG's own getexif decodes every pixel to look for a tag after them, where the standard allows none.
    return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)


def image_size(path: Path) -> tuple[int, int]:
    """The width and height of the upright image, from its header."""
    with _opened(path) as image:
        return (image.height, image.width) if _orientation(image) in _QUARTER_TURNS else image.size


def read_map(path: Path) -> Image.Image:
    """A depth or label map from an image, or from a NumPy file with one array."""
    if path.suffix.lower() not in (".npy", ".npz"):
        return read_raw(path)
    try:
        loaded = np.load(path, allow_pickle=False)
        arrays = [loaded] if isinstance(loaded, np.ndarray) else list(loaded.values())
    except (OSError, ValueError, EOFError, BadZipFile) as error:
        raise SafedistError(f"cannot read the array {path}: {error}. Replace or remove it.") from None
    if len(arrays) != 1 or (array := arrays[0].squeeze()).ndim != 2 or array.dtype.kind not in "biuf":
        found = ", ".join(f"{array.dtype} {list(array.shape)}" for array in arrays)
        raise SafedistError(f"{path} holds {found}. Save one array of numbers, of the image's height and width.")
    return Image.fromarray(
        array.astype(np.float32 if array.dtype.kind == "f" else np.uint8 if array.itemsize == 1 else np.int32)
    )


def read_raw(path: Path, least_side: int | None = None, top: float = 1.0) -> Image.Image:
    """The upright image in its own mode: for depth and label maps, whose values must not change."""
    with _opened(path) as image:
        if least_side:
            image.draft(None, (least_side, least_side))
        # Not ImageOps.exif_transpose, which also heeds tags that `image_size` cannot see without decoding.
        turn = _TO_UPRIGHT.get(_orientation(image))
        if top < 1 and turn is None and image.format == "PNG" and not image.info.get("interlace"):
            rows = min(math.ceil(top * image.height), image.height)
            image.tile = [tile._replace(extents=(0, 0, image.width, rows)) for tile in image.tile]
        return image.copy() if turn is None else image.transpose(turn)


def read_rgb(path: Path, least_side: int | None = None, top: float = 1.0) -> Image.Image:
    """The upright image as 8-bit RGB, with anything transparent on white.

    With `least_side`, a JPEG is decoded at a half, a quarter or an eighth of its size if both sides stay that long.
    With `top`, a PNG is decoded only as far down as that share of its rows, and the rest is black.
    """
    return as_rgb(read_raw(path, least_side, top), path)


def as_rgb(image: Image.Image, name: object = "a picture") -> Image.Image:
    if image.mode == "F":
        raise SafedistError(f"{name} has floating-point pixels, whose range is unknown. Save it with 8 or 16 bits.")
    if image.mode.startswith("I"):
        # Pillow clips 16-bit values at 255 where it should scale them.
        image = Image.fromarray((np.asarray(image) // 257).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def side_by_side(left: Image.Image, right: Image.Image) -> Image.Image:
    return Image.fromarray(np.hstack([np.asarray(left), np.asarray(right)]))
