"""What every layout is read into: images with checked boxes."""

import json
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
from hotcoco import mask
from PIL import Image

from safedist import SafedistError
from safedist.tasks._files import read_text
from safedist.tasks._folders.class_tables import AUTO
from safedist.tasks._folders.inventory import Inventory
from safedist.tasks._folders.splits import SplitRule, split_images
from safedist.tasks._images import image_size
from safedist.tasks._warnings import warn_about

# As in COCO: polygons, each with its x and y in turn, or a dict of run lengths.
Outline = list[list[float]] | dict[str, Any]


class Box(NamedTuple):
    corners: Sequence[float]
    label: int
    place: str
    crowd: bool = False
    outline: Outline | None = None


@dataclass(frozen=True, slots=True)
class Record:
    """An image and its objects. Boxes are x1, y1, x2, y2 in the pixels of the upright image."""

    image: Path
    boxes: np.ndarray
    labels: np.ndarray
    crowds: np.ndarray
    outlines: tuple[Box, ...] = ()


@dataclass(frozen=True)
class Splits:
    """`category_ids` holds the number that the data set's own files give each class."""

    train: list[Record]
    val: list[Record]
    class_names: list[str]
    category_ids: list[int]


@dataclass
class Reading:
    """What a format's reader is given. With `outlines` it keeps the objects' shapes, for segmentation."""

    inventory: Inventory
    rule: SplitRule
    class_file: str | None = AUTO
    columns: Sequence[str] | None = None
    outlines: bool = False
    dropped: list[str] = field(default_factory=list)

    def record(self, image: Path, size: tuple[int, int], boxes: Iterable[Box]) -> Record:
        """Keeps the boxes that have an area inside the image, and notes the places of the others."""
        kept = []
        for box in boxes:
            left, top, right, bottom = box.corners
            if min(right, size[0]) > max(left, 0) and min(bottom, size[1]) > max(top, 0):
                kept.append(box)
            else:
                self.dropped.append(box.place)
        return Record(
            image,
            np.array([box.corners for box in kept], dtype=np.float64).reshape(-1, 4),
            np.array([box.label for box in kept], dtype=np.int64),
            np.array([box.crowd for box in kept], dtype=bool),
            tuple(kept) if self.outlines else (),
        )

    def split(self, labelled: Collection[Path], names: Collection[str]) -> tuple[list[Path], list[Path]]:
        """An image without labels shows no objects, but a folder of them is something else, such as earlier results."""

        def beside_labelled() -> list[Path]:
            folders, images = {image.parent for image in labelled}, self.inventory.images
            others = [image for image in images if image.parent not in folders]
            unlabelled = sorted({image.parent for image in others})
            warn_about("no image in these folders has a label file, so they are left out", unlabelled)
            self.inventory.notes.leave_out("images in folders without labels", others)
            return [image for image in images if image.parent in folders]

        return split_images(self.inventory, beside_labelled, self.rule, class_names=names)

    def splits(
        self, labelled: Collection[Path], names: list[str], record: Callable[[Path], Record], kind: str | None = None
    ) -> Splits:
        """For formats that give their classes by name. `kind` is the file that each image should have."""
        train, val = self.split(labelled, names)
        if kind:
            unlabelled = [image for image in train + val if image not in labelled]
            warn_about(f"these images have no {kind}, and are taken to show no objects", unlabelled)
        return numbered_from_one(list(map(record, train)), list(map(record, val)), names)


def numbered_from_one(train: list[Record], val: list[Record], names: list[str]) -> Splits:
    return Splits(train, val, names, list(range(1, len(names) + 1)))


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise SafedistError(f"cannot read {path} as JSON: {error}. Correct it, or export it again.") from None


def read_xml(path: Path) -> ElementTree.Element:
    """With tags in lower case, and without their namespaces."""
    try:
        tree = ElementTree.fromstring(path.read_bytes().lstrip())
    except (ElementTree.ParseError, OSError, LookupError, ValueError) as error:
        raise SafedistError(f"cannot read {path} as XML: {error}. Correct it, and save it as UTF-8.") from None
    for element in tree.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return tree


def around(points: Sequence[float]) -> list[float]:
    """The box around points that are given as x and y in turn."""
    return [min(points[::2]), min(points[1::2]), max(points[::2]), max(points[1::2])]


def rectangle(left: float, top: float, right: float, bottom: float) -> list[float]:
    return [left, top, right, top, right, bottom, left, bottom]


def ellipse(x: float, y: float, x_radius: float, y_radius: float) -> list[float]:
    angles = np.linspace(0, 2 * np.pi, 64, endpoint=False)
    return np.stack([x + x_radius * np.cos(angles), y + y_radius * np.sin(angles)], axis=1).ravel().tolist()


def run_lengths(patch: np.ndarray, left: int, top: int, size: tuple[int, int]) -> Outline:
    """A patch of true and false pixels at its place in the image."""
    whole = Image.new("1", size)
    whole.paste(Image.fromarray(patch), (left, top))
    return dict(mask.encode(np.asfortranarray(whole, np.uint8)))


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
