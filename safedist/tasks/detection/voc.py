"""Reading Pascal VOC: an XML file for each image."""

import re
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from xml.etree import ElementTree

from safedist import SafedistError
from safedist.tasks._folders.class_tables import class_name, object_classes
from safedist.tasks.detection.records import (
    Box,
    Reading,
    Record,
    Splits,
    around,
    checked_name,
    checked_size,
    numbers,
    read_xml,
)

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def read_voc(reading: Reading, files: list[Path]) -> Splits:
    inventory = reading.inventory
    trees = {path: tree for path in files if (tree := read_xml(path)).tag == "annotation"}
    # Files are renamed more often than the <filename> inside them is corrected.
    labels = inventory.pair(
        (path, path.stem if inventory.has_stem(path.stem) else _text(tree, "filename") or path.stem)
        for path, tree in trees.items()
    )
    used = {checked_name(_text(item, "name"), path) for path, tree in trees.items() for item in tree.findall("object")}
    names = object_classes(inventory, reading.class_file, used - {""})

    def record(image: Path) -> Record:
        path = labels.get(image)
        tree = trees[path] if path else ElementTree.Element("annotation")
        size = checked_size(image, _text(tree, "size/width"), _text(tree, "size/height"), str(path))
        objects = enumerate(tree.findall("object"), start=1)
        return reading.record(image, size, [_box(item, names, f"{path}, object {n}") for n, item in objects])

    return reading.splits(labels, names, record, "XML file")


def _text(element: ElementTree.Element, path: str) -> str:
    return element.findtext(path, "").strip()


def _box(item: ElementTree.Element, names: list[str], place: str) -> Box:
    name = class_name(_text(item, "name"))
    if not name:
        raise SafedistError(f"{place} has no <name>. Give it its class, or remove it.")
    corners = _corners(item, place)
    difficult = _text(item, "difficult").lower() in ("1", "1.0", "true")
    return Box(corners, names.index(name), place, crowd=difficult, difficult=difficult)


def _corners(item: ElementTree.Element, place: str) -> list[float]:
    def read(tags: Sequence[str]) -> list[float]:
        return numbers([_text(item, f"bndbox/{tag}") for tag in tags], place, ", ".join(tags))

    if item.find("bndbox/xmin") is None:
        for tags in (("x", "y", "w", "h"), ("x", "y", "width", "height")):
            if item.find(f"bndbox/{tags[2]}") is not None:
                left, top, width, height = read(tags)
                return [left, top, left + width, top + height]
        points = [element for element in item.findall("polygon//*") if re.fullmatch(r"[xy]\d*", element.tag)]
        by_axis = [[element.text for element in points if element.tag[0] == axis] for axis in "xy"]
        if points and len(by_axis[0]) == len(by_axis[1]):
            return around(numbers(chain(*zip(*by_axis, strict=True)), place, "the polygon"))
    return read(_CORNERS)
