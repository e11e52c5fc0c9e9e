"""Reading rows of boxes: CSV files with a row for each, or a text file for each image with columns that are named."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from safedist import SafedistError
from safedist.tasks._folders.cells import filled
from safedist.tasks._folders.class_tables import find_class_table, object_classes
from safedist.tasks._folders.inventory import Inventory
from safedist.tasks._folders.lists import Listing, cut_paths
from safedist.tasks._folders.names import terms
from safedist.tasks._folders.notes import brief, some
from safedist.tasks._images import image_size
from safedist.tasks.detection.records import Box, Reading, Record, Splits, around, checked_name, checked_size, numbers

# Each meaning with its spellings, the likeliest first.
_COLUMNS = {
    "image": "filename imagepath imgpath filepath imagename imgname imagefile image img file path frame "
    "imageid imgid id",
    "class": "classname labelname categoryname class label category name type species classid labelid categoryid",
    "xmin": "xmin minx x0 left xtl",
    "ymin": "ymin miny y0 top ytl",
    "xmax": "xmax maxx right xbr",
    "ymax": "ymax maxy bottom ybr",
    "x": "bboxx boxx x",
    "y": "bboxy boxy y",
    "cx": "xcenter xcentre centerx centrex cx xc",
    "cy": "ycenter ycentre centery centrey cy yc",
    "w": "bboxwidth boxwidth bboxw w width",
    "h": "bboxheight boxheight bboxh h height",
    "imagewidth": "imagewidth imgwidth",
    "imageheight": "imageheight imgheight",
    "bbox": "bbox",
    "score": "score",
    "crowd": "iscrowd isgroupof",
    "difficult": "difficult",
    **{f"{axis}{number}": f"{axis}{number}" for axis in "xy" for number in "1234"},
}
_FORMS = (
    ("x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4"),
    ("xmin", "ymin", "xmax", "ymax"),
    ("x1", "y1", "x2", "y2"),
    ("xmin", "ymin", "x1", "y1"),
    ("cx", "cy", "w", "h"),
    ("xmin", "ymin", "w", "h"),
    ("x1", "y1", "w", "h"),
    ("x", "y", "w", "h"),
    ("bbox",),
)
_EXAMPLE = "as in data.columns=[image,xmin,ymin,xmax,ymax,class]"
_ONLY_CLASS = "object"


class _Row(NamedTuple):
    fields: dict[str, str]
    form: tuple[str, ...]
    place: str


def _positions(header: Sequence[str]) -> dict[str, int]:
    spelt = ["".join(terms(name)) for name in header]
    found = {
        meaning: [spelt.index(one) for one in names.split() if one in spelt] for meaning, names in _COLUMNS.items()
    }
    return {meaning: positions[0] for meaning, positions in found.items() if positions}


def _form(positions: dict[str, int]) -> tuple[str, ...]:
    return next((form for form in _FORMS if positions.keys() >= set(form)), ())


def table_files(inventory: Inventory) -> list[Path]:
    """CSV files that have the columns of a box, or an image and four numbers on their first row."""

    def has_boxes(path: Path) -> bool:
        table = Listing(path, path.stem)
        rows = list(map(table.cells, table.first_lines[:5]))
        counts = [
            sum(bool(re.fullmatch(r"-?[\d.]+", cell)) for cell in row) for row in rows if cut_paths(",".join(row))[0]
        ]
        return any(_form(_positions(row)) for row in rows) or max(counts, default=0) >= 4

    return [
        path for path in inventory.files(".csv", ".tsv") if "submission" not in terms(path.stem) and has_boxes(path)
    ]


def read_tables(reading: Reading, files: list[Path]) -> Splits:
    inventory, rows = reading.inventory, defaultdict[Path, list[_Row]](list)
    sources: dict[Path, Path] = {}
    for path in files:
        near, found = f"{inventory.folder_of(path)}/{path.stem}", dict[str, Path]()
        own = defaultdict[Path, list[_Row]](list)
        for row in _rows(path, reading.columns):
            name = row.fields.get("image") or (path.stem if inventory.has_stem(path.stem) else None)
            if name is None:
                raise SafedistError(f"{row.place} names no image. Give it one, or name the columns, {_EXAMPLE}.")
            if name not in found:
                found[name] = inventory.image(name, near, row.place)
            own[found[name]].append(row)
        for image, listed in own.items():
            # A table of all the boxes often lies beside those of its splits.
            if image in sources and [row.fields for row in listed] != [row.fields for row in rows[image]]:
                raise SafedistError(f"{sources[image]} and {path} give {image} different boxes. Remove one of them.")
            sources[image], rows[image] = path, listed
    if not rows:
        raise SafedistError(f"{some(files) or inventory.root} has no rows of boxes. Export the labels again.")
    boxes = {image: [row for row in listed if _is_object(row, inventory)] for image, listed in rows.items()}
    every = [row for listed in boxes.values() for row in listed]
    if len({"class" in row.fields for row in every}) > 1:
        place = next(row.place for row in every if "class" not in row.fields)
        raise SafedistError(f"{place} has no column of classes, as the other files have. Add one.")
    names, labels = _classes(reading, {_class_of(row) for row in every})
    are_shares = all(abs(value) <= 1.5 for row in every for value in _numbers(row))

    def record(image: Path) -> Record:
        listed = boxes.get(image, [])
        size = checked_size(image, *_stated_size(listed[0]), listed[0].place) if listed else image_size(image)
        scale = size * 2 if are_shares else (1, 1, 1, 1)
        corners = [[value * side for value, side in zip(_corners(row), scale, strict=True)] for row in listed]
        return reading.record(
            image, size, [_box(row, own, labels[_class_of(row)]) for row, own in zip(listed, corners, strict=True)]
        )

    if are_shares and any(row.form[0] in ("x", "bbox") for row in every):
        raise SafedistError(
            f"{every[0].place}: x and y are shares of the image, and could be a box's centre or its corner. "
            "Name the columns with data.columns: cx and cy for a centre, xmin and ymin for a corner."
        )
    return reading.splits(rows, names, record)


def _box(row: _Row, corners: list[float], label: int) -> Box:
    crowd, difficult = (row.fields.get(flag, "").lower() in ("1", "1.0", "true") for flag in ("crowd", "difficult"))
    return Box(corners, label, row.place, crowd or difficult, difficult=difficult and not crowd)


def _rows(path: Path, columns: Sequence[str] | None) -> Iterator[_Row]:
    table = Listing(path, path.stem)
    lines = table.lines
    headers = [index for index, (_, line) in enumerate(lines[:5]) if _form(_positions(table.cells(line)))]
    if not lines or not (headers or columns):
        if lines:
            raise SafedistError(f"{path} has no row of column names. Add one, or name them in order, {_EXAMPLE}.")
        return
    header_line = lines[headers[0] if headers else -1][1]
    positions = _positions(columns or table.cells(header_line))
    if not (form := _form(positions)):
        raise SafedistError(
            f"data.columns is {list(columns or ())}, which holds no box. Name xmin, ymin, xmax and ymax; or x, y, w "
            "and h; or cx, cy, w and h; and any other column `_`."
        )
    for number, line in lines[headers[0] + 1 :] if headers else lines:
        if line == header_line and headers:
            continue
        row = list(map(filled, table.cells(line)))
        fields = {meaning: row[position] if position < len(row) else "" for meaning, position in positions.items()}
        yield _Row(fields, form, f"{path}, line {number}")


def _is_object(row: _Row, inventory: Inventory) -> bool:
    """A row without numbers only lists its image, and one with a score of 0 marks a region to pass over."""
    if not any(row.fields[meaning].strip("[] ") for meaning in row.form):
        return False
    if row.fields.get("score") in ("0", "0.0"):
        inventory.notes.leave_out("rows with a score of 0", [row.place])
        return False
    return True


def _class_of(row: _Row) -> str:
    if not (name := checked_name(row.fields.get("class", _ONLY_CLASS), row.place)):
        raise SafedistError(f"{row.place} has no class. Give it one, or remove it.")
    return name


def _classes(reading: Reading, used: set[str]) -> tuple[list[str], dict[str, int]]:
    """The names of the classes, and the class of each value in the column, which may be a number."""
    if not all(name.isdecimal() for name in used):
        names = object_classes(reading.inventory, reading.class_file, used)
        return names, {name: names.index(name) for name in used}
    table = find_class_table(reading.inventory, reading.class_file)
    if table is None:
        names = sorted(used, key=int)
        return names, {name: names.index(name) for name in used}
    values = [index if row.value is None else row.value for index, row in enumerate(table.rows)]
    starts_unknown = table.rows[0].value is None and "0" not in used and not table.rows[0].is_background
    if starts_unknown or not {int(name) for name in used} <= set(values):
        raise SafedistError(
            f"the boxes have the class numbers {some(sorted(map(int, used)), 20)}, and {table.path} does not tell "
            f"which is which. Put each number before its name, as in `1 {table.rows[0].name}`."
        )
    return [row.name for row in table.rows], {name: values.index(int(name)) for name in used}


def _numbers(row: _Row) -> list[float]:
    written = [row.fields[meaning] for meaning in row.form]
    values = numbers(
        re.split(r"[\s,;]+", written[0].strip("[]() ")) if len(written) == 1 else written,
        row.place,
        ", ".join(row.form),
    )
    if len(values) not in (4, 8) or (len(written) == 1 and len(values) != 4):
        raise SafedistError(f"{row.place}: bbox is {brief(written[0])}. Write [x, y, width, height], or remove this.")
    return values


def _corners(row: _Row) -> list[float]:
    values = _numbers(row)
    if len(values) == 8:
        return around(values)
    if row.form[-1] not in ("h", "bbox"):
        return values
    x, y, width, height = values
    left, top = (x - width / 2, y - height / 2) if row.form[0] == "cx" else (x, y)
    return [left, top, left + width, top + height]


def _stated_size(row: _Row) -> tuple[str | None, str | None]:
    """`width` and `height` are the image's wherever the box does not need them."""
    width, height = ("imagewidth", "imageheight") if "w" in row.form or "imagewidth" in row.fields else ("w", "h")
    return row.fields.get(width), row.fields.get(height)
