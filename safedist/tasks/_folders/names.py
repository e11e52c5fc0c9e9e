"""The words in the names of files and folders, and the split that they speak of."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import TypeVar

from safedist.tasks._files import composed

Text = TypeVar("Text", str, list[str])
# In the order in which they are chosen to validate.
HELD_OUT = ("val", "eval", "test")
_KINDS = {
    **dict.fromkeys(("train", "training", "trn"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "validating", "minival"), "val"),
    **dict.fromkeys(("eval", "evaluation"), "eval"),
    **dict.fromkeys(("test", "testing", "tst", "holdout"), "test"),
}
# Too short to be trusted, unless the set has both.
_SHORT_KINDS = {"tr": "train", "te": "test", "ts": "test"}
_TOKEN = re.compile(r"\d+|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W\d_A-Za-z]+")
_JOINABLE = (
    "train|training|val|valid|validation|test|testing|set|list|split|data|files?|crop|ground|truth|gt|annot|"
    "annotations?|images?|imgs?|imgr|labels?|masks?|maps?|seg|class|depth|rgb|colou?r|infrared|visible|thermal|ir|"
    "query|gallery|names?|segmentation|semantic|objects?|instances?|jpeg|png"
)
_JOINED = re.compile(f"({_JOINABLE})({_JOINABLE})")


def words(text: str) -> list[str]:
    """What stands between separators: `JPEGImages/val2017` has two words."""
    return re.findall(r"[^\W_]+", composed(text).lower())


def tokens(text: str) -> list[str]:
    """Cut at capitals and digits too: `JPEGImages/val2017` has four tokens."""
    return [token.lower() for token in _TOKEN.findall(composed(text))]


@lru_cache(maxsize=2**16)
def terms(name: str) -> tuple[str, ...]:
    """The tokens of a folder's or list's name, where two usual words may also run together, as in `trainannot`."""
    pieces = (joined.groups() if (joined := _JOINED.fullmatch(token)) else (token,) for token in tokens(name))
    return tuple(term for piece in pieces for term in piece)


def is_split_word(term: str) -> bool:
    return term in _KINDS


def kind_of(name: str) -> str | None:
    """`train`, `trainval`, or one of `HELD_OUT`, for the name of one folder or list."""
    if name.lower() == "dev":
        return "eval"
    kinds = {_KINDS[term] for term in terms(name) if term in _KINDS}
    if kinds == {"train", "val"}:
        return "trainval"
    kinds = kinds - {"eval"} or kinds
    return kinds.pop() if len(kinds) == 1 else None


@lru_cache(maxsize=2**16)
def kinds_in(path: str) -> frozenset[str]:
    return frozenset(filter(None, map(kind_of, path.split("/"))))


def shared_start(sequences: Sequence[Text]) -> Text:
    """What all the strings or lists begin with."""
    first, last = min(sequences), max(sequences)
    return first[: next((index for index, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))]


def below_common_folder(paths: Iterable[str]) -> dict[str, list[str]]:
    """The parts of each path below the folder that holds them all, whose name tells none from another."""
    parts = {path: [part for part in path.split("/") if part] for path in paths}
    shared = len(shared_start(list(parts.values()))) if parts else 0
    return {path: own[shared:] for path, own in parts.items()}


def kinds_of_paths(paths: Iterable[str]) -> dict[str, str | None]:
    """The split of each path. `train` yields to the others, since `val/train` is a class and `train/val` a share."""
    parts = below_common_folder(paths)
    kinds = {}
    for path, own in parts.items():
        found = [kind for kind in map(kind_of, own) if kind]
        kinds[path] = next((kind for kind in found if kind in HELD_OUT), found[-1] if found else None)
    if any(kinds.values()):
        return kinds
    short = {
        path: next((_SHORT_KINDS[term] for part in own for term in terms(part) if term in _SHORT_KINDS), None)
        for path, own in parts.items()
    }
    return short if set(short.values()) == {"train", "test"} else kinds
