"""Pairing each image with its mask, depth map or infrared image, by the names of their folders and files.

The usual words, such as `rgb` and `depth`, tell the two sides apart. What is left of a folder's path is its place, and
what is left of a file's name is its core. Files pair where both are equal, or else the nearest that they can be.
"""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from safedist import SafedistError
from safedist.tasks._files import ARRAY_SUFFIXES, suffix_of
from safedist.tasks._folders.inventory import Inventory
from safedist.tasks._folders.names import below_common_folder, is_split_word, kind_of, shared_start, terms, tokens
from safedist.tasks._folders.notes import some


def vocabulary(text: str) -> frozenset[str]:
    """The words, each with its plural."""
    return frozenset(word + ending for word in text.split() for ending in ("", "s" * (len(word) > 1)))


MAX_TIME_GAP = 0.02
_PICTURE_WORDS = vocabulary("image img im photo picture pic frame input original orig source src")
_FILLER_WORDS = vocabulary("png jpg jpeg tif tiff bmp npy dir data file map set")
_JPEG = (".jpg", ".jpeg", ".jfif")
# Seconds with a fraction, or milli-, micro- or nanoseconds since 1970.
_TIME = re.compile(r"(?<![\d.])(?:(\d+\.\d{3,})|([12]\d{9})((?:\d{3}){1,3}))(?![\d.])")


@dataclass(frozen=True)
class Sides:
    """The words for a task's two kinds of file.

    A target with one of the words `never` is something else, and one with a word of `second` yields to any other.
    `patterns` are the values of the settings `keys`, for the images and for the targets, and overrule the words.
    """

    noun: str
    keys: tuple[str, str]
    cameras: frozenset[str]
    targets: frozenset[str]
    never: frozenset[str]
    second: frozenset[str]
    patterns: tuple[str | None, str | None] = (None, None)

    @cached_property
    def images(self) -> frozenset[str]:
        return self.cameras | _PICTURE_WORDS

    @cached_property
    def roles(self) -> frozenset[str]:
        return self.images | self.targets | self.never | self.second

    def names_a_target(self, path: str) -> bool:
        return not self.targets.isdisjoint(terms(path))

    def is_named(self, folder: str) -> bool:
        """Whether a setting names this folder, which then tells the side and not the place."""
        return not kind_of(folder) and any(
            folder.lower() in pattern.lower().split("/") for pattern in self.patterns if pattern
        )

    def cure(self) -> str:
        return f"Name the files with {self.keys[0]} and {self.keys[1]}, each a folder or a pattern such as '*_b.png'."


@dataclass(eq=False)
class _Folder:
    name: str
    place: tuple[str, ...]
    plain: frozenset[str]
    numbers: frozenset[str]
    kinds: frozenset[str]
    words: frozenset[str]
    role_words: frozenset[str]
    is_target: bool

    def may_go_with(self, other: "_Folder") -> bool:
        """One may lie deeper than the other, but they must not be two scenes, cameras or splits."""
        both = (self.plain, other.plain), (self.numbers, other.numbers), (self.kinds, other.kinds)
        return all(ours <= theirs or theirs <= ours for ours, theirs in both)


class _File(NamedTuple):
    path: Path
    folder: _Folder
    core: str
    marks: frozenset[str]

    @property
    def words(self) -> frozenset[str]:
        return self.folder.words | self.marks

    @property
    def role_words(self) -> frozenset[str]:
        return self.folder.role_words | self.marks


@dataclass
class Pairing:
    """`spare` are pictures of other kinds, such as instance masks and previews."""

    pairs: dict[Path, Path] = field(default_factory=dict)
    lone_images: list[Path] = field(default_factory=list)
    lone_targets: list[Path] = field(default_factory=list)
    spare: list[Path] = field(default_factory=list)
    by_time: bool = False


def pair_files(inventory: Inventory, sides: Sides, *, arrays: bool = True) -> Pairing:
    sides = _with_words_of_patterns(sides)
    files = _describe(inventory, inventory.pictures + (inventory.files(*ARRAY_SUFFIXES) if arrays else []), sides)
    images, targets = _take_sides(inventory, files, sides)
    # Pictures that are called images come first, however near to the targets the others lie.
    called = _grouped(images, lambda file: not sides.images.isdisjoint(file.folder.role_words))
    if (
        len(called) == 2
        and (pairing := _Matcher(called[True], targets, sides).pairing()).pairs
        and not pairing.lone_targets
    ):
        pairing.spare += [file.path for file in called[False]]
        return pairing
    pairing = _Matcher(images, targets, sides).pairing()
    if not pairing.pairs and arrays and not any(sides.patterns):
        beside = _Matcher(*_by_extension(files), sides).pairing()
        return beside if beside.pairs else pairing
    return pairing


