"""Reading COCO: a JSON file for each split."""

import math
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from safedist import SafedistError
from safedist.tasks._folders.inventory import Inventory
from safedist.tasks._folders.names import kinds_in, words
from safedist.tasks._folders.notes import brief
from safedist.tasks._folders.splits import EVERYTHING, choose_paths, split_images
from safedist.tasks._warnings import warn_about
from safedist.tasks.detection.records import (
    Box,
    Reading,
    Record,
    Splits,
    around,
    checked_name,
    checked_size,
    numbers,
    read_json,
    rectangle,
    turned,
)

# COCO's own download holds these beside the boxes.
_OTHER_TASKS = frozenset({"captions", "keypoints", "stuff", "panoptic", "densepose"})
# An outline needs no box.
_EVERYWHERE = (0, 0, math.inf, math.inf)


def annotation_files(inventory: Inventory) -> list[Path]:
    files = [path for path in inventory.files(".json") if not _OTHER_TASKS.intersection(words(path.stem))]
    return [path for path in files if not path.stem.startswith("image_info") and not inventory.has_stem(path.stem)]


def read_coco(reading: Reading, files: list[Path]) -> Splits:
    inventory, rule = reading.inventory, reading.rule
    # Classes are matched by name, since a tool may number them anew in each file that it exports.
    category_ids: dict[str, int] = {}
    train, val = _choose_files(reading, files)
    records = _read(train, reading, category_ids)
    if val:
        known = len(category_ids)
        train_records, val_records = records, _read(val, reading, category_ids)
        warn_about(f"{val} has categories that {train} lacks", list(category_ids)[known:])
        inventory.notes.split = f"{inventory.name_of(train)} for training, {inventory.name_of(val)} for validation"
    elif rule.val is None and (rule.train or "train" in kinds_in(train.stem)) and len(files) > 1:
        train_records, val_records = rule.hold_out(records, inventory)
    else:
        train_records, val_records = _split_one_file(reading, records, list(category_ids))
    return Splits(train_records, val_records, list(category_ids), list(category_ids.values()))


def _choose_files(reading: Reading, files: list[Path]) -> tuple[Path, Path | None]:
    inventory, rule = reading.inventory, reading.rule
    by_name = {inventory.name_of(path): path for path in files}
    # Where names tell nothing, this passes over JSON of other kinds, such as earlier detections.
    likely = [name for name, path in by_name.items() if mentions(path, b'"annotations"')] or list(by_name)
    if len(likely) == 1 and not any(kinds_in(name) - {"test"} for name in by_name if name not in likely):
        return by_name[likely[0]], None
    train, val, unused = choose_paths(by_name, replace(rule, train=None) if rule.train == EVERYTHING else rule)
    train = train or [name for name in likely if name not in val + unused]
    if not train and not unused:
        train, val = val, []
    if not train:
        raise SafedistError(
            f"data.root: {inventory.root} has COCO files only for {val[0]} and {unused[0]}, which are held out. "
            f"Add the training file, or name one with {rule.keys[0]}."
        )
    if not rule.val and val and "test" in kinds_in(val[0]) and not mentions(by_name[val[0]], b'"category_id"'):
        unused, val = unused + val, []
    inventory.notes.leave_out("COCO files of other splits", [name for name in likely if name not in train + val])
    train_file = _only([by_name[name] for name in train], rule.keys[0])
    return train_file, _only([by_name[name] for name in val], rule.keys[1]) if val and rule.validates else None


def mentions(path: Path, text: bytes) -> bool:
    return text in path.read_bytes()


def _split_one_file(reading: Reading, records: list[Record], names: list[str]) -> tuple[list[Record], list[Record]]:
    """By the lists or folders of its images, as for the other formats."""
    inventory, by_image = reading.inventory, defaultdict(list)
    for record in records:
        by_image[record.image].append(record)
    train, val = split_images(inventory, lambda: list(by_image), reading.rule, class_names=names)
    inventory.notes.leave_out(
        "listed images that the COCO file lacks", [one for one in train + val if one not in by_image], warn=True
    )
    return [one for image in train for one in by_image[image]], [one for image in val for one in by_image[image]]


def _only(files: list[Path], key: str) -> Path:
    if len(files) > 1:
        name = files[0].stem if files[0].stem != files[1].stem else files[0].parent.name
        raise SafedistError(f"{files[0]} and {files[1]} could both hold the labels. Name one, as in {key}={name}.")
    return files[0]


