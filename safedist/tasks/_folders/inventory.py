"""The files under a data set's folder, and which image a label file or a list entry means."""

import filecmp
import gc
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from fnmatch import translate
from functools import lru_cache
from pathlib import Path, PurePosixPath

from safedist import SafedistError
from safedist.tasks._files import ARRAY_SUFFIXES, IMAGE_SUFFIXES, composed, less_own_outputs, list_files, suffix_of
from safedist.tasks._folders.names import kinds_in, words
from safedist.tasks._folders.notes import Notes, brief, some

LIST_SUFFIXES = (".csv", ".list", ".lst", ".tsv", ".txt")
UNREAD_SUFFIXES = (".dcm", ".exr", ".h5", ".hdf5", ".mat", ".nii")
_LABEL_SUFFIXES = (".data", ".json", ".labels", ".names", ".pbtxt", ".xml", ".yaml", ".yml")
_SUFFIXES = IMAGE_SUFFIXES.union(ARRAY_SUFFIXES, LIST_SUFFIXES, UNREAD_SUFFIXES, _LABEL_SUFFIXES)
_MANY = 8
OtherStems = Callable[[Path], Iterable[str]]


@contextmanager
def collector_paused() -> Iterator[None]:
    """Python would search millions of paths for cycles again and again, in a time that grows faster than they do."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def stem_key(stem: str) -> str:
    return composed(stem).lower()


def _outside_runs(files: list[Path], root: Path) -> list[Path]:
    """With `data.root=.`, the run folders and their pictures lie inside the data set."""
    runs = {path.parent for path in files if path.name == "recipe.yaml" and _is_run(path.parent)}
    runs.discard(root)
    return [path for path in files if runs.isdisjoint(path.parents)] if runs else files


def _is_run(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("metrics.jsonl", "checkpoints", "data-record.json"))


@lru_cache(maxsize=2**16)
def _word_set(text: str) -> frozenset[str]:
    return frozenset(words(text))


def _closeness(folder: str, hints: str) -> tuple[int, int]:
    ours, theirs = _word_set(folder), _word_set(hints)
    return len(ours & theirs), -len(ours - theirs)


class Inventory:
    """One walk of the folder, or the given files under it. `images` are all its pictures, until `keep` narrows them."""

    @collector_paused()
    def __init__(self, root: Path, files: Iterable[Path] | None = None) -> None:
        self.root, self.notes, self._depth = root, Notes(root), len(root.parts)
        self.pictures: list[Path] = []
        self._others: list[Path] = []
        found = _outside_runs(list_files(root, _SUFFIXES, recursive=True), root) if files is None else list(files)
        kept = less_own_outputs(found)
        if len(kept) < len(found):
            self.notes.leave_out("files that safedist wrote", sorted(set(found) - set(kept)))
        for path in kept:
            (self.pictures if suffix_of(path.name) in IMAGE_SUFFIXES else self._others).append(path)
        self.keep(self.pictures)

    def keep(self, images: list[Path], other_stems: OtherStems | None = None) -> None:
        """Makes these the images that labels and lists mean, by their own stems or by others."""
        self.images, self._other_stems = images, other_stems
        self._index: _ImageIndex | None = None

    @property
    def _named(self) -> "_ImageIndex":
        if self._index is None:
            self._index = _ImageIndex(self, self._other_stems)
        return self._index

    def files(self, *suffixes: str) -> list[Path]:
        return [path for path in self._others if suffix_of(path.name) in suffixes]

    def folder_of(self, path: Path) -> str:
        return "/".join(path.parts[self._depth : -1])

    def name_of(self, path: Path) -> str:
        return "/".join(path.parts[self._depth :])

    def contents(self) -> str:
        """For messages: where the pictures are."""
        folders = some(map(self.folder_of, self.pictures))
        return f"It has images in: {folders}." if folders else "It has no images."

    def matching(self, paths: Iterable[Path], pattern: str, key: str) -> list[Path]:
        """The files that match a pattern such as `*_b.png`, or lie in a folder that does, at any depth."""
        bare = pattern.replace("\\", "/").removeprefix("./").strip("/")
        matches = re.compile(f"{translate(f'*/{bare}')}|{translate(f'*/{bare}/*')}", re.IGNORECASE).match
        if found := [path for path in paths if matches(f"/{self.name_of(path)}")]:
            return found
        raise SafedistError(f"{key}: no folder or file under {self.root} matches {pattern!r}. {self.contents()}")

    def has_stem(self, stem: str) -> bool:
        return stem_key(stem) in self._named.by_stem

    def has_image(self, entry: str) -> bool:
        return self.has_stem(_written(entry)[1])

    def names_one_image(self, entry: str) -> bool:
        return len(self._named.by_stem.get(stem_key(_written(entry)[1]), ())) == 1

    def image(self, entry: str, near: str, place: object) -> Path:
        """The image that `entry` names, with or without folders and extension.

        Tools write paths from wherever they ran, so the stem decides. Among images with one stem, the one whose folder
        has the most words in common with the entry's folder and with `near` is meant.
        """
        written, stem = _written(entry)
        hints = f"{near}/{written.parent}"
        exact = self.root / written if written.parent.name else None
        found = self._named.candidates(stem_key(stem), hints, exact)
        if len(found) > 1:
            ranks = [
                (path == exact, *_closeness(self.folder_of(path), hints), path.name == written.name) for path in found
            ]
            best = max(ranks)
            found = [path for path, rank in zip(found, ranks, strict=True) if rank == best]
        if len(found) > 1:
            raise SafedistError(
                f"{place}: {brief(entry)} could be {found[0]} or {found[1]}. Rename or remove one of them."
            )
        if not found:
            raise SafedistError(
                f"{place}: there is no image {brief(written)} under {self.root}. "
                "Add the image, or remove what refers to it."
            )
        return found[0]

    def pair(self, labels: Iterable[tuple[Path, str]]) -> dict[Path, Path]:
        """Each labelled image's label file, given every label file and the name of its image."""
        pairs: dict[Path, Path] = {}
        for label, name in labels:
            image = self.image(name, self.folder_of(label), label)
            first = pairs.setdefault(image, label)
            # Sets with two cameras often hold a copy of the labels for each.
            if first != label and not (self._other_stems and filecmp.cmp(first, label, shallow=False)):
                raise SafedistError(
                    f"{first} and {label} both label {image}. Remove one, or add the image that it belongs to."
                )
        return pairs