def _with_words_of_patterns(sides: Sides) -> Sides:
    images, targets = ({term for term in terms(pattern or "") if not term.isdecimal()} for pattern in sides.patterns)
    images, targets = ({word for word in own - _FILLER_WORDS if not is_split_word(word)} for own in (images, targets))
    return replace(
        sides,
        cameras=sides.cameras | (images - targets),
        targets=sides.targets | (targets - images),
        never=sides.never - targets,
        second=sides.second - targets,
    )


def _describe(inventory: Inventory, paths: list[Path], sides: Sides) -> list[_File]:
    names = [inventory.folder_of(path) for path in paths]
    parts = below_common_folder(dict.fromkeys(names))
    with_targets = {
        tuple(own[:end]) for own in parts.values() for end, part in enumerate(own) if sides.names_a_target(part)
    }
    folders = {name: _folder(name, own, with_targets, sides) for name, own in parts.items()}
    roles, shared = sides.roles, dict[frozenset[str], frozenset[str]]()
    files = []
    for path, name in zip(paths, names, strict=True):
        own = tokens(path.stem)
        marks = roles.intersection(own)
        core = " ".join([token for token in own if token not in marks and token not in _FILLER_WORDS])
        files.append(_File(path, folders[name], core, shared.setdefault(marks, marks)))
    return files


def _folder(name: str, parts: list[str], with_targets: set[tuple[str, ...]], sides: Sides) -> _Folder:
    place, plain, numbers, is_target = [], set(), set(), False
    role_words: frozenset[str] = frozenset()
    for end, part in enumerate(parts):
        rest = [term for term in terms(part) if term not in sides.roles and term not in _FILLER_WORDS]
        rest = [] if sides.is_named(part) else rest
        place += [" ".join(rest)] if rest else []
        if sides.names_a_target(part):
            role_words, is_target = (role_words if is_target else frozenset()).union(terms(part)), True
        # In segmentation/images beside segmentation/masks, the inner names decide.
        elif tuple(parts[:end]) in with_targets and end > 0 and is_target:
            role_words, is_target = frozenset(terms(part)), False
        elif not sides.roles.isdisjoint(terms(part)):
            role_words = role_words.union(terms(part))
        if not sides.roles.isdisjoint(terms(part)):
            numbers |= set() if any(sides.patterns) else {term for term in rest if term.isdecimal()}
        elif rest and not kind_of(part):
            plain.add(place[-1])
    kinds = frozenset(filter(None, map(kind_of, parts)))
    words = frozenset(term for part in parts for term in terms(part))
    return _Folder(name, tuple(place), frozenset(plain), frozenset(numbers), kinds, words, role_words, is_target)


def _grouped(files: Iterable[_File], key: Callable[[_File], Any]) -> dict[Any, list[_File]]:
    groups = defaultdict(list)
    for file in files:
        groups[key(file)].append(file)
    return groups


def _take_sides(inventory: Inventory, files: list[_File], sides: Sides) -> tuple[list[_File], list[_File]]:
    by_folder = _grouped(files, lambda file: file.folder)
    has_target_folders = any(folder.is_target for folder in by_folder)
    # `mask_1.jpg` may be a photograph of a mask, so a name counts only beside its partner, or where no folder tells.
    by_name = {folder for folder, own in by_folder.items() if not has_target_folders or _holds_both(own, sides)}
    is_image, is_target = (
        set(inventory.matching((file.path for file in files), pattern, key) if pattern else ())
        for pattern, key in zip(sides.patterns, sides.keys, strict=True)
    )
    images, targets = [], []
    for file in files:
        named = not sides.targets.isdisjoint(file.marks) if file.folder in by_name else file.folder.is_target
        is_array = suffix_of(file.path.name) in ARRAY_SUFFIXES
        if file.path in is_target if is_target else named and not (is_image and file.path in is_image):
            targets.append(file)
        elif not is_array and (file.path in is_image if is_image else not named):
            images.append(file)
    if not is_image and any(not sides.images.isdisjoint(folder.role_words) for folder in by_folder):
        # Such as normals/ beside rgb/ and depth/.
        foreign = {one for one in by_folder if one.role_words & sides.never and not one.role_words & sides.images}
        images = [file for file in images if file.folder not in foreign]
    return images, targets


