"""Reading lists that pair each image with its map."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from safedist import SafedistError
from safedist.tasks._files import listed_path, read_lines
from safedist.tasks._images import read_raw, read_rgb

_SEPARATOR = re.compile(r"[\s,;]+")
_FOCAL_LENGTH = re.compile(r"""[\s,;]"?\d+([.,]\d*)?(e\+?\d+)?"?$""", re.IGNORECASE)
# Column names, such as `image,label`: a path would have a digit, a dot or a slash.
_HEADER = re.compile(r"[^\d./\\]+")


class Pair(NamedTuple):
    image: Path
    target: Path

    def open(self) -> tuple[Image.Image, Image.Image]:
        """The image and its map, which may be coarser or finer but must show the same view."""
        image, target = read_rgb(self.image), read_raw(self.target)
        if abs(image.width * target.height / (image.height * target.width) - 1) > 0.02:
            raise SafedistError(
                f"{self.image} is {image.width}x{image.height} but {self.target} is {target.width}x{target.height}, "
                "so they cannot show the same view. Crop or turn one of them to match the other."
            )
        return image, target


def read_pairs(root: Path, name: str, key: str, target_root: Path | None = None) -> list[Pair]:
    """The pairs in the list that the setting `key` names, less those whose map is `None`."""
    path = root / Path(name).expanduser()
    if not path.is_file():
        raise SafedistError(
            f"there is no list {path}. Write one with an image and its map on each line, or set {key} to another file."
        )
    folders = list(dict.fromkeys([path.parent, root]))
    target_folders = [target_root] if target_root else folders
    lines = [(number, line.strip(",; \t")) for number, line in read_lines(path)]
    lines = [(number, line) for number, line in lines if line and not line.startswith("#")]
    if lines and _HEADER.fullmatch(lines[0][1]):
        del lines[0]
    parsed = (_parse(line, folders, target_folders, f"{path}, line {number}") for number, line in lines)
    pairs = [pair for pair in parsed if pair]
    if not pairs:
        raise SafedistError(f"{path} lists no image with a map. Put an image and its map on each line.")
    return pairs


def _parse(line: str, folders: list[Path], target_folders: list[Path], where: str) -> Pair | None:
    missing = None
    for image_entry, target_entry in _splits(_FOCAL_LENGTH.sub("", line).rstrip(",; \t")):
        if target_entry.strip('"').lower() == "none":
            return None
        if image := _find(image_entry, folders):
            if target := _find(target_entry, target_folders):
                return Pair(image, target)
            missing = target_entry, target_folders
        elif missing is None and Path(image_entry).suffix:
            missing = image_entry, folders
    if missing is None:
        raise SafedistError(f"{where}: expected the paths of an image and its map, not {line!r}. Mend or remove it.")
    entry, searched = missing
    raise SafedistError(f"{where}: there is no file {entry} under {searched[-1]}. Mend or remove the line.")


def _splits(line: str) -> Iterator[tuple[str, str]]:
    """Every way to cut the line in two: a space or comma may be part of a name, and only the disk can tell."""
    for separator in _SEPARATOR.finditer(line):
        yield line[: separator.start()], line[separator.end() :]


def _find(entry: str, folders: list[Path]) -> Path | None:
    return next(filter(None, (listed_path(folder, entry) for folder in folders)), None)
