"""Telling a list with an item for each sample from a list of fields, such as two views, that is just as long."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch.utils.data import default_collate

from safedist._data.parts import Part
from safedist._data.walking import count_samples, is_collection, members_of
from safedist._runtime.randomness import streams_preserved

# Some collate functions take only pairs.
_TRIAL_SIZES = (1, 2, 4)


class Layout:
    """It collates another number of samples, once, and sees which lists of the batch follow that number."""

    def __init__(self, collate: Any, reload: Callable[[Any, range], Any]) -> None:
        self._is_default, self._reload = collate is default_collate, reload
        self._origin: Any = None
        self._total = 0
        self._lengths: dict[int, dict[str, int]] = {}

    def attach_to(self, part: Part) -> Part:
        if part.origin and part.total > self._total:
            self._origin, self._total = part.origin.value, part.total
        return part._replace(layout=self)

    def holds_samples(self, path: str, items: Any) -> bool | None:
        """Answers for a list that is as long as its batch, or returns None if it cannot tell."""
        if self._is_default:
            return count_samples(items) is None and not any(map(is_collection, items))
        for size in _TRIAL_SIZES:
            if size != len(items) and size <= self._total:
                length = self._lengths_for(size).get(path)
                if length in (size, len(items)):
                    return length == size
        return None

    def _lengths_for(self, size: int) -> dict[str, int]:
        if size not in self._lengths:
            self._lengths[size] = {}
            with streams_preserved(), suppress(Exception):
                self._lengths[size] = _lengths_in(self._reload(self._origin, range(size)).cut(range(size)), "batch")
        return self._lengths[size]


def _lengths_in(value: Any, path: str) -> dict[str, int]:
    lengths = {path: len(value)} if isinstance(value, list | tuple) else {}
    for step, member in members_of(value).items() if is_collection(value) else ():
        lengths |= _lengths_in(member, path + step)
    return lengths
