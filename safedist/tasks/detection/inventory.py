"""The files under a data set's folder, and which image a label file or a list entry means."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath

from safedist import SafedistError
from safedist.tasks._files import IMAGE_SUFFIXES, list_files

_LABEL_SUFFIXES = frozenset({".json", ".names", ".txt", ".xml", ".yaml", ".yml"})
# Pascal VOC keeps masks here, under the names of their images.
_MASK_FOLDERS = frozenset({"SegmentationClass", "SegmentationClassAug", "SegmentationObject"})
_SPLIT_WORD = re.compile(r"(train|val|test)(?:ing|id|idation)?\d*")


def words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", unicodedata.normalize("NFC", text).lower())


def split_kinds(text: str) -> set[str]:
    """Which of train, val and test a path speaks of, as `images/val2017` and `valid/labels` do of val."""
    return {match[1] for word in words(text) if (match := _SPLIT_WORD.fullmatch(word))}


def _key(stem: str) -> str:
    return unicodedata.normalize("NFC", stem).lower()


def _outside_runs(files: list[Path], root: Path) -> list[Path]:
    """With `data.root=.`, the run folders and their pictures lie inside the data set."""
    runs = {path.parent for path in files if path.name == "recipe.yaml" and (path.parent / "metrics.jsonl").exists()}
    runs.discard(root)
    return [path for path in files if runs.isdisjoint(path.parents)] if runs else files


class Inventory:
    def __init__(self, root: Path, is_image: Callable[[Path], bool] = lambda path: True) -> None:
        self.root = root
        self.images: list[Path] = []
        self._others: list[Path] = []
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        for path in _outside_runs(list_files(root, IMAGE_SUFFIXES | _LABEL_SUFFIXES, recursive=True), root):
            if path.suffix.lower() in _LABEL_SUFFIXES:
                self._others.append(path)
            elif path.parent.name not in _MASK_FOLDERS and is_image(path):
                self.images.append(path)
                self._by_stem[_key(path.stem)].append(path)
        self._split_folders = split_kinds("/".join(set(map(self.folder_of, self.images))))

    def files(self, *suffixes: str) -> list[Path]:
        return [path for path in self._others if path.suffix.lower() in suffixes]

    def folder_of(self, path: Path) -> str:
        return "/".join(path.parts[len(self.root.parts) : -1])

    def has_stem(self, stem: str) -> bool:
        return _key(stem) in self._by_stem

    def image(self, entry: str, near: str, place: object) -> Path:
        """The image that `entry` names, with or without folders and extension.

        Tools write paths from wherever they ran, so the stem decides. Among images with one stem, the one whose folder
        has the most words in common with the entry's folder and with `near` is meant.
        """
        written = PurePosixPath(entry.strip().strip('"').replace("\\", "/"))
        stem = written.stem if written.suffix.lower() in IMAGE_SUFFIXES else written.name
        hints = f"{near}/{written.parent}"

        def closeness(path: Path) -> tuple[bool, int, int, bool]:
            ours, theirs = set(words(self.folder_of(path))), set(words(hints))
            exact = written.parent.name != "" and path == self.root / written
            return exact, len(ours & theirs), -len(ours - theirs), path.name == written.name

        def in_another_split(path: Path) -> bool:
            ours, theirs = split_kinds(self.folder_of(path)), split_kinds(hints) & self._split_folders
            return bool(ours and theirs) and ours.isdisjoint(theirs)

        # Splits may number their images alike, so val/1.jpg must not stand in for a missing train/1.jpg.
        found = [path for path in self._by_stem.get(_key(stem), []) if not in_another_split(path)]
        if len(found) > 1:
            best = max(map(closeness, found))
            found = [path for path in found if closeness(path) == best]
        if len(found) > 1:
            raise SafedistError(f"{place}: {entry} could be {found[0]} or {found[1]}. Rename or remove one of them.")
        if not found:
            raise SafedistError(
                f"{place}: there is no image {written} under {self.root}. Add the image, or remove what refers to it."
            )
        return found[0]

    def pair(self, labels: Iterable[tuple[Path, str]]) -> dict[Path, Path]:
        """Each labelled image's label file, given every label file and the name of its image."""
        pairs: dict[Path, Path] = {}
        for label, name in labels:
            image = self.image(name, self.folder_of(label), label)
            if pairs.setdefault(image, label) != label:
                raise SafedistError(
                    f"{pairs[image]} and {label} both label {image}. Remove one, or add the image that it belongs to."
                )
        return pairs
