"""What every layout is read into: images with checked boxes."""

import math
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from safedist import SafedistError
from safedist.tasks._images import image_size


class Box(NamedTuple):
    corners: Sequence[float]
    label: int
    place: str
    crowd: bool = False


@dataclass(frozen=True, slots=True)
class Record:
    """An image and its objects. Boxes are x1, y1, x2, y2 in the pixels of the upright image."""

    image: Path
    boxes: np.ndarray
    labels: np.ndarray
    crowds: np.ndarray


@dataclass(frozen=True)
class Splits:
    """`category_ids` holds the number that the data set's own files give each class."""

    train: list[Record]
    val: list[Record]
    class_names: list[str]
    category_ids: list[int]


def class_name(value: Any) -> str:
    """One spelling for names that look alike, with their spaces and accents typed in another way."""
    return " ".join(unicodedata.normalize("NFC", str(value)).split())


def numbers(values: Iterable[Any], place: str, expected: str) -> list[float]:
    values = list(values)
    try:
        # No layout groups thousands, so a comma is the decimal mark of the labelling tool's locale.
        parsed = [float(value.replace(",", ".") if isinstance(value, str) else value) for value in values]
        if all(map(math.isfinite, parsed)):
            return parsed
    except (TypeError, ValueError):
        pass
    raise SafedistError(f"{place}: expected numbers for {expected}, but found {values}. Correct or remove it.")


def checked_size(image: Path, width: Any, height: Any, place: str) -> tuple[int, int]:
    """The image's width and height, which must be those that it was labelled at, where the labels give them."""
    size = image_size(image)
    stated = numbers([width or 0, height or 0], place, "the image's width and height")
    if all(stated) and tuple(stated) != size:
        turned = " (or remove its EXIF rotation, which the labelling tool ignored)" * (tuple(stated) == size[::-1])
        raise SafedistError(
            f"{place} gives the size {stated[0]:g}x{stated[1]:g}, but {image} is {size[0]}x{size[1]}, so the boxes "
            f"may not fit. Use the image that was labelled{turned}, or correct the size."
        )
    return size


def make_record(image: Path, size: tuple[int, int], boxes: Iterable[Box], dropped: list[str]) -> Record:
    """Keeps the boxes that have an area inside the image, and adds the places of the others to `dropped`."""
    kept = []
    for box in boxes:
        left, top, right, bottom = box.corners
        if min(right, size[0]) > max(left, 0) and min(bottom, size[1]) > max(top, 0):
            kept.append(box)
        else:
            dropped.append(box.place)
    return Record(
        image,
        np.array([box.corners for box in kept], dtype=np.float64).reshape(-1, 4),
        np.array([box.label for box in kept], dtype=np.int64),
        np.array([box.crowd for box in kept], dtype=bool),
    )
