"""The identity and camera of each image: from its name, its folders, or a pattern that the user gives."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from safedist import SafedistError
from safedist.tasks._folders.inventory import Inventory
from safedist.tasks._folders.names import terms
from safedist.tasks._folders.notes import some

_Source = Literal["folders", "names", "list"]
# Of a list, the first that applies is believed.
IdentityFrom = _Source | list[_Source] | None
PATTERN_CURE = (
    "Set data.name_pattern to a regular expression for the path, with a group for the identity and perhaps one for "
    r"the camera, such as '(?P<identity>\d+)_(?P<camera>\d+)_[^/]*$'."
)
_CAMERA = re.compile(r"(?:(?<![a-z])(?:camera|cam|c)[_-]?(\d{1,9})(?![\d]*[a-f]\d*[a-f]))", re.IGNORECASE)
_CAMERA_FOLDER = re.compile(r"(?:camera|cam|view)[ _-]?(?:\d{1,9}|[a-z])|c\d{1,3}", re.IGNORECASE)
_BEFORE_CAMERA = re.compile(
    r"[a-z]{0,8}?[_-]??(-1|\d{1,18})(?:_\d+)?[_-]?(?:camera|cam|c)[_-]?\d{1,3}(?![\da-f]{3})", re.IGNORECASE
)
_MARKED = re.compile(r"(?<![a-z])(?:pid|id|person|p)[_-]?(-1|\d{1,18})(?=[_-])", re.IGNORECASE)
_LEADING = re.compile(r"[a-z]{0,12}[_-]??(-1|\d{1,18})[_ -]+\w.*", re.IGNORECASE)
_PERSON = re.compile(r"(?:person|id)[_-]?(\d{1,18})", re.IGNORECASE)
_WORDS_THEN_NUMBER = re.compile(r"(\D+?)[_ -]*\(?\d+\)?")
# The number of a video or a frame, or a date.
_NOT_AN_IDENTITY_FIRST = re.compile(
    r"seq|vid|clip|frame|img|image|dsc|track|scene|(?:19|20)\d\d-?[01]\d-?[0-3]\d", re.IGNORECASE
)
MSMT17_NAME = re.compile(r"\d+_\d+_(?P<camera>\d{1,3})_\d{4}[a-z]")
"""Identity, shot, camera and time, as in `0002_000_05_0303morning_0015_0`."""
_NOT_AN_IDENTITY = frozenset({"image", "images", "img", "imgs", "rgb", "crops", "data"})


class Seen(NamedTuple):
    """An image, with None for what is not known of it."""

    path: Path
    identity: str | None
    camera: str | None = None


def plain(label: str) -> str:
    """`0007` and `7.0` are one label."""
    return str(int(found[1])) if (found := re.fullmatch(r"(-?\d{1,18})(\.0*)?", label)) else label


def camera_of(inventory: Inventory, path: Path) -> str | None:
    if found := _CAMERA.search(path.stem):
        return plain(found[1])
    return next((part.lower() for part in inventory.folder_of(path).split("/") if _CAMERA_FOLDER.fullmatch(part)), None)


def are_cameras(folders: Iterable[str]) -> bool:
    """`c1` alone could as well be the name of an identity."""
    return all(_CAMERA_FOLDER.fullmatch(name) and not name[1].isdecimal() for name in folders)


def clearly_named(paths: Sequence[Path]) -> list[str] | None:
    """The identities, if every name has one before its camera, as `0002_c1s1_04`, or after a word, as `id2_04`."""
    is_first = not any(_NOT_AN_IDENTITY_FIRST.match(path.stem) for path in paths[:1])
    for search in [_BEFORE_CAMERA.match] * is_first + [_MARKED.search]:
        found = [match[1] for path in paths if (match := search(path.stem))]
        if len(found) == len(paths):
            return list(map(plain, found))
    return None


def agree(first: Sequence[object], second: Sequence[object]) -> bool:
    """Whether two labellings put the images in the same groups."""
    return len(set(first)) == len(set(second)) == len(set(zip(first, second, strict=True)))


class Naming(NamedTuple):
    """The settings that say where the identities are."""

    pattern: str | None = None
    identity_from: IdentityFrom = None

    @property
    def sources(self) -> list[_Source]:
        return [self.identity_from] if isinstance(self.identity_from, str) else self.identity_from or []

    def believes_names(self, rival: str, conflict: str) -> bool:
        """Settles a conflict between the files' names and the `rival`, or refuses."""
        for source in self.sources:
            if source in ("names", rival):
                return source == "names"
        raise SafedistError(
            f"{conflict}. Choose with data.identity_from=names or data.identity_from={rival}. Or: {PATTERN_CURE}"
        )