def _written(entry: str) -> tuple[PurePosixPath, str]:
    written = PurePosixPath(entry.strip().strip('"').replace("\\", "/"))
    return written, written.stem if written.suffix.lower() in IMAGE_SUFFIXES else written.name


class _ImageIndex:
    def __init__(self, inventory: Inventory, other_stems: OtherStems | None) -> None:
        self._folder_of = inventory.folder_of
        self.by_stem: dict[str, list[Path]] = defaultdict(list)
        self._by_folder: dict[str, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
        for image in inventory.images:
            in_folder = self._by_folder[inventory.folder_of(image)]
            for key in {stem_key(stem) for stem in (image.stem, *(other_stems(image) if other_stems else ()))}:
                self.by_stem[key].append(image)
                in_folder[key].append(image)
        self._kinds = frozenset().union(*map(kinds_in, self._by_folder))
        self._closest: dict[str, list[str]] = {}

    def candidates(self, key: str, hints: str, exact: Path | None) -> list[Path]:
        found = self.by_stem.get(key, [])
        # Where every video numbers its frames alike, choose the folder once, and not for each frame.
        if len(found) > _MANY:
            if exact and exact in self._by_folder.get(self._folder_of(exact), {}).get(key, ()):
                return [exact]
            found = [
                path for name in self._closest_folders(hints) for path in self._by_folder[name].get(key, ())
            ] or found
        return [path for path in found if not self._in_another_split(self._folder_of(path), hints)]

    def _closest_folders(self, hints: str) -> list[str]:
        if hints not in self._closest:
            ranks = {
                name: _closeness(name, hints) for name in self._by_folder if not self._in_another_split(name, hints)
            }
            best = max(ranks.values(), default=None)
            self._closest[hints] = [name for name, rank in ranks.items() if rank == best]
        return self._closest[hints]

    def _in_another_split(self, folder: str, hints: str) -> bool:
        """Splits may number their images alike, so val/1.jpg must not stand in for a missing train/1.jpg."""
        ours, theirs = kinds_in(folder) - {"trainval"}, (kinds_in(hints) & self._kinds) - {"trainval"}
        return bool(ours and theirs) and ours.isdisjoint(theirs)
