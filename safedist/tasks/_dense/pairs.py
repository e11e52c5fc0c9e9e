"""Reading lists that pair each image with its map."""

import re
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from safedist import SafedistError
from safedist.tasks._folders.inventory import Inventory
from safedist.tasks._folders.lists import Listing, Locator, cut_paths, path_readings
from safedist.tasks._folders.names import terms
from safedist.tasks._folders.notes import brief
from safedist.tasks._folders.pairing import Sides
from safedist.tasks._images import read_map, read_rgb

_NO_MAP = re.compile(r"none\b", re.IGNORECASE)


class Pair(NamedTuple):
    image: Path
    target: Path

    def open(self, top: float = 1.0) -> tuple[Image.Image, Image.Image]:
        """The image and its map, which may be coarser or finer but must show the same view."""
        image, target = read_rgb(self.image, top=top), read_map(self.target)
        if abs(image.width * target.height / (image.height * target.width) - 1) > 0.02:
            raise SafedistError(
                f"{self.image} is {image.width}x{image.height} but {self.target} is {target.width}x{target.height}, "
                "so they cannot show the same view. Crop or turn one of them to match the other."
            )
        return image, target


def lists_pairs(listing: Listing) -> bool:
    """Whether the list has an image and its map on a line, and not only the names of images."""
    return any(len(paths) > 1 or (paths and _NO_MAP.match(rest)) for paths, rest in map(cut_paths, listing.first_lines))


def read_pairs(inventory: Inventory, listing: Listing, sides: Sides, target_root: Path | None = None) -> list[Pair]:
    """The pairs in the list, less those whose map is `None`."""
    starts = list(dict.fromkeys([listing.path.parent, inventory.root]))
    images = Locator(inventory, listing, starts, lambda folder: not sides.names_a_target(folder))
    targets = Locator(inventory, listing, [target_root] if target_root else starts, sides.names_a_target)
    pairs, without_map = [], []
    columns: dict[int, tuple[int, int]] = {}
    rows = listing.rows()
    header = listing.cells(listing.lines[-len(rows) - 1][1]) if len(rows) < len(listing.lines) else []
    for number, line in rows:
        paths, rest = cut_paths(line)
        if len(paths) == 1 and _NO_MAP.match(rest):
            without_map.append(paths[0])
            continue
        if len(paths) < 2:
            raise SafedistError(
                f"{listing.path}, line {number}: expected the paths of an image and its map, not {brief(line)!r}. "
                "Mend or remove it."
            )
        if len(paths) not in columns:
            columns[len(paths)] = _columns(line, listing.cells(line), header, sides)
        first, second = columns[len(paths)]
        image, target = (
            _find(locator, line, paths, column) for locator, column in ((images, first), (targets, second))
        )
        if image is None or target is None:
            entry, start = (paths[second], targets.starts[-1]) if image else (paths[first], images.starts[-1])
            raise SafedistError(
                f"{listing.path}, line {number}: there is no file {brief(entry)} under {start}. "
                "Mend or remove the line."
            )
        if image == target:
            raise SafedistError(
                f"{listing.path}, line {number} gives {image} as its own map. Write each path from data.root."
            )
        pairs.append(Pair(image, target))
    inventory.notes.leave_out("listed images whose map is None", without_map)
    if not pairs:
        raise SafedistError(f"{listing.path} lists no image with a map. Put an image and its map on each line.")
    return pairs


def _columns(line: str, row: list[str], header: list[str], sides: Sides) -> tuple[int, int]:
    """Those of the image and the map: the first two, unless the words in the paths or their headers say otherwise."""
    paths = cut_paths(line)[0]
    titles = [title for title, cell in zip(header, row, strict=False) if cut_paths(cell)[0]]
    own = [
        {*terms(path), *terms(titles[column] if len(titles) == len(paths) else "")} for column, path in enumerate(paths)
    ]
    shared = set.intersection(*own)
    maps = [
        column
        for column, words in enumerate(own)
        if (words - shared) & sides.targets and not (words - shared) & sides.never
    ]
    if maps == [0] and (own[1] - shared) & sides.images:
        return 1, 0
    return 0, min((column for column in maps if column), key=lambda column: bool(own[column] & sides.second), default=1)


def _find(locator: Locator, line: str, paths: list[str], column: int) -> Path | None:
    if path := locator.find(paths[column]):
        return path
    others = dict.fromkeys(reading[column] for reading in path_readings(line))
    return next(filter(None, (locator.find(entry) for entry in others if entry != paths[column])), None)
