"""Parts of data that cannot be indexed: streams of samples, and iterables of ready-made batches."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import count, islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from safedist._data.cutting import take_samples
from safedist._data.indexed import sample_seed, start_samplers
from safedist._data.parts import Origin, Part, Place, failed_part, with_last_marked
from safedist._data.reloading import Reloaded, copy_of
from safedist._data.walking import count_samples
from safedist._data.whole import Division, Finished, Samples, collated, joined_parts, rows_of
from safedist._data.workers import DatasetProxy, loader_like
from safedist._runtime.communication import broadcast_object, gather_number
from safedist._runtime.fingerprints import fingerprint
from safedist._runtime.randomness import derive_seed, seed_streams
from safedist._runtime.reach import reachable
from safedist._runtime.saved_state import SavedState
from safedist.errors import SafedistError

_ALONE = Place(0, 1, False)


def _seeded(source: Iterable[Any], seed: int) -> Iterator[Any]:
    seed_streams(seed)
    items = iter(source)
    for position in count(1):
        seed_streams(sample_seed(seed, position))
        try:
            item = next(items)
        except StopIteration:
            return
        yield item


class _Unindexed:
    opening: int | None = None
    keeps_state = False
    division: Division = "split"

    def read(self, epoch: int, skip: int) -> Iterator[Part]:
        raise NotImplementedError

    def pass_over(self, epoch: int) -> None:
        deque(self.read(epoch, 0), maxlen=0)

    def _finish(self, source: Any, parts: Iterable[Part], skip: int) -> Iterator[Part]:
        before = None if self.keeps_state else SavedState(reachable([source]))
        for number, (part, is_last) in enumerate(with_last_marked(parts)):
            self.opening = self.opening if number else part.digest
            if is_last and before:
                self.keeps_state = before.has_changed()
            if number >= skip or part.failure:
                yield part._replace(is_last=is_last)


class _Batcher(DatasetProxy, IterableDataset[Part]):
    def __iter__(self) -> Iterator[Part]:
        worker = get_worker_info()
        stream = _seeded(self._dataset, derive_seed(self._seed, worker.id if worker else 0))
        for number in count():
            try:
                samples = list(islice(stream, self._batch_size))
                total = len(samples)
                if total == 0 or (self._drop_last and total < self._batch_size):
                    return
                part = self._part_of(Samples(samples), number, worker)
            except Exception as error:
                yield failed_part(f"reading batch {number} of {type(self._dataset).__name__}", error)
                return
            yield part

    def _part_of(self, samples: Samples, number: int, worker: Any) -> Part:
        division: Division = self._division() if self._is_shared else "split"
        items = samples.items
        own, rows = rows_of(self._place, division, number + (worker.id if worker else 0), len(items))
        part = Part(None, len(own), len(items), fingerprint(items) if number == 0 and self._is_shared else 0)
        # From a worker, the samples would be sent a second time.
        if self._is_shared and (worker is None or number == 0):
            part = part._replace(origin=Origin(samples))
        if division == "whole":
            return part._replace(batch=Finished(self._collate(items)))
        return part._replace(batch=self._collate([items[row] for row in rows]) if rows else None)


class StreamParts(_Unindexed):
    """Every rank reads the whole stream and keeps its part, unless the stream says `shards_itself = True`."""

    def __init__(self, loader: DataLoader[Any], place: Place, seed: int) -> None:
        self._loader, self._place, self._seed = loader, place, seed
        self._is_sharded = getattr(loader.dataset, "shards_itself", False) and place.world_size > 1
        self._batch_size = loader.batch_size or 1
        if self._is_sharded and self._batch_size < place.world_size:
            raise SafedistError(
                f"a stream that shards itself needs a sample for each rank, but batch_size is {self._batch_size} on "
                f"{place.world_size} ranks. The batch size is global: raise it."
            )

    def read(self, epoch: int, skip: int) -> Iterator[Part]:
        loader, place, sharded = self._loader, self._place, self._is_sharded
        if hasattr(loader.dataset, "set_epoch"):
            loader.dataset.set_epoch(epoch)
        batcher = _Batcher(
            loader.dataset,
            _seed=derive_seed(self._seed, "stream", epoch, place.rank if sharded else 0),
            _batch_size=len(place.span(self._batch_size)) if sharded else self._batch_size,
            _place=_ALONE if sharded else place,
            _is_shared=not sharded,
            _division=partial(getattr, self, "division"),
            _drop_last=loader.drop_last,
            _collate=loader.collate_fn,
        )
        parts: Iterable[Part] = loader_like(loader, batcher)
        parts = self._in_step(iter(parts)) if sharded and place.needs_placeholder else parts
        return self._finish(loader.dataset, parts, skip)

    def reload(self, origin: Any, rows: range) -> Reloaded:
        samples, collate = origin.items[rows.start : rows.stop], copy_of(self._loader.collate_fn)
        return Reloaded(lambda cut: collate(samples[cut.start : cut.stop]), samples)

    def whole_batch(self, part: Part) -> Any:
        return collated(self._loader.collate_fn, [part.origin.value]) if part.origin else joined_parts(part)

    @property
    def has_split_ahead(self) -> bool:
        """Says whether workers hold batches that were cut under an earlier division."""
        return bool(self._loader.num_workers) and not self._is_sharded

    def _in_step(self, parts: Iterator[Part]) -> Iterator[Part]:
        """Goes on until the longest shard ends."""
        while True:
            part = next(parts, Part(None, 0, 0))
            if part.failure:
                raise SafedistError(part.failure)
            sizes = gather_number("the sizes of a sharded stream's parts", part.samples)
            if not any(sizes):
                return
            if not all(sizes):
                spare = broadcast_object("a placeholder", part.batch, source=sizes.index(max(sizes)))
                part = part if part.samples else part._replace(batch=spare)
            yield part._replace(total=sum(sizes), largest=max(sizes))


class ReadyBatchParts(_Unindexed):
    """Every rank reads each finished batch, and cuts its rows out."""

    def __init__(self, batches: Iterable[Any], place: Place, seed: int) -> None:
        self._batches, self._place, self._seed = batches, place, seed

    def read(self, epoch: int, skip: int) -> Iterator[Part]:
        if isinstance(self._batches, DataLoader):
            start_samplers(self._batches, self._seed, epoch)
        batches = _seeded(self._batches, derive_seed(self._seed, "batches", epoch))
        return self._finish(self._batches, map(self._cut, batches, count()), skip)

    def reload(self, origin: Any, rows: range) -> Reloaded:
        total = count_samples(origin) or 0
        return Reloaded(lambda cut: take_samples(origin, rows[cut.start : cut.stop], total), [origin])

    def whole_batch(self, part: Part) -> Any:
        return part.origin.value if part.origin else part.batch

    def _cut(self, batch: Any, number: int) -> Part:
        total = count_samples(batch)
        digest = fingerprint(batch) if number == 0 else total or 0
        if self._place.world_size == 1:
            return Part(batch, total or 1, total or 1, digest, origin=Origin(batch) if total else None)
        if self.division != "split":
            size = total or 1
            own = size if self.division == "whole" else len(rows_of(self._place, self.division, number, size)[0])
            return Part(batch if own else None, own, size, digest, origin=Origin(batch) if total else None)
        if not total:
            raise SafedistError(
                f"cannot split a ready-made batch of type {type(batch).__name__} between ranks: it has no rows.\n"
                "Give the trainer a DataLoader with a batch_size or a batch_sampler, so that it can split the samples."
            )
        own = take_samples(batch, self._place.to_load(total), total)
        return Part(own, len(self._place.span(total)), total, digest, origin=Origin(batch))