def _holds_both(files: list[_File], sides: Sides) -> bool:
    named = {file.core for file in files if not sides.targets.isdisjoint(file.marks)}
    others = {file.core for file in files if sides.targets.isdisjoint(file.marks)} if named else set()
    return 2 * len(named & others) > len(named)


def _by_extension(files: list[_File]) -> tuple[list[_File], list[_File]]:
    """`1.jpg` beside `1.png`, or `1.png` beside `1.npy`."""

    def rank(file: _File) -> int:
        return (suffix_of(file.path.name) not in _JPEG) + (suffix_of(file.path.name) in ARRAY_SUFFIXES)

    groups = [sorted(own, key=rank) for own in _grouped(files, lambda file: (file.folder, file.path.stem)).values()]
    twins = [own for own in groups if len(own) == 2 and rank(own[0]) < rank(own[1])]
    if 2 * len(twins) <= len(groups):
        return [], []
    return [own[0] for own in groups if rank(own[0]) < 2], [own[1] for own in twins]


class _Matcher:
    def __init__(self, images: list[_File], targets: list[_File], sides: Sides) -> None:
        self._images, self._targets, self._sides = images, targets, sides
        self._by_place = _grouped(images, lambda file: file.folder.place)
        self._by_folder = _grouped(images, lambda file: file.folder)
        self._indexes: dict[object, dict[str, list[_File]]] = {}
        self._result = Pairing()

    def pairing(self) -> Pairing:
        result, sides = self._result, self._sides
        claims: dict[Path, list[_File]] = defaultdict(list)
        for folder, targets in _grouped(self._targets, lambda file: file.folder).items():
            for image, target in self._partners(folder, targets):
                is_other = (target.marks or folder.role_words & sides.never) and (
                    target.role_words & sides.never
                ) - image.words
                if is_other:
                    result.spare.append(target.path)
                else:
                    claims[image.path].append(target)
        for image in self._images:
            if rivals := claims.get(image.path):
                chosen = self._best_target(image, rivals) if len(rivals) > 1 else rivals[0]
                result.pairs[image.path] = chosen.path
                result.spare += [rival.path for rival in rivals if rival is not chosen]
            else:
                result.lone_images.append(image.path)
        return result

    def _partners(self, folder: _Folder, targets: list[_File]) -> list[tuple[_File, _File]]:
        """The image of each target in the folder that has one."""
        found: list[tuple[_File, _File]] = []
        for key, images in self._neighbourhoods(folder):
            if key not in self._indexes:
                self._indexes[key] = _grouped(images, lambda file: file.core)
            index = self._indexes[key]
            found += [
                (self._best_image(target, index[target.core]), target) for target in targets if target.core in index
            ]
            targets = [target for target in targets if target.core not in index]
            if targets:
                more = self._by_time(images, targets, found) or ([] if found else self._by_affix(images, targets))
                found += more
                paired = {target.path for _, target in more}
                targets = [target for target in targets if target.path not in paired]
            if not targets:
                break
        for target in targets:
            unpaired = self._result.spare if target.role_words & self._sides.never else self._result.lone_targets
            unpaired.append(target.path)
        return found

    def _neighbourhoods(self, folder: _Folder) -> Iterator[tuple[object, Iterable[_File]]]:
        yield folder.place, self._by_place.get(folder.place, [])
        near = tuple(other for other in self._by_folder if other.place != folder.place and other.may_go_with(folder))
        yield near, _Chained([self._by_folder[other] for other in near])

    def _by_affix(self, images: Iterable[_File], targets: list[_File]) -> list[tuple[_File, _File]]:
        """For a prefix or suffix that is no usual word, but that all the files of a side have."""
        index: dict[str, list[_File]] = defaultdict(list)
        for series in _grouped(images, lambda file: (file.folder, file.marks)).values():
            for core, image in _trimmed(series):
                index[core].append(image)
        found = [
            (self._best_image(target, index[core]), target)
            for series in _grouped(targets, lambda file: file.marks).values()
            for core, target in _trimmed(series)
            if core in index
        ]
        return found if 2 * len(found) > len(targets) else []

    def _by_time(
        self, images: Iterable[_File], targets: list[_File], found: list[tuple[_File, _File]]
    ) -> list[tuple[_File, _File]]:
        """The closest are paired first, and each file only once."""
        if _seconds(targets[0]) is None:
            return []
        taken = {image.path for image, _ in found}
        timed = sorted((time, image.path, image) for image in images if (time := _seconds(image)) is not None)
        times, gaps = [time for time, _, _ in timed], []
        for target in targets:
            if (time := _seconds(target)) is not None:
                after = bisect_left(times, time)
                gaps += [(abs(own - time), image, target) for own, _, image in timed[max(after - 1, 0) : after + 1]]
        pairs = []
        for gap, image, target in sorted(gaps, key=lambda entry: entry[0]):
            if gap <= MAX_TIME_GAP and taken.isdisjoint((image.path, target.path)):
                taken |= {image.path, target.path}
                pairs.append((image, target))
        self._result.by_time |= bool(pairs)
        return pairs

    def _best_image(self, target: _File, images: list[_File]) -> _File:
        if len(images) == 1:
            return images[0]
        sides = self._sides
        best = _best(
            images,
            lambda image: (
                not (image.role_words & sides.never) - target.words,
                image.path.stem == target.path.stem and image.folder is not target.folder,
                len(image.words & target.words),
                bool(image.role_words & sides.cameras),
                bool(image.role_words & sides.images),
            ),
        )
        return self._only(target, best, sides.keys[0])

    def _best_target(self, image: _File, targets: list[_File]) -> _File:
        sides = self._sides
        best = _best(
            targets,
            lambda one: (
                not (one.role_words & sides.second) - image.words,
                len((one.words & image.words) - sides.cameras),
            ),
        )
        # `depth` is meant sooner than `depth_filled`, but not sooner than `depth_gt`.
        plainest = min(best, key=lambda one: len(one.words))
        extras = [one.words - plainest.words for one in best if one is not plainest and one.words > plainest.words]
        if len(extras) == len(best) - 1 and all(extra.isdisjoint({"gt", "truth", "true"}) for extra in extras):
            return plainest
        return self._only(image, best, sides.keys[1])

    @staticmethod
    def _only(file: _File, partners: list[_File], key: str) -> _File:
        if len(partners) > 1:
            first, second = (partner.path for partner in partners[:2])
            ending = first.name[len(shared_start([first.name, second.name])) :]
            example = f"*{ending}" if first.parent == second.parent else partners[0].folder.name
            raise SafedistError(
                f"{file.path} could go with {first} or {second}. Choose with {key}, as in {key}='{example}'."
            )
        return partners[0]


