"""Reading "CVAT for images": XML files that each hold many images."""

import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from safedist import SafedistError
from safedist.tasks._folders.class_tables import class_name
from safedist.tasks._folders.inventory import Inventory
from safedist.tasks._folders.names import kind_of, kinds_of_paths
from safedist.tasks._folders.notes import brief
from safedist.tasks._folders.splits import split_images
from safedist.tasks.detection.records import (
    Box,
    Reading,
    Record,
    Splits,
    around,
    checked_name,
    checked_size,
    ellipse,
    numbered_from_one,
    numbers,
    read_xml,
    rectangle,
    run_lengths,
    turned,
)

_SHAPES = ("box", "polygon", "ellipse", "mask")


def export_files(inventory: Inventory) -> list[Path]:
    def is_export(path: Path) -> bool:
        with path.open("rb") as file:
            return bool(re.search(rb"<annotations[\s>]", file.read(500)))

    return [path for path in inventory.files(".xml") if not inventory.has_stem(path.stem) and is_export(path)]


def read_cvat(reading: Reading, files: list[Path]) -> Splits:
    inventory, trees = reading.inventory, {path: read_xml(path) for path in files}
    listed = [name.text for tree in trees.values() for name in tree.findall("meta//labels/label/name")]
    used = {
        checked_name(shape.get("label", ""), path)
        for path, tree in trees.items()
        for shape in tree.findall("image/*")
        if shape.tag in _SHAPES
    }
    names = list(dict.fromkeys([*map(class_name, listed), *sorted(used)]))
    records: dict[Path, Record] = {}
    subsets: dict[Path, str] = {}
    for path, tree in trees.items():
        if tree.find("track") is not None:
            raise SafedistError(f"{path} holds the tracks of a video. Export it again as 'CVAT for images'.")
        own_subset = tree.findtext("meta/task/subset") or tree.findtext("meta/job/subset") or ""
        for element in tree.findall("image"):
            place = f"{path}, image {brief(element.get('name'))}"
            subset = element.get("subset") or (own_subset if kind_of(own_subset) else path.stem)
            image = inventory.image(element.get("name", ""), f"{inventory.folder_of(path)}/{subset}", place)
            if image in records:
                raise SafedistError(f"{place}: {image} is labelled twice. Remove one of the two.")
            records[image], subsets[image] = _record(reading, image, element, names, place), subset

    has_subsets = any(kinds_of_paths(set(subsets.values())).values()) or reading.rule.val in subsets.values()
    folder_of = subsets.__getitem__ if has_subsets else None
    train, val = split_images(inventory, lambda: list(records), reading.rule, folder_of=folder_of, class_names=names)
    inventory.notes.leave_out(
        "listed images that the export lacks", [one for one in train + val if one not in records], warn=True
    )
    return numbered_from_one(
        [records[one] for one in train if one in records], [records[one] for one in val if one in records], names
    )


def _record(reading: Reading, image: Path, element: ElementTree.Element, names: list[str], place: str) -> Record:
    size, boxes = checked_size(image, element.get("width"), element.get("height"), place), []
    shapes = [(f"{place}, shape {number}", shape) for number, shape in enumerate(element, start=1)]
    # Later shapes are painted over earlier ones.
    for where, shape in sorted(shapes, key=lambda one: numbers([one[1].get("z_order", 0)], one[0], "z_order")):
        if shape.tag in _SHAPES:
            boxes.append(_box(shape, names.index(class_name(shape.get("label", ""))), size, where))
        elif shape.tag != "tag":
            reading.inventory.notes.leave_out("points and lines", [where])
    return reading.record(image, size, boxes)


def _box(shape: ElementTree.Element, label: int, size: tuple[int, int], place: str) -> Box:
    def read(*attributes: str) -> list[float]:
        return numbers(map(shape.get, attributes), place, ", ".join(attributes))

    if shape.tag == "mask":
        left, top, width, height = map(round, read("left", "top", "width", "height"))
        runs = np.array(numbers(shape.get("rle", "").split(","), place, "rle"), int)
        if runs.min() < 0 or runs.sum() != width * height or max(width - size[0], height - size[1]) > 1:
            raise SafedistError(f"{place}: the run lengths do not fill {width}x{height} pixels. Export it again.")
        patch = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(height, width)
        return Box([left, top, left + width, top + height], label, place, outline=run_lengths(patch, left, top, size))
    if shape.tag == "polygon":
        points = numbers(re.split("[,;]", shape.get("points", "")), place, "points")
        if len(points) % 2:
            raise SafedistError(f"{place}: a point has no y. Correct or remove it.")
    else:
        points = (
            rectangle(*read("xtl", "ytl", "xbr", "ybr"))
            if shape.tag == "box"
            else ellipse(*read("cx", "cy", "rx", "ry"))
        )
        points = turned(points, *read("rotation")) if shape.get("rotation") else points
    return Box(around(points), label, place, outline=[points])
