"""What reading a folder found and left out, for `safedist data` and the start of a launch."""

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safedist.tasks._files import composed
from safedist.tasks._warnings import warn_about

_NAMED = 10
_LONGEST = 200


@dataclass
class Notes:
    """`held_out` says that the set has no split of its own, and `may_overlap` that images which train may be scored."""

    root: Path
    layout: str = ""
    split: str = ""
    held_out: bool = False
    may_overlap: bool = False
    left_out: dict[str, list[object]] = field(default_factory=dict)

    def leave_out(self, what: str, places: Iterable[object], *, warn: bool = False) -> None:
        if found := list(places):
            self.left_out.setdefault(what, []).extend(found)
        if warn:
            warn_about(f"{what} are left out ({len(found):,})", found)

    def relative(self, place: object) -> str:
        return str(place).removeprefix(f"{self.root}{os.sep}")

    def summary(self, train: Sequence[Path], val: Sequence[Path], **facts: Any) -> dict[str, Any]:
        left_out = {
            what: {"count": len(places), "first": [self.relative(place) for place in places[:_NAMED]]}
            for what, places in self.left_out.items()
        }
        head = {"layout": self.layout, "split": self.split, "train": len(train), "val": len(val)}
        return head | facts | {"left_out": left_out, "order": self._digest(train) + self._digest(val)}

    def _digest(self, images: Sequence[Path]) -> str:
        """Of the names alone, so that it stays when the folder moves."""
        names = "\n".join(composed(image.stem) for image in images)
        return hashlib.sha256(os.fsencode(names)).hexdigest()[:8]


def class_counts(
    names: Sequence[str], splits: dict[str, list[Any]], classes_in: Callable[[Any], Iterable[Any]]
) -> dict[str, dict[str, int]]:
    """How often each class occurs in each split."""
    counts = {split: Counter(int(label) for one in own for label in classes_in(one)) for split, own in splits.items()}
    return {name: {split: own[label] for split, own in counts.items()} for label, name in enumerate(names)}


def spread(items: Sequence[Any], most: int) -> list[Any]:
    """At most so many items, from the first on at even steps."""
    return list(items[:: -(-len(items) // most)]) if items else []


def brief(value: object) -> str:
    """A value from a file, cut to a length that suits a message."""
    text = str(value)
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}..."


def some(names: Iterable[object], most: int = 6) -> str:
    distinct = list(dict.fromkeys(brief(name) or "." for name in names))
    return ", ".join(distinct[:most]) + (f" and {len(distinct) - most:,} more" if len(distinct) > most else "")
