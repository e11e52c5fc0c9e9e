"""The file that names a set's classes, perhaps with the value or colour of each."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from safedist import SafedistError
from safedist.tasks._files import composed, read_lines, read_text
from safedist.tasks._folders.cells import cells, filled, separator_of
from safedist.tasks._folders.inventory import Inventory
from safedist.tasks._folders.lists import Listing, cut_paths
from safedist.tasks._folders.names import terms
from safedist.tasks._folders.notes import brief
from safedist.tasks._warnings import warn_about

AUTO = "auto"
LONGEST_NAME = 500
Colour = tuple[int, int, int]
_SUBJECTS = {"class", "classes", "label", "labels", "name", "names", "category", "categories", "palette", "legend"}
_SUBJECTS |= {"codes", "color", "colors", "colour", "colours", "object", "objects"}
_QUALIFIERS = {"map", "mapping", "list", "dict", "info", "id", "ids", "idx", "index", "to", "table", "seg", "darknet"}
_QUALIFIERS |= {"obj", "mask", "rgb", "definitions"}
_GENERAL_NAMES = ("data", "dataset", "config", "meta", "notes")
_NAME_COLUMNS = ("name", "classname", "classnames", "labelname", "readable", "title", "class", "label", "category")
_VALUE_COLUMNS = (
    "pixelvalue",
    "value",
    "id",
    "idx",
    "index",
    "classid",
    "labelid",
    "categoryid",
    "pixel",
    "grey",
    "gray",
)
_COLOUR_COLUMNS = ("color", "colour", "rgb", "colorrgb", "rgbvalues", "hex")
_SHARE_COLUMNS = ("ratio", "share", "frequency")
_RGB = r"[(\[]?\s*(?P<r>\d{1,3})[\s,;]+(?P<g>\d{1,3})[\s,;]+(?P<b>\d{1,3})\s*[)\]]?"
_VALUE, _NAME, _GAP = r"(?P<value>-?\d{1,9})", r"(?P<name>.*?[^\W\d].*?)", r"[\s:,;=]+"
_ROWS = [
    re.compile(row)
    for row in (
        f"{_VALUE}{_GAP}{_NAME}{_GAP}{_RGB}",
        f"{_VALUE}{_GAP}{_RGB}{_GAP}{_NAME}",
        f"{_NAME}{_GAP}{_RGB}(:.*)?",
        f"{_RGB}{_GAP}{_NAME}",
        f"{_VALUE}{_GAP}{_NAME}",
        f"{_NAME}{_GAP}{_VALUE}",
    )
]


class ClassRow(NamedTuple):
    name: str
    value: int | None = None
    colour: Colour | None = None
    share: float = 0.0

    @property
    def is_background(self) -> bool:
        return self.name.strip("_").lower() in ("background", "bg")

    @property
    def is_ignored(self) -> bool:
        return self.name.lower() in ("__ignore__", "_ignore_") or (self.value or 0) < 0


class ClassTable(NamedTuple):
    path: Path
    rows: list[ClassRow]


def class_name(value: Any) -> str:
    """One spelling for names that look alike, with their spaces and accents typed in another way."""
    return " ".join(composed(str(value)).split())


def find_class_table(inventory: Inventory, setting: str | None, *, colours: bool = False) -> ClassTable | None:
    """The table that `data.class_file` names, or the likeliest. With `colours`, the likeliest that has them."""
    if setting is None:
        return None
    if setting != AUTO:
        path = inventory.root / Path(setting).expanduser()
        if not (rows := _read(path)):
            raise SafedistError(f"data.class_file: {path} names no classes. Put the name of a class on each line.")
        return _checked(ClassTable(path, rows))
    found = [ClassTable(path, _read(path)) for path in _candidates(inventory)]
    tables = [table for table in found if table.rows and not _is_about_images(table, inventory)]
    unread = [table.path for table in found if not table.rows and not _is_general(table.path)]
    inventory.notes.leave_out("tables of classes that cannot be read", unread, warn=not tables)

    def rank(table: ClassTable) -> tuple[bool, bool, int, bool]:
        name, lacks_colours = table.path.name.lower(), table.rows[-1].colour is None
        is_usual = name in ("classes.txt", "labels.txt") or name.endswith(".names")
        return colours and lacks_colours, not is_usual, len(table.path.parts), name != "classes.txt"

    first = min(map(rank, tables), default=None)
    best = [table for table in tables if rank(table) == first]
    for other in best[1:]:
        if _object_names(other) != _object_names(best[0]):
            raise SafedistError(
                f"{best[0].path} and {other.path} list different classes. "
                f"Choose one, as in data.class_file={inventory.name_of(other.path)}."
            )
    return _checked(best[0]) if best else None


def _object_names(table: ClassTable) -> list[str]:
    return [row.name for row in table.rows if not row.is_background and not row.is_ignored]


def object_classes(inventory: Inventory, setting: str | None, used: set[str]) -> list[str]:
    """For labels that give names: in the order of the set's table if that has them all, or else sorted."""
    # A slip of the shift key makes a new class.
    spellings = Counter(name.casefold() for name in used)
    alike = sorted(name for name in used if spellings[name.casefold()] > 1)
    warn_about("these names differ only in case, and are taken as different classes", alike)
    table = find_class_table(inventory, setting)
    if table is None:
        return sorted(used)
    names = [row.name for row in table.rows if row.name in used or not (row.is_background or row.is_ignored)]
    if missing := sorted(used - set(names)):
        if setting != AUTO:
            raise SafedistError(f"data.class_file: {table.path} lacks the class {brief(missing[0])!r}. Add it.")
        inventory.notes.leave_out(f"class lists that lack {brief(missing[0])!r}", [table.path], warn=True)
        return sorted(used)
    return names


