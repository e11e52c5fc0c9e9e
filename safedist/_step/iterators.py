"""Giving back what a rehearsal has read from the trainer's own iterators, such as that of a second loader."""

import io
from collections import deque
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
    for stand_in in stand_ins.values():
        stand_in.read.append([])
    attributes.update(stand_ins)
    try:
        yield
    finally:
        attributes.update({name: own if own.rewind() else sources[name] for name, own in stand_ins.items()})


class _Rewindable:
    def __init__(self, source: Iterator[Any]) -> None:
        self.read: list[list[Any]] = []
        """In each rehearsal that is under way."""
        self._source = source
        self._ahead: deque[Any] = deque()

    def __iter__(self) -> "_Rewindable":
        return self

    def __next__(self) -> Any:
        # The item is for a real pass too, so its draws must be real.
        with unseen_by_modes():
            item = self._ahead.popleft() if self._ahead else next(self._source)
        if self.read:
            self.read[-1].append(item)
        return item

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_source"), name)

    def rewind(self) -> bool:
        read = self.read.pop()
        self._ahead.extendleft(reversed(read))
        return bool(read)
