"""Telling the files that safedist wrote from those of a data set, wherever they are put."""

import re
from collections.abc import Iterable
from pathlib import Path

from PIL import Image, PngImagePlugin

_MARK = "written by safedist"
_PICTURE_NAME = re.compile(r"(train|val)-.*\.jpg|.*-(boxes|colour|matches|overlay)\.jpg|.*-(depth|fused|labels)\.png")
# Each of these files is written with the second beside it, or starts with the second.
_COMPANIONS = {"embeddings.npz": "matches.csv", "samples.csv": "report.html", "analysis.json": "report.html"}
_STARTS = {"matches.csv": (b"query,rank,match,similarity",), "detections.json": (b'[{"image_id"', b"[]")}


def save_picture(picture: Image.Image, path: Path) -> None:
    """With a mark inside the file, which stays when the file is moved. Its name must match `_PICTURE_NAME`."""
    if path.suffix == ".png":
        text = PngImagePlugin.PngInfo()
        text.add_text("Comment", _MARK)
        picture.save(path, pnginfo=text, icc_profile=None)
    else:
        picture.save(path, quality=92, comment=_MARK)


def own_outputs(files: Iterable[Path]) -> set[Path]:
    return set(filter(_is_output, files))


def _is_output(path: Path) -> bool:
    name = path.name
    if name in _COMPANIONS:
        return path.with_name(_COMPANIONS[name]).exists()
    if name in _STARTS:
        return _start_of(path).startswith(_STARTS[name])
    return bool(_PICTURE_NAME.fullmatch(name)) and _MARK.encode() in _start_of(path)


def _start_of(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(128)
    except OSError:
        return b""  # Its reader will say what is wrong.
