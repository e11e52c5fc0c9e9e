"""Reading COCO: a JSON file for each split."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from safedist import SafedistError
from safedist.tasks._files import read_text
from safedist.tasks._warnings import warn_about
from safedist.tasks.detection.inventory import Inventory, words
from safedist.tasks.detection.records import Box, Record, Splits, checked_size, class_name, make_record, numbers
from safedist.tasks.detection.splitting import SplitRule

# COCO's own download holds these beside the boxes.
_OTHER_TASKS = frozenset({"captions", "keypoints", "stuff", "panoptic", "densepose"})


def annotation_files(inventory: Inventory) -> list[Path]:
    files = [path for path in inventory.files(".json") if not _OTHER_TASKS.intersection(words(path.stem))]
    return [path for path in files if not path.stem.startswith("image_info") and not inventory.has_stem(path.stem)]


def read_coco(inventory: Inventory, rule: SplitRule, dropped: list[str]) -> Splits:
    files = annotation_files(inventory)
    train, val = rule.choose(files, lambda path: _describe(inventory, path))
    train = train or _likeliest([path for path in files if path not in val])
    if not train:
        train, val = val, []
    # Classes are matched by name, since a tool may number them anew in each file that it exports.
    category_ids: dict[str, int] = {}
    records = _read(_only(train, "train_split"), inventory, category_ids, dropped)
    if val:
        known = len(category_ids)
        train_records, val_records = records, _read(_only(val, "val_split"), inventory, category_ids, dropped)
        warn_about(f"{val[0]} has categories that {train[0]} lacks", list(category_ids)[known:])
    else:
        train_records, val_records = rule.hold_out(records)
    return Splits(train_records, val_records, list(category_ids), list(category_ids.values()))


def _likeliest(files: list[Path]) -> list[Path]:
    """Where names tell nothing, passes over JSON of other kinds, such as earlier detections."""
    return [path for path in files if b'"annotations"' in path.read_bytes()] or files


def _describe(inventory: Inventory, path: Path) -> str:
    return path.relative_to(inventory.root).as_posix()


def _only(files: list[Path], key: str) -> Path:
    if len(files) > 1:
        raise SafedistError(
            f"{files[0]} and {files[1]} could both hold the boxes. Name one, as in data.{key}={files[0].stem}."
        )
    return files[0]


def _read(path: Path, inventory: Inventory, category_ids: dict[str, int], dropped: list[str]) -> list[Record]:
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise SafedistError(f"cannot read {path} as JSON: {error}. Correct it, or export it again.") from None
    labels = _labels(_entries(content, "categories", ("id", "name"), path), category_ids, path)
    images = _entries(content, "images", ("id", "file_name"), path)
    boxes: dict[int | str, list[Box]] = {_id(image["id"]): [] for image in images}
    _refuse_repeated_ids(images, "images", path)

    for index, item in enumerate(_entries(content, "annotations", ("image_id", "category_id", "bbox"), path)):
        place = f"{path}, annotation {item.get('id', f'at index {index}')}"
        for key, known in (("image_id", boxes), ("category_id", labels)):
            if _id(item[key]) not in known:
                raise SafedistError(f"{place}: the file does not list the {key} {item[key]}. Add it, or remove this.")
        if not isinstance(item["bbox"], list) or len(item["bbox"]) != 4:
            raise SafedistError(f"{place}: bbox is {item['bbox']!r}. Write [x, y, width, height], or remove this.")
        x, y, width, height = numbers(item["bbox"], place, "bbox")
        crowd = item.get("iscrowd") in (1, "1", "true")
        boxes[_id(item["image_id"])].append(
            Box((x, y, x + width, y + height), labels[_id(item["category_id"])], place, crowd)
        )

    records = []
    # pycocotools settles equal scores by image id.
    for image in sorted(images, key=lambda image: _order(image["id"])):
        place = f"{path}, image {image['id']}"
        file = inventory.image(str(image["file_name"]), _describe(inventory, path), place)
        size = checked_size(file, image.get("width"), image.get("height"), place)
        records.append(make_record(file, size, boxes[_id(image["id"])], dropped))
    return records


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
    uses = Counter(class_name(category["name"]) for category in categories)
    labels = {}
    for category in sorted(categories, key=lambda category: _order(category["id"])):
        number, name = _id(category["id"]), class_name(category["name"])
        if uses[name] > 1 or not name:
            name = f"{name} ({number})".strip()
        free = isinstance(number, int) and number not in category_ids.values()
        category_ids.setdefault(name, int(number) if free else max(category_ids.values(), default=0) + 1)
        labels[number] = list(category_ids).index(name)
    return labels


def _refuse_repeated_ids(entries: list[dict[str, Any]], key: str, path: Path) -> None:
    for repeated, count in Counter(_id(entry["id"]) for entry in entries).most_common(1):
        if count > 1:
            raise SafedistError(f"{path}: {count} {key} have the id {repeated}. Give each its own.")


def _id(value: Any) -> int | str:
    """7, 7.0 and "7" are one id."""
    text = str(value).strip().removesuffix(".0")
    return int(text) if text.isdecimal() else text


def _order(value: Any) -> tuple[bool, int | str]:
    return isinstance(_id(value), str), _id(value)
