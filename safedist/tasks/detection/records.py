"""What every layout is read into: images with checked boxes."""

import cmath
import json
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import Any, Literal, NamedTuple
from xml.etree import ElementTree

import numpy as np
from hotcoco import mask
from PIL import Image

from safedist import SafedistError
from safedist.tasks._files import read_text
from safedist.tasks._folders.class_tables import AUTO, LONGEST_NAME, ClassRow, class_name
from safedist.tasks._folders.inventory import Inventory
from safedist.tasks._folders.notes import brief, some
from safedist.tasks._folders.splits import SplitRule, split_images
from safedist.tasks._images import image_size
from safedist.tasks._warnings import warn_about

# As in COCO: polygons, each with its x and y in turn, or a dict of run lengths.
Outline = list[list[float]] | dict[str, Any]
Unlabelled = Literal["background", "leave_out"]
_LARGEST_NUMBER = 2**31 - 1


class Box(NamedTuple):
    """A `crowd` does not train. One that is `difficult` is a single object, which is scored by Pascal VOC's rule."""

    corners: Sequence[float]
    label: int
    place: str
    crowd: bool = False
    outline: Outline | None = None
    difficult: bool = False
    area: float = math.nan
    """Of the object itself, where the labels give it. COCO sorts objects into sizes by this."""


@dataclass(frozen=True, slots=True)
class Record:
    """An image and its objects. Boxes are x1, y1, x2, y2 in the pixels of the upright image."""

    image: Path
    boxes: np.ndarray
    labels: np.ndarray
    crowds: np.ndarray
    difficult: np.ndarray
    areas: np.ndarray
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
    unlabelled: Unlabelled | None = None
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
            np.array([box.difficult for box in kept], dtype=bool),
            np.array([box.area for box in kept], dtype=np.float64),
            tuple(kept) if self.outlines else (),
        )

    def split(
        self, labelled: Collection[Path], names: Collection[str], kind: str | None = None
    ) -> tuple[list[Path], list[Path]]:
        """An image without labels shows no objects, but a folder of them is something else, such as earlier results."""

        def beside_labelled() -> list[Path]:
            folders, images = {image.parent for image in labelled}, self.inventory.images
            others = [image for image in images if image.parent not in folders]
            unlabelled = sorted({image.parent for image in others})
            warn_about("no image in these folders has a label file, so they are left out", unlabelled)
            self.inventory.notes.leave_out("images in folders without labels", others)
            return [image for image in images if image.parent in folders]

        train, val = split_images(self.inventory, beside_labelled, self.rule, class_names=names)
        return self.less_unlabelled(train, val, labelled, kind)

    def splits(
        self, labelled: Collection[Path], names: list[str], record: Callable[[Path], Record], kind: str | None = None
    ) -> Splits:
        """For formats that give their classes by name. `kind` is the file that each image should have."""
        train, val = self.split(labelled, names, kind)
        return numbered_from_one(list(map(record, train)), list(map(record, val)), names)

    def less_unlabelled(
        self, train: list[Path], val: list[Path], labelled: Collection[Path], kind: str | None
    ) -> tuple[list[Path], list[Path]]:
        """Where a tool writes a file of this `kind` even for an empty image, one without it may not be done yet."""
        lacking = [image for image in train + val if image not in labelled]
        if not lacking or self.unlabelled == "background" or not (kind or self.unlabelled):
            return train, val
        if self.unlabelled is None:
            raise SafedistError(
                f"data.root: {len(lacking):,} of the images have no {kind}: {some(lacking, 3)}. Set "
                "data.unlabelled=background if they show no objects, or data.unlabelled=leave_out if they are not "
                "labelled yet."
            )
        self.inventory.notes.leave_out("images without labels", lacking)
        return [image for image in train if image in labelled], [image for image in val if image in labelled]


def numbered_from_one(train: list[Record], val: list[Record], names: list[str]) -> Splits:
    return Splits(train, val, names, list(range(1, len(names) + 1)))


def without_ignored_classes(splits: Splits) -> Splits:
    """A box of a class such as `__ignore__` becomes a crowd of every other class: it neither trains nor scores."""
    kept = np.array([not ClassRow(name).is_ignored for name in splits.class_names], bool)
    if kept.all():
        return splits
    labels, count = kept.cumsum() - 1, int(kept.sum())

    def converted(record: Record) -> Record:
        own = kept[record.labels]
        regions = record.boxes[~own]
        marks = np.ones(len(regions) * count, bool)
        return Record(
            record.image,
            np.concatenate([record.boxes[own], regions.repeat(count, axis=0)]),
            np.concatenate([labels[record.labels[own]], np.tile(np.arange(count), len(regions))]),
            np.concatenate([record.crowds[own], marks]),
            np.concatenate([record.difficult[own], ~marks]),
            np.concatenate([record.areas[own], np.full(len(marks), np.nan)]),
        )

    train, val = (list(map(converted, side)) for side in (splits.train, splits.val))
    return Splits(train, val, list(compress(splits.class_names, kept)), list(compress(splits.category_ids, kept)))


def checked_name(value: Any, place: object) -> str:
    if len(name := class_name(value)) > LONGEST_NAME:
        raise SafedistError(f"{place}: the class {brief(name)} has over {LONGEST_NAME} characters. Shorten it.")
    return name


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


def turned(points: list[float], degrees: float) -> list[float]:
    """Clockwise around their centre, as CVAT turns a shape."""
    plane = np.array(points, float).view(complex)
    return ((plane - plane.mean()) * cmath.rect(1, math.radians(degrees)) + plane.mean()).view(float).tolist()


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
        if all(abs(number) <= _LARGEST_NUMBER for number in parsed):
            return parsed
    except (TypeError, ValueError, OverflowError):
        pass
    raise SafedistError(f"{place}: expected numbers for {expected}, but found {brief(values)}. Correct or remove it.")


def checked_size(image: Path, width: Any, height: Any, place: str) -> tuple[int, int]:
    """The image's width and height, which must be those that it was labelled at, where the labels give them."""
    size = image_size(image)
    stated = numbers([width or 0, height or 0], place, "the image's width and height")
    if all(stated) and tuple(stated) != size:
        rotated = " (or remove its EXIF rotation, which the labelling tool ignored)" * (tuple(stated) == size[::-1])
        raise SafedistError(
            f"{place} gives the size {stated[0]:g}x{stated[1]:g}, but {image} is {size[0]}x{size[1]}, so the boxes "
            f"may not fit. Use the image that was labelled{rotated}, or correct the size."
        )
    return size
