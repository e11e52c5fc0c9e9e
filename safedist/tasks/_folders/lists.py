"""List files: finding those that name a split, reading their lines, and finding the files that they name."""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, takewhile
from pathlib import Path

from safedist import SafedistError
from safedist.tasks._files import ARRAY_SUFFIXES, IMAGE_SUFFIXES, listed_path, read_lines, read_text
from safedist.tasks._folders.cells import Lines, cells, separator_of, whole_rows
from safedist.tasks._folders.inventory import LIST_SUFFIXES, UNREAD_SUFFIXES, Inventory, stem_key
from safedist.tasks._folders.names import HELD_OUT, is_split_word, kind_of, kinds_in, terms

QUERY_WORDS, GALLERY_WORDS = frozenset({"query", "queries", "probe", "probes"}), frozenset({"gallery"})
_ENDINGS = "|".join(sorted(IMAGE_SUFFIXES.union(ARRAY_SUFFIXES, UNREAD_SUFFIXES, {".avif", ".jp2", ".tga"})))
_PATH_END = re.compile(rf"""(?:{_ENDINGS.replace(".", r"[.]")})(?=["'\s,;]|$)""", re.IGNORECASE)
_EDGES = " \t,;\"'"
# Column names, such as `image,label`: a path would have a dot or a slash, and a row a number.
_HEADER = re.compile(r"(?:[^\d./\\]|(?<=[A-Za-z_])\d(?!\d))+")
_BOTH_SIDES = (b"train", b"vali?d?|eval|test|query|probe|split")
_LOOK, _LOOK_WIDTH = 20, 2**12
_TABLES = (".csv", ".tsv")
_SPLIT_TABLE_WORDS = frozenset({"split", "splits", "partition", "partitions"})


@dataclass(frozen=True)
class Listing:
    """A list file, or the part of a table or JSON file that belongs to the split `name`.

    `stray` is a row of that table which belongs to no split.
    """

    path: Path
    name: str
    part: tuple[tuple[int, str], ...] | None = None
    stray: int | None = None

    @cached_property
    def lines(self) -> Lines:
        """Without comments and empty rows."""
        if self.stray:
            raise SafedistError(
                f"{self.path}, line {self.stray}: the column of splits holds none of train, val and test. "
                "Correct or remove the row."
            )
        if self.part is not None:
            return [(number, line) for number, line in self.part if line.strip(_EDGES)]
        lines = [(number, line) for number, line in read_lines(self.path) if self._is_row(line)]
        return list(whole_rows(lines, self.separator, self.path)) if self._is_table else lines

    @cached_property
    def first_lines(self) -> list[str]:
        """A look that no encoding can fail, since a file of notes must not stop the run. Reading a real list can."""
        if self.part is not None:
            return [line for _, line in self.part[:_LOOK]]
        with self.path.open(encoding="utf-8-sig", errors="ignore") as file:
            lines = (line[:_LOOK_WIDTH].replace("\0", "").strip() for line in file)
            return list(islice(filter(self._is_row, lines), _LOOK))

    @cached_property
    def separator(self) -> str:
        is_whole = self.part is None or self.path.suffix.lower() == ".json"
        return separator_of(self.first_lines) if is_whole else Listing(self.path, self.name).separator

    def cells(self, line: str) -> list[str]:
        # Those who type a list take tabs and spaces for the same.
        is_typed = self.separator == "\t" and not self._is_table and "\t" not in line
        return cells(line, " " if is_typed else self.separator)

    @cached_property
    def _is_table(self) -> bool:
        return self.path.suffix.lower() in _TABLES

    def _is_row(self, line: str) -> bool:
        # A cell may start with the mark too, as a spreadsheet's #N/A does.
        return bool(line.strip(_EDGES)) and not line.startswith("# " if self._is_table else "#")

    def rows(self, is_entry: Callable[[str], bool] = lambda line: False) -> Lines:
        """The lines below a title and the column names, if there are any."""
        heading = takewhile(lambda row: is_header(row[1]) and not is_entry(row[1]), self.lines[:2])
        return self.lines[len(list(heading)) :]


def is_header(line: str) -> bool:
    return bool(_HEADER.fullmatch(line))


def cut_paths(line: str) -> tuple[list[str], str]:
    """The paths on a line, and what follows them. A name may hold spaces and commas, so its extension ends it."""
    paths, start = [], 0
    for ending in _PATH_END.finditer(line):
        paths.append(line[start : ending.end()].lstrip(_EDGES))
        start = ending.end()
    return paths, line[start:].strip(_EDGES)


def path_readings(line: str) -> Iterator[list[str]]:
    """The paths on a line: first as all the text up to each extension, then less the other columns before each."""
    paths = cut_paths(line)[0]
    yield paths
    yield [re.split(r"[\t,;]", path)[-1].lstrip(_EDGES) for path in paths]
    yield [path.split()[-1] for path in paths]


def list_files_in(inventory: Inventory) -> list[Path]:
    """Text files that are not the labels of one image."""
    return [path for path in inventory.files(*LIST_SUFFIXES) if not inventory.has_stem(path.stem)]


def find_listings(inventory: Inventory) -> list[Listing]:
    """Every list file under its own name, and the splits inside tables and JSON files."""
    listings = []
    for path in list_files_in(inventory):
        is_table = path.suffix.lower() in _TABLES or not _SPLIT_TABLE_WORDS.isdisjoint(terms(path.stem))
        listings += (_parts_of_table(path) if is_table else []) or [Listing(path, path.stem)]
    for path in inventory.files(".json"):
        if not _SPLIT_TABLE_WORDS.isdisjoint(terms(path.stem)) and not inventory.has_stem(path.stem):
            listings += _parts_of_json(path)
    return listings


