"""Pictures as a caller has them: paths, PIL images or arrays."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from safedist import SafedistError
from safedist.tasks._images import as_rgb, read_raw


def open_rgb(item: Any) -> Image.Image:
    return as_rgb(open_raw(item), item if isinstance(item, str | os.PathLike) else "an input")


def open_raw(item: Any, *, may_be_grey: bool = False) -> Image.Image:
    """The upright picture in its own mode. With `may_be_grey`, an array may also have one channel of any depth."""
    if isinstance(item, str | os.PathLike):
        return read_raw(Path(item).expanduser())
    if isinstance(item, Image.Image) and item.width and item.height:
        return ImageOps.exif_transpose(item) or item
    if isinstance(item, np.ndarray) and item.size:
        if item.dtype == np.uint8 and item.shape[2:] == (3,):
            return Image.fromarray(item)
        if may_be_grey and item.ndim == 2 and item.dtype in (np.uint8, np.uint16, np.float32):
            return Image.fromarray(item)
    found = f"{item.dtype} {list(item.shape)}" if hasattr(item, "dtype") else "empty" * isinstance(item, Image.Image)
    raise SafedistError(
        f"an input is of the type {type(item).__name__}{f' ({found})' if found else ''}. Give paths, PIL images, or "
        "NumPy arrays of uint8 with the shape [height, width, 3]."
    )
