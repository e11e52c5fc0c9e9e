"""A rank's part of a global batch."""

import traceback
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from safedist._data.walking import count_samples
from safedist._runtime.failures import add_note_once
from safedist.errors import SafedistError

Item = TypeVar("Item")


class Place(NamedTuple):
    rank: int
    world_size: int
    needs_placeholder: bool
    """In training, a rank with no samples must still take part in the collectives."""

    def span(self, total: int) -> range:
        """This rank's consecutive samples. The first ranks take one more when the batch does not divide."""
        each, extra = divmod(total, self.world_size)
        start = self.rank * each + min(self.rank, extra)
        return range(start, start + each + (self.rank < extra))

    def to_load(self, total: int) -> range:
        return self.span(total) or range(int(self.needs_placeholder))


@lru_cache
def part_sizes(total: int, world_size: int) -> tuple[int, ...]:
    return tuple(len(Place(rank, world_size, False).span(total)) for rank in range(world_size))


class Part(NamedTuple):
    batch: Any
    samples: int
    total: int
    digest: int = 0
    """Equal on all ranks if they agree on the global batch."""
    is_last: bool = False
    failure: str | None = None
    """An error in a loader's worker travels as text, since torch would bury it in a second traceback."""
    origin: "Origin | None" = None
    largest: int = 0
    """The samples of the rank that has the most, or more."""
    cache: Any = None
    """For a micro-batch, what answers its all_gather and all_sum."""
    ends_window: bool = False
    layout: Any = None
    """The `Layout` of its loader's batches, if the loader collates samples."""


class Origin:
    """What a source needs to give the global batch again. It is no container, so that nothing pins or moves it."""

    def __init__(self, value: Any) -> None:
        self.value = value


def note_size(error: Exception, part: Part) -> None:
    """One process never meets a part this small, so its size is the likely cause of an error."""
    if part.samples == part.total or isinstance(error, SafedistError):
        return
    if part.batch is None or count_samples(part.batch) == 0:
        fault = "was empty: the loader's collate_fn has dropped all of its samples."
        add_note_once(error, "size", f"This rank's part of the batch {fault}")
    elif part.samples <= 1:
        hint = "A bare .squeeze() then removes the samples' dimension too: write .squeeze(-1)."
        add_note_once(
            error, "size", f"This rank's part of the batch had one sample, of the batch's {part.total}. {hint}"
        )


def failed_part(what: str, error: Exception) -> Part:
    if isinstance(error, SafedistError):
        return Part(None, 0, 0, failure=f"{what}: {error}")
    trace = traceback.format_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
    return Part(None, 0, 0, failure=f"{what} failed.\n{''.join(trace).rstrip()}")


def with_last_marked(items: Iterable[Item]) -> Iterator[tuple[Item, bool]]:
    held: list[Item] = []
    for item in items:
        if held:
            yield held.pop(), False
        held.append(item)
    if held:
        yield held.pop(), True