def _candidates(inventory: Inventory) -> list[Path]:
    def is_named_so(path: Path) -> bool:
        own = {term for term in terms(path.stem) if not term.isdecimal()}
        return bool(own & _SUBJECTS) and own <= _SUBJECTS | _QUALIFIERS

    texts = [
        path
        for path in inventory.files(".txt", ".csv", ".tsv", ".json", ".yaml", ".yml")
        if not inventory.has_stem(path.stem)
    ]
    named = [path for path in texts if is_named_so(path) or _is_general(path)]
    return named + inventory.files(".names", ".labels", ".pbtxt")


def _is_general(path: Path) -> bool:
    """A file of settings, which may have the classes among them."""
    return path.suffix.lower() in (".json", ".yaml") and path.stem.lower().partition("_")[0] in _GENERAL_NAMES


def _is_about_images(table: ClassTable, inventory: Inventory) -> bool:
    """Such as labels.csv with a row for each box."""
    if table.path.suffix.lower() in (".json", ".yaml", ".yml"):
        return False
    listing = Listing(table.path, table.path.stem)
    lines = listing.first_lines[:5]
    firsts = [row[0] for row in map(listing.cells, lines) if len(row) > 1]
    return any(cut_paths(line)[0] for line in lines) or any(
        len(first) > 3 and inventory.has_stem(first) for first in firsts
    )


def _checked(table: ClassTable) -> ClassTable:
    for what in ("name", "value"):
        counts = Counter(getattr(row, what) for row in table.rows)
        if repeated := [item for item, count in counts.items() if count > 1 and item is not None]:
            raise SafedistError(
                f"{table.path} lists {brief(repr(repeated[0]))} twice. Give each class a {what} of its own, "
                "or set data.class_file=null."
            )
    return table


def _read(path: Path) -> list[ClassRow]:
    suffix = path.suffix.lower()
    if suffix in (".json", ".yaml", ".yml"):
        return _from_settings(path)
    if suffix == ".pbtxt":
        items = (dict(re.findall(r"""(\w+)\s*:\s*["']?([^"'\n,]*)""", item)) for item in read_text(path).split("}"))
        return [
            _from_fields(item | {"name": item.get("display_name", item["name"])}) for item in items if "name" in item
        ]
    # A set of characters may have the classes `#` and `,`.
    lines = [line for _, line in read_lines(path) if not re.match(r"#.*\w\w", line)]
    if suffix in (".csv", ".tsv"):
        lines = [line.rstrip(",;") for line in lines if line.strip(",;")]
        if lines and _lacks_names(lines):
            return []
    if len(lines) == 1 and len(names := cells(lines[0], ",")) > 1 and not any(map(str.isdecimal, names)):
        lines = names
    if any(len(line) > 10 * LONGEST_NAME for line in lines):
        return []
    return _from_columns(lines, suffix) or _from_lines(lines)


def _lacks_names(lines: list[str]) -> bool:
    """Column names above bare numbers, or above nothing, must not be taken for classes."""
    header = set(map(_column, cells(lines[0], separator_of(lines[:1]))))
    return not header.isdisjoint(_VALUE_COLUMNS) and all(map(str.isdecimal, lines[1:]))


