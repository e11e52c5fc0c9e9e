"""Sample predictions, made small enough to embed in the report."""

import base64
import io
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from PIL import Image

_MOST_PICTURES = 12
_HALF_PAGE, _WHOLE_PAGE = (550, 550), (1100, 550)


class Thumbnail(NamedTuple):
    name: str
    uri: str
    width: int
    height: int


def thumbnails(folder: Path) -> list[Thumbnail]:
    files = sorted(path for path in folder.rglob("*") if not path.name.startswith("."))
    # Beside JPEGs, the PNGs are maps of labels or depths, for programs to read.
    pictures = [path for path in files if path.suffix.lower() in (".jpg", ".jpeg")]
    pictures = pictures or [path for path in files if path.suffix.lower() == ".png"]
    return list(islice(filter(None, (_thumbnail(path, folder) for path in pictures)), _MOST_PICTURES))


def _thumbnail(path: Path, folder: Path) -> Thumbnail | None:
    stream = io.BytesIO()
    try:
        with Image.open(path) as image:
            if image.mode.startswith(("I", "F")):
                return None
            image.thumbnail(_WHOLE_PAGE if image.width > 2.5 * image.height else _HALF_PAGE)
            image.convert("RGB").save(stream, "JPEG", quality=82)
    except (OSError, ValueError, Image.DecompressionBombError):
        return None
    uri = f"data:image/jpeg;base64,{base64.b64encode(stream.getvalue()).decode()}"
    return Thumbnail(str(path.relative_to(folder)), uri, *image.size)
