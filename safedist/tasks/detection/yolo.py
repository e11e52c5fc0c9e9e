"""Reading YOLO: a text file for each image, with a line for each object."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from safedist import SafedistError
from safedist.tasks._files import read_lines, read_text
from safedist.tasks._images import image_size
from safedist.tasks.detection.inventory import Inventory
from safedist.tasks.detection.records import Box, Record, Splits, class_name, make_record, numbers
from safedist.tasks.detection.splitting import SplitRule, split_images

_ROW = "`class x_centre y_centre width height`"
_MAX_CLASSES = 100_000


def label_files(inventory: Inventory) -> list[Path]:
    """Text files named after an image, and those that look like labels, whose image must then be missing."""

    def looks_like_labels(path: Path) -> bool:
        with path.open("rb") as file:
            return bool(re.match(rb"\W*\d+(\s+[\d.eE+-]*\.[\d.eE+-]*){4}", file.read(200)))

    return [path for path in inventory.files(".txt") if inventory.has_stem(path.stem) or looks_like_labels(path)]


def read_yolo(inventory: Inventory, rule: SplitRule, dropped: list[str]) -> Splits:
    labels = inventory.pair((path, path.stem) for path in label_files(inventory))
    settings = _settings(inventory)
    names = [class_name(name) or str(label) for label, name in enumerate(_names(inventory, settings))]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise SafedistError(
            f"the class list of {inventory.root} has {repeated[0]!r} twice. Give each class its own name."
        )

    def record(image: Path) -> Record:
        size, path = image_size(image), labels.get(image)
        lines = [(number, line) for number, line in (read_lines(path) if path else []) if not line.startswith("#")]
        boxes = [_box(line, size, names, f"{path}, line {number}") for number, line in lines]
        return make_record(image, size, boxes, dropped)

    rule = replace(
        rule, train=rule.train or _split_name(settings, "train"), val=rule.val or _split_name(settings, "val")
    )
    train, val = (list(map(record, images)) for images in split_images(inventory, labels, rule))
    if not names:
        last = max((int(label) for item in train + val for label in item.labels), default=-1)
        names = [str(label) for label in range(last + 1)]
    return Splits(train, val, names, list(range(len(names))))


def _settings(inventory: Inventory) -> dict[str, Any]:
    """What the data set's own YAML file says, if it has one."""
    for path in inventory.files(".yaml", ".yml"):
        if path.parent == inventory.root and "names" in (text := read_text(path)):
            try:
                # Only strings: a class may be called `no` or `007`.
                settings = yaml.load(text, yaml.BaseLoader)
            except (yaml.YAMLError, RecursionError) as error:
                raise SafedistError(f"cannot read {path} as YAML. Correct it:\n{error}") from None
            if isinstance(settings, dict) and isinstance(names := settings.get("names"), list | dict):
                if not all(isinstance(name, str) for name in (names.values() if isinstance(names, dict) else names)):
                    raise SafedistError(f"{path}: a class is not a plain name. Write `names: [cat, dog]`.")
                return settings
    return {}


def _split_name(settings: dict[str, Any], key: str) -> str | None:
    """The list or folder that the YAML file gives a split, unless it has the usual name or is the only one."""
    entry = settings.get(key)
    if not isinstance(entry, str) or settings.get("train") == settings.get("val"):
        return None
    parts = [part for part in PurePosixPath(entry.replace("\\", "/")).parts if part not in ("..", "images")]
    name = parts[-1].removesuffix(".txt") if parts else None
    return None if name in ("train", "val", "valid") else name


def _names(inventory: Inventory, settings: dict[str, Any]) -> list[str]:
    names = settings.get("names")
    if isinstance(names, list):
        return names
    if names is None:
        files = [path for path in inventory.files(".txt") if path.stem.lower() in ("classes", "labels")]
        files = sorted(files + inventory.files(".names"), key=lambda path: len(path.parts))
        lines = [line for _, line in read_lines(files[0])] if files else []
        numbered = [re.fullmatch(r"(\d+)[\s:,]+(.+)", line) for line in lines]
        names = {match[1]: match[2] for match in numbered if match}
        if len(names) < len(lines) or "0" not in names:
            return lines
    for number in names:
        if not re.fullmatch(r"\d{1,9}", number) or int(number) >= _MAX_CLASSES:
            raise SafedistError(
                f"the class list of {inventory.root} has the number {number!r}. Count from 0, below {_MAX_CLASSES:,}."
            )
    by_number = {int(number): name for number, name in names.items()}
    return [by_number.get(number, str(number)) for number in range(max(by_number, default=-1) + 1)]


def _box(line: str, size: tuple[int, int], names: list[str], place: str) -> Box:
    fields = [field.rstrip(",") for field in line.split()]
    label, *shares = numbers(fields if len(fields) > 1 else line.split(","), place, _ROW)
    if len(shares) == 4:
        x, y, width, height = shares
        corners = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    elif len(shares) >= 6 and len(shares) % 2 == 0:
        corners = [min(shares[::2]), min(shares[1::2]), max(shares[::2]), max(shares[1::2])]
    else:
        raise SafedistError(f"{place} has {len(shares) + 1} numbers. Write {_ROW}, or a class and a polygon.")
    # Tools round a little past the edge; pixels are far past it.
    if max(shares) > 1.5:
        raise SafedistError(f"{place}: {max(shares):g} is not a share of the image. Divide pixels by the image's size.")
    count = len(names) or _MAX_CLASSES
    if not label.is_integer() or not 0 <= label < count:
        raise SafedistError(
            f"{place}: the class {label:g} is not a whole number from 0 to {count - 1}. "
            "Correct it, or add its name to classes.txt or data.yaml."
        )
    return Box([corner * side for corner, side in zip(corners, size * 2, strict=True)], int(label), place)