def _names_a_split(cell: str) -> bool:
    return is_split_word(cell.lower()) or cell.lower() in QUERY_WORDS | GALLERY_WORDS


def _parts_of_table(path: Path) -> list[Listing]:
    """The rows of each split, where one column holds the names of splits."""
    # Any table may lie in the folder, and only one with such a column has to be readable.
    content = path.read_bytes().replace(b"\0", b"")
    if not all(re.search(rb"(?im)(^|[\s,;\"])(%b)\w{0,6}([\s,;\"]|$)" % word, content) for word in _BOTH_SIDES):
        return []
    table = Listing(path, path.stem)
    rows = [(number, line, table.cells(line)) for number, line in table.lines]
    counts = Counter(column for _, _, row in rows for column, cell in enumerate(row) if _names_a_split(cell))
    # Few columns can hold the splits, and a pass over each of a ragged table's would take minutes.
    for column in sorted(column for column, _ in counts.most_common(_LOOK)):
        parts = defaultdict(list)
        for number, line, row in rows:
            parts[row[column].lower() if column < len(row) else ""].append((number, line))
        splits = {name: part for name, part in parts.items() if _names_a_split(name)}
        are_most = len(splits) > 1 and 2 * sum(map(len, splits.values())) > len(rows)
        if "train" in map(kind_of, splits) and (are_most or "split" in parts):
            others = sorted(row for name, part in parts.items() if name not in splits for row in part)
            first = min(part[0] for part in splits.values())
            header = [row for row in others if row < first and is_header(row[1])][-1:]
            # Some lists start with their number of lines.
            strays = [number for number, line in others if not (is_header(line) or line.isdecimal())]
            return [Listing(path, name, (*header, *part), min(strays, default=None)) for name, part in splits.items()]
    return []


def _parts_of_json(path: Path) -> list[Listing]:
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError):
        return []
    return [
        Listing(path, name, tuple(enumerate(map(str, entries), start=1)))
        for name, entries in (content.items() if isinstance(content, dict) else ())
        if kind_of(name) and isinstance(entries, list) and entries and isinstance(entries[0], str | int)
    ]


def named_listing(inventory: Inventory, listings: Sequence[Listing], name: str) -> list[Listing]:
    """The lists that a setting names: by a path, or by a name with or without its extension."""
    path = inventory.root / Path(name).expanduser()
    if os.path.isfile(path):
        return [Listing(path, path.stem)] if path.suffix.lower() != ".json" else []
    wanted = "/" + name.replace("\\", "/").lower()

    def spellings(listing: Listing) -> tuple[str, ...]:
        whole = f"/{inventory.name_of(listing.path)}".lower()
        return whole, whole.removesuffix(listing.path.suffix.lower()), f"/{listing.name.lower()}"

    return [listing for listing in listings if any(spelling.endswith(wanted) for spelling in spellings(listing))]


class Locator:
    """Finds the files that one list names: from the given folders, or else from whichever folder the list starts at."""

    def __init__(
        self, inventory: Inventory, listing: Listing, starts: Sequence[Path], prefer: Callable[[str], bool] = bool
    ) -> None:
        self._inventory, self._listing, self.starts, self._prefer = inventory, listing, starts, prefer
        self._folders: dict[str, tuple[str, Path]] = {}

    def find(self, entry: str) -> Path | None:
        written, _, name = entry.replace("\\", "/").rpartition("/")
        if (known := self._folders.get(written)) and os.path.isfile(f"{known[0]}/{name}"):
            return known[1] / name
        path = next(filter(None, (listed_path(start, entry) for start in self.starts)), None) or self._search(entry)
        if path:
            self._folders[written] = str(path.parent), path.parent
        return path

    @cached_property
    def _by_ending(self) -> dict[tuple[str, ...], list[Path]]:
        files = defaultdict(list)
        for path in self._inventory.pictures + self._inventory.files(*ARRAY_SUFFIXES, *UNREAD_SUFFIXES):
            ending = tuple(map(stem_key, path.parts[-2:]))
            for key in {ending, ending[-1:]}:
                files[key].append(path)
        return files

    @cached_property
    def _folder_names(self) -> set[str]:
        folders = set(map(self._inventory.folder_of, self._inventory.pictures))
        return {stem_key(part) for folder in folders for part in folder.split("/")}

    def _search(self, entry: str) -> Path | None:
        parts = [stem_key(part) for part in entry.replace("\\", "/").split("/") if part not in ("", ".", "..")]
        # Leading folders that this set lacks are those of the list's maker, unless they name a split.
        while len(parts) > 2 and parts[0] not in self._folder_names and not kind_of(parts[0]):
            del parts[0]
        ending = "/" + "/".join(parts)
        found = [path for path in self._by_ending.get(tuple(parts[-2:]), []) if stem_key(f"/{path}").endswith(ending)]
        kind, folder_of = kind_of(self._listing.name), self._inventory.folder_of
        for suits in (self._prefer, lambda folder: kind in kinds_in(folder), lambda folder: not kinds_in(folder)):
            found = [path for path in found if suits(folder_of(path))] or found
        if len(found) > 1:
            raise SafedistError(
                f"{self._listing.path}: {entry} could be {found[0]} or {found[1]}. Write its path from data.root."
            )
        if found and kind == "train" and len(parts) < 3 and _is_held_out_only(folder_of(found[0]), self._inventory):
            return None
        return found[0] if found else None


def _is_held_out_only(folder: str, inventory: Inventory) -> bool:
    """So that test/1.jpg does not stand in for a missing train/1.jpg."""
    kinds = kinds_in(folder)
    if not kinds or not kinds.issubset(HELD_OUT):
        return False
    return any("train" in kinds_in(inventory.folder_of(path)) for path in inventory.pictures)
