"""Reading YOLO: a text file for each image, with a line for each object."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safedist import SafedistError
from safedist.tasks._files import read_lines
from safedist.tasks._folders.class_tables import AUTO, find_class_table
from safedist.tasks._folders.inventory import Inventory
from safedist.tasks._folders.notes import brief
from safedist.tasks._images import image_size
from safedist.tasks.detection.records import Box, Reading, Record, Splits, around, checked_name, numbers
from safedist.tasks.detection.yolo_settings import find_settings, own_split

_ROW = "`class x_centre y_centre width height`"
_MAX_CLASSES = 100_000
_OTHER_COLUMNS = "If the files are in pixels, name their columns, as in data.columns=[class,xmin,ymin,xmax,ymax]."


def looks_like_labels(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(re.match(rb"\W*\d+(\s+[\d.eE+-]*\.[\d.eE+-]*){4}", file.read(200)))


def label_files(inventory: Inventory) -> list[Path]:
    """Text files named after an image, and those that look like labels, whose image must then be missing."""
    return [path for path in inventory.files(".txt") if inventory.has_stem(path.stem) or looks_like_labels(path)]


def read_yolo(reading: Reading, files: list[Path]) -> Splits:
    inventory = reading.inventory
    labels = inventory.pair((path, path.stem) for path in files)
    settings_file, settings = find_settings(inventory)
    names = [
        checked_name(name, settings_file or inventory.root) or str(label)
        for label, name in enumerate(_names(reading, settings))
    ]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise SafedistError(
            f"the class list of {inventory.root} has {repeated[0]!r} twice. Give each class its own name."
        )
    rows = _Rows(names, "kpt_shape" in settings, reading.outlines)

    def record(image: Path) -> Record:
        size, path = image_size(image), labels.get(image)
        lines = [(number, line) for number, line in (read_lines(path) if path else []) if not line.startswith("#")]
        return reading.record(image, size, [rows.box(line, size, f"{path}, line {number}") for number, line in lines])

    own = own_split(reading, settings_file, settings, {image.parent for image in labels}) if settings_file else None
    images = reading.less_unlabelled(*own, labels, None) if own else reading.split(labels, names)
    train, val = (list(map(record, side)) for side in images)
    if rows.look_like_key_points and settings.get("task") not in ("segment", "obb"):
        raise SafedistError(
            f"the labels under {inventory.root} would be read as polygons, but each looks like a box with key points "
            "inside. Add `kpt_shape` to the set's YAML file if they are, or `task: segment` if they are polygons."
        )
    if not names:
        last = max((int(label) for item in train + val for label in item.labels), default=-1)
        names = [str(label) for label in range(last + 1)]
    return Splits(train, val, names, list(range(len(names))))


def _names(reading: Reading, settings: dict[str, Any]) -> list[str]:
    inventory = reading.inventory
    names = settings.get("names") if reading.class_file == AUTO else None
    if isinstance(names, list):
        return names
    if names is None:
        table = find_class_table(inventory, reading.class_file)
        # A table of colours was made for masks, where the background is a class.
        rows = (
            [row for row in table.rows if not (row.is_ignored or (row.is_background and row.colour))] if table else []
        )
        if all(row.value != 0 for row in rows):
            return [row.name for row in rows]
        names = {str(row.value): row.name for row in rows}
    for number in names:
        if not re.fullmatch(r"\d{1,9}", number) or int(number) >= _MAX_CLASSES:
            raise SafedistError(
                f"the class list of {inventory.root} has the number {brief(number)!r}. "
                f"Count from 0, below {_MAX_CLASSES:,}."
            )
    by_number = {int(number): name for number, name in names.items()}
    return [by_number.get(number, str(number)) for number in range(max(by_number, default=-1) + 1)]


@dataclass
class _Rows:
    """Reads lines of labels. A box with key points after it looks much like a polygon."""

    names: list[str]
    has_points: bool
    outlines: bool
    could_be_points: list[bool] = field(default_factory=list)
    could_be_small: list[bool] = field(default_factory=list)

    @property
    def look_like_key_points(self) -> bool:
        """A small polygon lies inside the box that its first four numbers spell too, but so does its second point."""
        count = len(self.could_be_points)
        return count > 10 and all(self.could_be_points) and 2 * sum(self.could_be_small) < count

    def box(self, line: str, size: tuple[int, int], place: str) -> Box:
        fields = [one.rstrip(",") for one in line.split()]
        if re.match(r"[^\W\d]", line):
            raise SafedistError(f"{place}: expected numbers for {_ROW}, but found {brief(line)!r}. {_OTHER_COLUMNS}")
        label, *shares = numbers(fields if len(fields) > 1 else line.split(","), place, _ROW)
        # The third number of a key point says whether it is in view, and no share of the image is 2.
        flags = shares[6::3] if len(shares) % 3 == 1 else []
        if (self.has_points or (2 in flags and set(flags) <= {0, 1, 2})) and len(shares) > 4:
            shares = shares[:4]
        # Tools round a little past the edge; pixels are far past it.
        if max(shares, default=0) > 1.5:
            raise SafedistError(f"{place}: {max(shares):g} is not a share of the image, as in {_ROW}. {_OTHER_COLUMNS}")
        if len(shares) != 4 and (len(shares) < 6 or len(shares) % 2):
            raise SafedistError(f"{place} has {len(shares) + 1} numbers. Write {_ROW}, or a class and a polygon.")
        count = len(self.names) or _MAX_CLASSES
        if not label.is_integer() or not 0 <= label < count:
            raise SafedistError(
                f"{place}: the class {label:g} is not a whole number from 0 to {count - 1}. "
                "Correct it, or add its name to classes.txt or data.yaml."
            )
        x, y, width, height = shares[:4]
        corners = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
        self.could_be_points.append(len(shares) > 4 and around(corners + shares[4:]) == corners)
        self.could_be_small.append(around(corners + shares[2:4]) == corners)
        points = [share * size[index % 2] for index, share in enumerate(shares if len(shares) > 4 else corners)]
        if len(shares) == 4:
            return Box(points, int(label), place)
        return Box(around(points), int(label), place, outline=[points] if self.outlines else None)