def _column(name: str) -> str:
    return "".join(terms(name))


def _from_columns(lines: list[str], suffix: str) -> list[ClassRow]:
    for start, line in enumerate(lines[:3]):
        separator = separator_of(lines[start : start + 20])
        header = [_column(cell) for cell in cells(line, separator)]
        known = set(header) & {*_VALUE_COLUMNS, *_COLOUR_COLUMNS, "r", "red"}
        if set(header) & set(_NAME_COLUMNS) and (known or suffix == ".csv"):
            rows = [dict(zip(header, map(filled, cells(row, separator)), strict=False)) for row in lines[start + 1 :]]
            return [row for row in map(_from_fields, rows) if row.name]
    return []


def _from_fields(fields: dict[str, Any]) -> ClassRow:
    def first(columns: tuple[str, ...]) -> Any:
        return next((fields[column] for column in columns if fields.get(column) not in (None, "")), "")

    channels = [first(names) for names in (("r", "red"), ("g", "green"), ("b", "blue"))]
    value = re.fullmatch(r"(-?\d{1,9})([.,]0*)?", str(first(_VALUE_COLUMNS)).strip())
    share = re.fullmatch(r"[01]?[.,]\d+", str(first(_SHARE_COLUMNS)))
    return ClassRow(
        class_name(first(_NAME_COLUMNS)),
        int(value[1]) if value else None,
        _colour(first(_COLOUR_COLUMNS) or channels),
        float(share[0].replace(",", ".")) if share else 0.0,
    )


def _colour(written: Any) -> Colour | None:
    text = " ".join(map(str, written)) if isinstance(written, list) else str(written).strip()
    if found := re.fullmatch(r"#?([0-9a-fA-F]{6})", text):
        red, green, blue = bytes.fromhex(found[1])
        return red, green, blue
    found = re.fullmatch(_RGB, re.sub(r"\.0+\b", "", text))
    return (int(found["r"]), int(found["g"]), int(found["b"])) if found else None


def _from_lines(lines: list[str]) -> list[ClassRow]:
    # The patterns take a time that grows with the square of a line's length.
    for pattern in _ROWS if all(len(line) <= LONGEST_NAME for line in lines) else ():
        matches = [found.groupdict() for line in lines if (found := pattern.fullmatch(line.replace('"', "")))]
        rows = [_from_fields(fields) for fields in matches]
        values = sorted(row.value for row in rows if row.value is not None)
        # `20 km` and `limit 30` are names, unless the numbers count the classes.
        counts = not values or 0 in values or values == list(range(1, len(rows) + 1))
        if rows and len(rows) == len(lines) and counts and len({row.name for row in rows}) == len(rows):
            return rows
    # Several columns of which none is understood are no list of names.
    return [] if all(line.count("\t") > 1 for line in lines) else [ClassRow(class_name(line)) for line in lines]


def _from_settings(path: Path) -> list[ClassRow]:
    try:
        text = read_text(path)
        content = json.loads(text) if path.suffix.lower() == ".json" else yaml.load(text, yaml.BaseLoader)
    except (ValueError, yaml.YAMLError, RecursionError):
        return []
    keys = ("names", "classes", "labels", "categories", "id2label")
    inner = next((content[key] for key in keys if key in content), None) if isinstance(content, dict) else None
    if inner is None and _SUBJECTS.isdisjoint(terms(path.stem)):
        return []
    content = content if inner is None else inner
    if isinstance(content, dict):
        rows = [_from_item(str(key), item) for key, item in content.items()]
        return rows if all(row.name and (row.value is not None or row.colour) for row in rows) else []
    items = (
        [item if isinstance(item, dict) else {"name": item} for item in content] if isinstance(content, list) else []
    )
    rows = [_from_fields({_column(key): value for key, value in item.items()}) for item in items]
    return rows if all(row.name and not cut_paths(row.name)[0] for row in rows) else []


def _from_item(key: str, item: Any) -> ClassRow:
    """`"1": "cat"`, `"cat": 1` or `"cat": [255, 0, 0]`."""
    if key.isdecimal():
        return _from_fields({"id": key} | (item if isinstance(item, dict) else {"name": item}))
    return _from_fields({"name": key} | (item if isinstance(item, dict) else {"id": item, "color": item}))
