"""Reading the user's single-process loader as this rank's parts, from any place in any epoch."""

import atexit
import itertools
import weakref
from collections.abc import Generator, Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset, default_collate

from safedist._data.indexed import IndexedParts, samplers_of
from safedist._data.layout import Layout
from safedist._data.loader_state import LoaderState
from safedist._data.moving import to_device
from safedist._data.parts import Part, Place
from safedist._data.reloading import Reloaded
from safedist._data.streams import ReadyBatchParts, StreamParts
from safedist._data.walking import count_samples
from safedist._data.whole import CollateError, Division, Finished, Samples
from safedist._runtime import world
from safedist._runtime.activity import phase
from safedist._runtime.communication import gather_number, require_agreement
from safedist._runtime.fingerprints import fingerprint
from safedist._runtime.randomness import streams_preserved
from safedist._runtime.reach import generators_among, reachable
from safedist.errors import SafedistError

_numbers = itertools.count()


class Feed:
    def __init__(
        self,
        name: str,
        loader: Any,
        seed: int,
        device: torch.device,
        *,
        training: bool,
        resume_settings: str | None = None,
    ) -> None:
        self.name, self.loader, self._device = name, loader, device
        place = Place(world.rank(), world.size(), needs_placeholder=training)
        self._source = _source_for(name, () if loader is None else loader, place, seed)
        self.has_default_collate = isinstance(loader, DataLoader) and loader.collate_fn is default_collate
        self._layout = None if self.has_ready_batches else Layout(loader.collate_fn, self._source.reload)
        self._has_lasting_workers = isinstance(self._source, IndexedParts) and loader.persistent_workers
        if isinstance(loader, DataLoader) and loader.persistent_workers:
            # The collector would close their queues before it asked them to end, and then wait seconds for each.
            weakref.finalize(self, id, self._source)
        self._open: Generator[Part] | None = None
        self._next = self._latest = (0, 0)
        self._peeked: list[Part] | None = None
        self.number = next(_numbers)
        self._is_for_training, self._next_epoch = training, 0
        self._state = LoaderState(name, loader if training else None, may_differ=resume_settings == "new")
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
        is_indexed = not isinstance(dataset, IterableDataset)
        batch_size = self.loader.batch_size or getattr(self.loader.batch_sampler, "batch_size", None)
        return {
            f"the length of {self.name}'s dataset": _length_of(dataset) if is_indexed else None,
            f"the batch size of {self.name}": batch_size if isinstance(batch_size, int) else None,
            f"the fingerprint of the indices of {self.name}'s Subset": (
                fingerprint(_as_tensor(dataset.indices)) if isinstance(dataset, Subset) else None
            ),
        }

    def batches_per_epoch(self) -> int | None:
        return _length_of(self.loader)

    def read(self, epoch: int, skip: int = 0, *, in_turn: bool = False) -> Generator[Part]:
        """With `in_turn`, one rank after the other gets a whole batch, and the others a part without samples."""
        if not self._is_for_training:
            self._source.division = "in turn" if in_turn else "split"
        with phase(f"loading from {self.name}"), streams_preserved():
            if self._is_for_training and self._source.keeps_state:
                # Such a sampler or stream reaches its state for this epoch only by going through the ones before.
                for earlier in range(self._next_epoch, epoch):
                    self._source.pass_over(earlier)
            self._next_epoch = epoch + 1
            parts: Iterator[Part] = self._source.read(epoch, skip)
        while True:
            with phase(f"loading from {self.name}"), streams_preserved():
                part = next(parts, None)
                if part is None:
                    return
                if self._has_lasting_workers:
                    # With pinned memory torch waits seconds for each at exit, in hooks that this must come before.
                    self._has_lasting_workers = False
                    atexit.register(_end_workers, weakref.ref(self))
                if part.failure:
                    raise SafedistError(f"on rank {world.rank()}, {part.failure}")
                if not self._is_for_training:
                    require_collated([part])
            part = self._layout.attach_to(part) if self._layout else part
            yield part if isinstance(part.batch, Samples) else part._replace(batch=self.to_device(part.batch))

    def divide(self, division: Division) -> None:
        """Sets how the batches that are loaded from now on are divided. `whole` takes parts of any division."""
        source, earlier = self._source, self._source.division
        source.division = division
        if division != earlier and (division != "whole" or getattr(source, "has_split_ahead", False)):
            self.close()

    def whole(self, parts: list[Part]) -> list[Part]:
        """Returns the global batches of the parts that were taken last. Every rank calls this."""
        is_stale = self._source.division == "whole" and getattr(self._source, "has_split_ahead", False)
        if is_stale and not isinstance(parts[0].batch, Finished):
            parts = self.take(*self._latest, len(parts))
        with phase(f"loading from {self.name}"):
            try:
                batches = list(map(self._whole_batch, parts))
            except ValueError as error:
                raise SafedistError(
                    f"the ranks' parts of a batch of {self.name} cannot be joined into the whole batch: {error}.\n"
                    "Give every sample the same fields and shapes, or use a map-style dataset with a collate_fn."
                ) from None
        pairs = zip(parts, batches, strict=True)
        return [part._replace(batch=self.to_device(batch), samples=part.total, largest=0) for part, batch in pairs]

    def _whole_batch(self, part: Part) -> Any:
        return part.batch.batch if isinstance(part.batch, Finished) else self._source.whole_batch(part)

    def to_device(self, batch: Any) -> Any:
        return batch if self._device.type == "cpu" else to_device(batch, self._device)

    @property
    def has_ready_batches(self) -> bool:
        return isinstance(self._source, ReadyBatchParts)

    def first_part_unloaded(self) -> Part | None:
        if isinstance(self._source, IndexedParts) and self.identity[f"the length of {self.name}'s dataset"]:
            return self._source.first_part_unloaded()
        return None

    def reload(self, part: Part, rows: range) -> Reloaded | None:
        return None if part.origin is None else self._source.reload(part.origin.value, rows)

    def peek(self, epoch: int, position: int, count: int) -> list[Part]:
        """The next parts, which `take` will return again. Looking takes nothing from a stream or a sampler."""
        if self._open is None or self._next != (epoch, position):
            self.close()
            self._open, self._next = self.read(epoch, position), (epoch, position)
        if self._peeked is None:
            self._latest = epoch, position
            self._peeked = list(islice(self._open, count))
            self._state.check(epoch, position, self._source.opening)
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

    def state_dict(self) -> dict[str, Any]:
        return {"keeps_state": self._source.keeps_state, **self._state.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if (keeps_state := state["keeps_state"]) is None:
            # Where it is not known, a generator in the sampler or the stream is taken for state.
            keeps_state = not self._state.generators and bool(generators_among(reachable([self.loader])))
        self._source.keeps_state |= keeps_state
        self._state.load_state_dict(state)

    def end_workers(self) -> None:
        self.close()
        if isinstance(self._source, IndexedParts):
            self._source.end_workers()

    def close(self) -> None:
        if self._open is not None:
            self._open.close()
        self._open = self._peeked = None


def _end_workers(reference: "weakref.ref[Feed]") -> None:
    if feed := reference():
        feed.end_workers()


def require_collated(parts: list[Part]) -> None:
    for part in parts:
        if isinstance(part.batch, Samples):
            raise CollateError(f"on rank {world.rank()}, {part.batch.failure}")


def measure_parts(batches: Iterable[Any]) -> list[Part]:
    """Parts for batches that came from the caller, not from a feed."""
    parts = []
    for batch in batches:
        samples = count_samples(batch)
        samples = 1 if samples is None else samples
        sizes = gather_number("optimize", samples)
        parts.append(Part(batch, samples, sum(sizes), largest=max(sizes)))
    return parts


def _length_of(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError, OverflowError, ValueError):
        return None


def _as_tensor(indices: Any) -> torch.Tensor:
    # NumPy reads a long list several times as fast.
    return (indices if isinstance(indices, torch.Tensor) else torch.from_numpy(np.array(indices))).long()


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
