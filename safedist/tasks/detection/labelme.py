"""Reading LabelMe: a JSON file of shapes for each image."""

import base64
import io
import math
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from PIL import Image

from safedist import SafedistError
from safedist.tasks._folders.class_tables import class_name, object_classes
from safedist.tasks._folders.inventory import Inventory
from safedist.tasks.detection.records import (
    Box,
    Reading,
    Record,
    Splits,
    around,
    checked_name,
    checked_size,
    ellipse,
    numbers,
    read_json,
    rectangle,
    run_lengths,
)

_WITHOUT_AREA = ("point", "points", "line", "linestrip")


def shape_files(inventory: Inventory) -> list[Path]:
    def has_shapes(path: Path) -> bool:
        with path.open("rb") as file:
            text = file.read(2**12)
            return b'"shapes"' in text or (inventory.has_stem(path.stem) and b'"shapes"' in text + file.read())

    return list(filter(has_shapes, inventory.files(".json")))


def read_labelme(reading: Reading, files: list[Path]) -> Splits:
    inventory, contents = reading.inventory, {path: _content(path) for path in files}
    labels = inventory.pair(
        (path, path.stem if inventory.has_stem(path.stem) else PureWindowsPath(content["image"] or path.stem).name)
        for path, content in contents.items()
    )
    shapes: dict[Path | None, list[tuple[str, dict[str, Any]]]] = {None: []}
    for path, content in contents.items():
        found = [(f"{path}, shape {number}", shape) for number, shape in enumerate(content["shapes"], start=1)]
        thin = [place for place, shape in found if shape.get("shape_type") in _WITHOUT_AREA]
        inventory.notes.leave_out("points and lines", thin)
        shapes[path] = [(place, shape) for place, shape in found if place not in thin]
    used = {checked_name(shape["label"], place) for found in shapes.values() for place, shape in found}
    names = object_classes(inventory, reading.class_file, used)

    def record(image: Path) -> Record:
        path = labels.get(image)
        width, height = contents[path]["size"] if path else (0, 0)
        size = checked_size(image, width, height, str(path))
        boxes = [_box(shape, names, size, place) for place, shape in shapes[path]]
        groups = [shape.get("group_id") for _, shape in shapes[path]]
        return reading.record(image, size, boxes if reading.outlines else _objects(boxes, groups))

    return reading.splits(labels, names, record, "JSON file")


def _objects(boxes: list[Box], groups: list[Any]) -> list[Box]:
    """Shapes of one class and one group are the parts of one object, as of a bench that someone stands before."""
    objects: dict[object, Box] = {}
    for number, (box, group) in enumerate(zip(boxes, groups, strict=True)):
        key = number if group in (None, "") else (box.label, str(group))
        first = objects.get(key, box)
        objects[key] = first._replace(corners=around([*first.corners, *box.corners]))
    return list(objects.values())


def _content(path: Path) -> dict[str, Any]:
    """Without the copy of the image that the file may hold."""
    content = read_json(path)
    shapes = content.get("shapes") if isinstance(content, dict) else None
    if not isinstance(shapes, list) or not all(isinstance(shape, dict) and shape.get("label") for shape in shapes):
        raise SafedistError(
            f"{path}: `shapes` is not a list of shapes that each have a label. Save it again in LabelMe."
        )
    size = content.get("imageWidth"), content.get("imageHeight")
    return {"shapes": shapes, "size": size, "image": str(content.get("imagePath") or "")}


def _box(shape: dict[str, Any], names: list[str], size: tuple[int, int], place: str) -> Box:
    kind, written = shape.get("shape_type") or "polygon", shape.get("points")
    if (
        not isinstance(written, list)
        or len(written) < 2
        or not all(isinstance(one, list) and len(one) == 2 for one in written)
    ):
        raise SafedistError(f"{place}: `points` is not a list of two or more [x, y]. Correct or remove it.")
    points = numbers((value for point in written for value in point), place, "points")
    label = names.index(class_name(shape["label"]))
    if kind == "mask":
        left, top = (round(value) for value in around(points)[:2])
        return Box(around(points), label, place, outline=run_lengths(_patch(shape, place), left, top, size))
    if kind == "circle":
        radius = math.dist(points[:2], points[2:4])
        points = ellipse(points[0], points[1], radius, radius)
    elif kind == "rectangle":
        points = rectangle(*around(points))
    return Box(around(points), label, place, outline=[points])


def _patch(shape: dict[str, Any], place: str) -> np.ndarray:
    try:
        return np.asarray(Image.open(io.BytesIO(base64.b64decode(shape.get("mask") or ""))).convert("L")) > 0
    except (OSError, TypeError, ValueError):
        raise SafedistError(f"{place}: `mask` is not an image in base64. Save the file again in LabelMe.") from None
