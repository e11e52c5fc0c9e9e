"""A rank's part of a global batch."""

import traceback
from collections import UserDict, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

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
    relay: Any = None
    """For a piece, what answers its all_gather and all_sum."""
    ends_window: bool = False


class Origin:
    """What a source needs to give the global batch again. It is no container, so that nothing pins or moves it."""

    def __init__(self, value: Any) -> None:
        self.value = value


def note_size(error: Exception, part: Part) -> None:
    """One process never meets a part this small, so its size is the likely cause of an error."""
    if (
        part.samples == part.total
        or isinstance(error, SafedistError)
        or "part of" in str(getattr(error, "__notes__", ""))
    ):
        return
    if part.batch is None or count_samples(part.batch) == 0:
        error.add_note(
            "This rank's part of the batch was empty: the loader's collate_fn has dropped all of its samples."
        )
    elif part.samples <= 1:
        error.add_note(
            f"This rank's part of the batch had one sample, of the batch's {part.total}. "
            "A bare .squeeze() then removes the samples' dimension too: write .squeeze(-1)."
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


def count_samples(batch: Any) -> int | None:
    """The length of a finished batch, judged by its first tensor."""
    if isinstance(batch, torch.Tensor | np.ndarray):
        return len(batch) if batch.ndim else None
    fields = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else ()
    return next((count for count in map(count_samples, fields) if count is not None), None)


def with_items(mapping: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    """A mapping of the same class."""
    if isinstance(mapping, UserDict):
        # A tokenizer's output also gives its keys as attributes. The rest of it describes the whole batch.
        other = object.__new__(type(mapping))
        other.data = items
        return other
    if isinstance(mapping, defaultdict):
        return defaultdict(mapping.default_factory, items)
    try:
        return type(mapping)(items)  # type: ignore[call-arg]
    except TypeError:
        return items


def sequence_like(sequence: Any, items: list[Any]) -> Any:
    """A list, tuple or named tuple of the same class."""
    return type(sequence)(*items) if hasattr(sequence, "_fields") else type(sequence)(items)


def take_samples(batch: Any, rows: range, total: int) -> Any:
    """Some samples of a finished batch."""
    if isinstance(batch, Mapping):
        return with_items(batch, {key: take_samples(value, rows, total) for key, value in batch.items()})
    is_sequence = isinstance(batch, list | tuple)
    if is_sequence and count_samples(batch) is not None:
        return sequence_like(batch, [take_samples(field, rows, total) for field in batch])
    if not is_sequence and count_samples(batch) is None:
        return batch
    if len(batch) != total:
        raise SafedistError(
            f"cannot split a ready-made batch between ranks: its fields have {total} and {len(batch)} rows.\n"
            "Give the trainer a DataLoader with a batch_size or a batch_sampler, so that it can split the samples."
        )
    return batch[rows.start : rows.stop]


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """Unlike torch's pytrees, this opens any mapping, such as a tokenizer's output."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