def folders_conflict(inventory: Inventory, example: Path) -> str:
    return (
        f"data.root: in {inventory.root}, the names of the images, such as {example.name}, give other identities than "
        "their folders"
    )


def identify(inventory: Inventory, paths: Sequence[Path], homes: Sequence[str], naming: Naming) -> list[Seen]:
    """`homes` holds, for each image, the folder of its split."""
    if naming.pattern:
        return [_by_pattern(inventory, path, naming.pattern) for path in paths]
    inner = [_inner_folders(inventory, path, home) for path, home in zip(paths, homes, strict=True)]
    identities = _from_folders(inventory, paths, inner, naming) if any(inner) else _from_names(inventory, paths, naming)
    return [Seen(path, identity, camera_of(inventory, path)) for path, identity in zip(paths, identities, strict=True)]


def _by_pattern(inventory: Inventory, path: Path, pattern: str) -> Seen:
    try:
        found = re.search(pattern, inventory.name_of(path))
    except re.error as error:
        raise SafedistError(f"data.name_pattern: {error}. {PATTERN_CURE}") from None
    groups = found.groupdict() if found else {}
    if not groups.get("identity"):
        raise SafedistError(f"data.name_pattern finds no identity in {inventory.name_of(path)}. {PATTERN_CURE}")
    return Seen(path, plain(groups["identity"]), groups.get("camera") and plain(groups["camera"]))


def _inner_folders(inventory: Inventory, path: Path, home: str) -> list[str]:
    parts = inventory.folder_of(path).removeprefix(home).split("/")
    return [
        part for part in parts if part and not _CAMERA_FOLDER.fullmatch(part) and part.lower() not in _NOT_AN_IDENTITY
    ]


def _from_folders(inventory: Inventory, paths: Sequence[Path], inner: list[list[str]], naming: Naming) -> list[str]:
    named, depths = clearly_named(paths), set(map(len, inner))
    inventory.notes.layout = "a folder for each identity"
    levels = [[plain(parts[level]) for parts in inner] for level in range(min(depths))]
    if named and (
        depths != {1}
        or agree(named, levels[0])
        or naming.believes_names("folders", folders_conflict(inventory, paths[0]))
    ):
        inventory.notes.layout = "identities in the files' names"
        return named
    if depths == {1}:
        return levels[0]
    folders, deepest = max(zip(inner, paths, strict=True), key=lambda one: len(one[0]))
    if min(depths) == 0:
        problem = f"{paths[inner.index([])]} is in no folder of an identity, as {deepest} is"
    else:
        problem = f"{deepest.parent} is too deep for the folder of an identity: {some(folders)} could each be one"
    raise SafedistError(f"data.root: in {inventory.root}, {problem}. {PATTERN_CURE}")


def _from_names(inventory: Inventory, paths: Sequence[Path], naming: Naming) -> list[str]:
    inventory.notes.layout = "identities in the files' names"
    if named := clearly_named(paths):
        return named
    stems = [_CAMERA.sub("", path.stem).strip("_- ") for path in paths]
    for pattern in (_LEADING, _PERSON, _WORDS_THEN_NUMBER):
        found = [plain(match[1]) for stem in stems if (match := pattern.fullmatch(stem))]
        if (
            len(found) == len(paths)
            and 2 <= len(set(found)) < len(paths)
            and not _NOT_AN_IDENTITY_FIRST.match(stems[0])
        ):
            if "names" not in naming.sources:
                _refuse_three_numbers(paths[0], found[0], stems)
            return found
    odd = next((path for path in paths if not clearly_named([path])), paths[0])
    raise SafedistError(
        f"the name of {odd} does not start with an identity and a camera, as 0002_c1s1_000451_03.jpg does. "
        f"Put each identity in a folder of its own, or list each image with its identity. Or: {PATTERN_CURE}"
    )


def _refuse_three_numbers(path: Path, identity: str, stems: Sequence[str]) -> None:
    """They may as well be a video, a track and a frame."""
    if all(sum(map(str.isdecimal, terms(stem))) > 2 for stem in stems) and not MSMT17_NAME.match(path.name):
        raise SafedistError(
            f"in names such as {path}, the identity could be the first number or the first two, or another. If it is "
            f"the first, {identity}, set data.identity_from=names. If not: {PATTERN_CURE}"
        )