def _read(path: Path, reading: Reading, category_ids: dict[str, int]) -> list[Record]:
    inventory, content = reading.inventory, read_json(path)
    labels = _labels(_entries(content, "categories", ("id", "name"), path), category_ids, path)
    images = _entries(content, "images", ("id", "file_name"), path)
    boxes: dict[int | str, list[Box]] = {_id(image["id"]): [] for image in images}
    _refuse_repeated_ids(images, "images", path)

    shape = "segmentation" if reading.outlines else "bbox"
    for index, item in enumerate(_entries(content, "annotations", ("image_id", "category_id", shape), path)):
        place = f"{path}, annotation {brief(item.get('id', f'at index {index}'))}"
        for key, known in (("image_id", boxes), ("category_id", labels)):
            if _id(item[key]) not in known:
                raise SafedistError(
                    f"{place}: the file does not list the {key} {brief(item[key])}. Add it, or remove this."
                )
        crowd = item.get("iscrowd") in (1, "1", "true")
        corners, outline = (_EVERYWHERE, item[shape]) if reading.outlines else (_corners(item, place), None)
        box = Box(corners, labels[_id(item["category_id"])], place, crowd, outline, area=_area(item.get("area")))
        boxes[_id(item["image_id"])].append(box)

    records = []
    # pycocotools settles equal scores by image id.
    for image in sorted(images, key=lambda image: _order(image["id"])):
        place = f"{path}, image {brief(image['id'])}"
        file = inventory.image(str(image["file_name"]), inventory.name_of(path), place)
        size = checked_size(file, image.get("width"), image.get("height"), place)
        records.append(reading.record(file, size, boxes[_id(image["id"])]))
    return records


def _corners(item: dict[str, Any], place: str) -> tuple[float, ...]:
    bbox, attributes = item["bbox"], item.get("attributes")
    if not isinstance(bbox, list) or len(bbox) != 4:
        raise SafedistError(f"{place}: bbox is {brief(repr(bbox))}. Write [x, y, width, height], or remove this.")
    x, y, width, height = numbers(bbox, place, "bbox")
    corners = x, y, x + width, y + height
    # CVAT writes a turned box as it lay before the turn. The box of an outline is around that outline already.
    if isinstance(attributes, dict) and attributes.get("rotation") and not item.get("segmentation"):
        return tuple(around(turned(rectangle(*corners), *numbers([attributes["rotation"]], place, "rotation"))))
    return corners


def _area(stated: Any) -> float:
    """Tools that know no area write 0, or leave it out."""
    return float(stated) if isinstance(stated, int | float) and 0 < stated < 1e10 else math.nan


def _entries(content: Any, key: str, fields: tuple[str, ...], path: Path) -> list[dict[str, Any]]:
    entries = content.get(key) if isinstance(content, dict) else None
    if not isinstance(entries, list):
        raise SafedistError(f"{path} has no list {key!r}. A COCO file has images, annotations and categories.")
    for index, entry in enumerate(entries):
        for field in fields:
            if not isinstance(entry, dict) or entry.get(field) is None:
                raise SafedistError(f"{path}: {key}[{index}] has no {field!r}. Add it, or remove the entry.")
    return entries


def _labels(categories: list[dict[str, Any]], category_ids: dict[str, int], path: Path) -> dict[int | str, int]:
    """The class of each of this file's category ids. New names are added to `category_ids`."""
    _refuse_repeated_ids(categories, "categories", path)
    uses = Counter(checked_name(category["name"], path) for category in categories)
    labels = {}
    for category in sorted(categories, key=lambda category: _order(category["id"])):
        number, name = _id(category["id"]), checked_name(category["name"], path)
        if uses[name] > 1 or not name:
            name = f"{name} ({number})".strip()
        free = isinstance(number, int) and number not in category_ids.values()
        category_ids.setdefault(name, int(number) if free else max(category_ids.values(), default=0) + 1)
        labels[number] = list(category_ids).index(name)
    return labels


def _refuse_repeated_ids(entries: list[dict[str, Any]], key: str, path: Path) -> None:
    for repeated, count in Counter(_id(entry["id"]) for entry in entries).most_common(1):
        if count > 1:
            raise SafedistError(f"{path}: {count} {key} have the id {brief(repeated)}. Give each its own.")


def _id(value: Any) -> int | str:
    """7, 7.0 and "7" are one id."""
    text = str(value).strip().removesuffix(".0")
    return int(text) if text.isdecimal() and len(text) < 100 else text


def _order(value: Any) -> tuple[bool, int | str]:
    return isinstance(_id(value), str), _id(value)
