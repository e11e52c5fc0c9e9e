"""Reading the user's single-process loader as this rank's parts, from any place in any epoch."""

from collections.abc import Generator, Iterable, Iterator, Sized
from itertools import islice
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset

from safedist._data.indexed import IndexedParts, samplers_of
from safedist._data.parts import Part, Place, count_samples
from safedist._data.streams import ReadyBatchParts, StreamParts
from safedist._runtime import world
from safedist._runtime.activity import phase
from safedist._runtime.communication import gather_number, require_agreement
from safedist._runtime.fingerprints import fingerprint
from safedist._runtime.randomness import streams_preserved
from safedist.errors import SafedistError


class Feed:
    def __init__(self, name: str, loader: Iterable[Any], seed: int, device: torch.device, *, training: bool) -> None:
        self.name, self.loader, self._device = name, loader, device
        place = Place(world.rank(), world.size(), needs_placeholder=training)
        self._source = _source_for(name, loader, place, seed)
        self._open: Generator[Part] | None = None
        self._next = (0, 0)
        self._peeked: list[Part] | None = None
        self.identity = self._identity()
        require_agreement(
            "the data",
            self.identity,
            "Every rank must build the loader that one process would use, over the whole dataset: safedist splits "
            "it. Seed any random split, and sort any list of files.",
        )

    def _identity(self) -> dict[str, int | None]:
        """What must be equal on every rank, and in a resumed run, for batch i to hold the same samples."""
        if not isinstance(self.loader, DataLoader):
            return {}
        dataset = self.loader.dataset
        is_indexed = isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)
        batch_size = self.loader.batch_size or getattr(self.loader.batch_sampler, "batch_size", None)
        return {
            f"the length of {self.name}'s dataset": len(dataset) if isinstance(dataset, Sized) and is_indexed else None,
            f"the batch size of {self.name}": batch_size if isinstance(batch_size, int) else None,
            f"the fingerprint of the indices of {self.name}'s Subset": (
                fingerprint(torch.as_tensor(dataset.indices)) if isinstance(dataset, Subset) else None
            ),
        }

    def batches_per_epoch(self) -> int | None:
        try:
            return len(self.loader) if isinstance(self.loader, Sized) else None
        except TypeError:
            return None

    def read(self, epoch: int, skip: int = 0) -> Generator[Part]:
        with streams_preserved():
            parts: Iterator[Part] = self._source.read(epoch, skip)
        while True:
            with phase(f"loading from {self.name}"), streams_preserved():
                part = next(parts, None)
                if part is None:
                    return
                if part.failure:
                    raise SafedistError(f"on rank {world.rank()}, {part.failure}")
            if self._device.type != "cpu":
                part = part._replace(batch=send_to_device(part.batch, self._device, non_blocking=True))
            yield part

    def peek(self, epoch: int, position: int, count: int) -> list[Part]:
        """The next parts, which `take` will return again. Looking takes nothing from a stream or a sampler."""
        if self._open is None or self._next != (epoch, position):
            self.close()
            self._open, self._next = self.read(epoch, position), (epoch, position)
        if self._peeked is None:
            self._peeked = list(islice(self._open, count))
        if not self._peeked:
            raise SafedistError(
                f"{self.name} has no batch {position} in epoch {epoch}.\nCheck that the dataset is not empty, that "
                "drop_last does not drop its only batch, and that a stream starts again each time it is read."
            )
        return self._peeked

    def take(self, epoch: int, position: int, count: int) -> list[Part]:
        parts = self.peek(epoch, position, count)
        self._peeked, self._next = None, (epoch, position + len(parts))
        return parts

    def close(self) -> None:
        if self._open is not None:
            self._open.close()
        self._open = self._peeked = None


def measure_parts(batches: Iterable[Any]) -> list[Part]:
    """Parts for batches that came from the caller, not from a feed."""
    parts = []
    for batch in batches:
        samples = count_samples(batch)
        samples = 1 if samples is None else samples
        parts.append(Part(batch, samples, sum(gather_number("optimize", samples))))
    return parts


def _source_for(name: str, loader: Any, place: Place, seed: int) -> IndexedParts | StreamParts | ReadyBatchParts:
    if not isinstance(loader, DataLoader):
        if not isinstance(loader, Iterable) or isinstance(loader, torch.utils.data.Dataset):
            raise SafedistError(f"{name} is a {type(loader).__name__}. Give a DataLoader(dataset, batch_size=...).")
        return ReadyBatchParts(loader, place, seed)
    for sampler in samplers_of(loader):
        if isinstance(sampler, DistributedSampler):
            raise SafedistError(
                f"{name} has a DistributedSampler, but safedist splits each batch between the ranks itself.\n"
                f"Write DataLoader(dataset, batch_size=GLOBAL_BATCH_SIZE, shuffle={sampler.shuffle}) in its place."
            )
    # A subclass with its own __iter__ may do anything to its batches, so it has to make them.
    if loader.batch_sampler is None or type(loader).__iter__ is not DataLoader.__iter__:
        return ReadyBatchParts(loader, place, seed)
    return (StreamParts if isinstance(loader.dataset, IterableDataset) else IndexedParts)(loader, place, seed)