@dataclass
class _Chained:
    """Several lists that can be gone through more than once, without the cost of joining them."""

    lists: Sequence[list[_File]]

    def __iter__(self) -> Iterator[_File]:
        return (file for files in self.lists for file in files)


def _best(files: list[_File], rank: Callable[[_File], Any]) -> list[_File]:
    ranked = _grouped(files, rank)
    return ranked[max(ranked)]


def _trimmed(series: list[_File]) -> Iterator[tuple[str, _File]]:
    """Each core less the leading words and the ending that all share, and with numbers unpadded."""
    if len(series) < 2:
        return
    cores = [file.core.split() for file in series]
    shared = shared_start(cores)
    start = next((index for index, token in enumerate(shared) if token.isdecimal()), len(shared))
    end = len(shared_start([core[::-1] for core in cores]))
    for core, file in zip(cores, series, strict=True):
        if kept := core[start : len(core) - end]:
            yield " ".join(token.lstrip("0") or "0" for token in kept), file


def _seconds(file: _File) -> float | None:
    found = _TIME.search(file.path.stem)
    return float(found[1] or f"{found[2]}.{found[3]}") if found else None


def describe_pairing(inventory: Inventory, pairing: Pairing, sides: Sides) -> str:
    images, targets = (some(map(inventory.folder_of, side), 2) for side in (pairing.pairs, pairing.pairs.values()))
    return f"images in {images}; {sides.noun}s in {targets}; paired by {'time' if pairing.by_time else 'name'}"
