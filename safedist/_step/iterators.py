"""Giving back what a pass has read from the trainer's own iterators, such as that of a second loader."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from safedist._compat import unseen_by_modes


@contextmanager
def iterators_rewound(trainer: Any) -> Iterator[None]:
    """One that has been read is replaced for good, by one that gives those items first."""
    attributes, loaders = vars(trainer), (trainer.train_loader, trainer.val_loader)
    sources = {
        name: value
        for name, value in attributes.items()
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase) and not any(value is own for own in loaders)
    }
    stand_ins = {
        name: value if isinstance(value, _Rewindable) else _Rewindable(value) for name, value in sources.items()
    }
    attributes.update(stand_ins)
    bookmarks = Bookmarks(trainer)
    try:
        yield
    finally:
        bookmarks.rewind()
        attributes.update({name: own if own.place else sources[name] for name, own in stand_ins.items()})


class Bookmarks:
    """In the iterators that a rehearsal has read. They keep what is read later for as long as this lives."""

    def __init__(self, trainer: Any) -> None:
        self._places = [(own, own.place) for own in vars(trainer).values() if type(own) is _Rewindable]

    def rewind(self) -> None:
        for iterator, place in self._places:
            iterator.place = place


class _Rewindable:
    def __init__(self, source: Iterator[Any]) -> None:
        self.place: list[Any] = []
        """Empty until it has been read. Then the item, and the next place."""
        self._source = source

    def __iter__(self) -> "_Rewindable":
        return self

    def __next__(self) -> Any:
        if not self.place:
            # The item is for a real pass too, so its draws must be real.
            with unseen_by_modes():
                self.place += next(self._source), []
        item, self.place = self.place
        return item

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_source"), name)
