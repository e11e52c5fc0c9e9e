"""Parts of a map-style dataset: every rank works out each batch's indices, and loads only its own."""

import pickle
import zlib
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any, Literal, NamedTuple, cast

import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, Subset, TensorDataset, default_collate

from safedist._data.own_draws import OwnDraws
from safedist._data.parts import Origin, Part, Place, failed_part, with_last_marked
from safedist._data.reloading import Reloaded, digest_of, on_a_copy
from safedist._data.whole import Division, Finished, Samples, collated, joined_parts, rows_of
from safedist._data.workers import DatasetProxy, loader_like
from safedist._runtime.communication import gather_objects
from safedist._runtime.randomness import capture_streams, derive_seed, restore_streams, seed_streams, streams_preserved
from safedist._runtime.reach import generators_among, reachable
from safedist._runtime.saved_state import SavedState
from safedist.errors import SafedistError

_BATCHES_DRAWN_AT_ONCE = 32
_SAMPLES_LOADED_TWICE = 4


def sample_seed(epoch_seed: int, position: int) -> int:
    # An odd multiplier gives every place in an epoch a seed of its own.
    return (epoch_seed + position * 0x9E3779B1) % 2**32


def samplers_of(loader: DataLoader[Any]) -> list[Any]:
    found = [loader.batch_sampler, loader.sampler, getattr(loader.batch_sampler, "sampler", None)]
    return list({id(sampler): sampler for sampler in found if sampler is not None}.values())


def start_samplers(loader: DataLoader[Any], seed: int, epoch: int) -> None:
    for sampler in samplers_of(loader):
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
        # A generator that ran on from epoch to epoch would shuffle a resumed run differently.
        if hasattr(getattr(sampler, "generator", None), "manual_seed"):
            sampler.generator.manual_seed(derive_seed(seed, "generator", epoch))


class _Order(NamedTuple):
    indices: list[Any]
    epoch_seed: int
    position: int
    part: Part
    form: Literal["part", "samples", "finished"] = "part"
    """What the worker makes of them: this rank's batch, samples for the whole one, or the whole one itself."""


class _Origin(Origin):
    samples: Samples | None = None
    """This rank's, if the dataset could not give them again."""

    @property
    def indices(self) -> list[Any]:
        """Returns those of the global batch, which the message on a skipped step names."""
        return self.value[0]


class _PartLoader(DatasetProxy):
    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, order: _Order) -> Part:
        samples = self._load_own(order)
        if isinstance(samples, Part):
            return samples
        part, is_own = order.part, len(order.indices) < order.part.total
        if order.form == "samples":
            return part._replace(batch=Samples(samples))
        if self._draws.is_seeded and self._collate is not default_collate:
            cast(_Origin, part.origin).samples = Samples(samples[: part.samples])
        if not order.indices:
            return part
        try:
            batch = self._collate(samples)
        except Exception as error:
            what = f"collating samples {order.indices}"
            if not is_own:
                return failed_part(what, error)
            what += (
                f" (collate_fn gets only this rank's {len(order.indices)} of the batch's {part.total}, so "
                "one that drops bad samples may be left with none; with whole_batch=True it gets all)"
            )
            return part._replace(batch=Samples([], failed_part(what, error).failure))
        return part._replace(batch=Finished(batch) if order.form == "finished" else batch)

    def _load_own(self, order: _Order) -> Any:
        indices, _, position = cast(Origin, order.part.origin).value
        if self._fetches_batches_only or not self._draws.needs_whole_batch(order.epoch_seed, len(indices)):
            samples = self.load(order) if order.indices else []
        else:
            whole, start = self.load(order._replace(indices=indices, position=position)), order.position - position
            samples = whole if isinstance(whole, Part) else whole[start : start + len(order.indices)]
        failure = self._draws.note_batch()
        return Part(None, 0, 0, failure=failure) if failure else samples

    def load(self, order: _Order) -> Any:
        """The samples, or a part that has failed."""
        if self._fetches_batches_only:
            seed_streams(sample_seed(order.epoch_seed, order.position))
            return self._dataset.__getitems__(order.indices)
        samples: list[Any] = []
        for position, index in enumerate(order.indices, order.position):
            # The collate function may draw too, so the last sample is always seeded.
            if self._may_draw or len(samples) + 1 == len(order.indices):
                seed_streams(sample_seed(order.epoch_seed, position))
            try:
                samples.append(self._dataset[index])
            except Exception as error:
                return failed_part(f"loading sample {index} of {type(self._dataset).__name__}", error)
        return samples


def _part_loader(dataset: Any, collate: Any, draws: OwnDraws | None = None) -> _PartLoader:
    kind = type(_under_subsets(dataset))
    batches_only = getattr(kind, "__getitem__", Dataset.__getitem__) is Dataset.__getitem__
    return _PartLoader(
        dataset, _collate=collate, _draws=draws, _may_draw=kind is not TensorDataset, _fetches_batches_only=batches_only
    )


class IndexedParts:
    division: Division = "split"

    def __init__(self, loader: DataLoader[Any], place: Place, seed: int) -> None:
        self._loader, self._place, self._seed = loader, place, seed
        self.opening: int | None = None
        samplers = samplers_of(loader)
        is_custom = any(type(sampler).__module__ != BatchSampler.__module__ for sampler in samplers)
        seeded = [getattr(sampler, "generator", None) for sampler in samplers]
        own = generators_among(reachable(samplers, lambda value: value is not loader.dataset))
        has_own = any(not isinstance(generator, torch.Generator) or generator not in seeded for generator in own)
        self.keeps_state = has_own or (is_custom and not any(hasattr(sampler, "set_epoch") for sampler in samplers))
        self.draws = OwnDraws(loader.dataset)
        self._part_loader = _part_loader(loader.dataset, loader.collate_fn, self.draws)
        self._orders = _Orders()
        self._parts: DataLoader[Any] | None = None

    def end_workers(self) -> None:
        """They end with the loader that has started them."""
        self._parts = None

    def read(self, epoch: int, skip: int) -> Iterator[Part]:
        self._orders.pending = islice(self._plan(epoch), skip, None)
        if self._parts is None:
            lasting = self._loader.persistent_workers
            self._parts = loader_like(self._loader, self._part_loader, sampler=self._orders, persistent_workers=lasting)
        yield from self._parts

    def first_part_unloaded(self) -> Part | None:
        # Its sampler may not be touched.
        indices = list(range(min(len(cast(Any, self._loader.dataset)), self._loader.batch_size or 16)))
        return Part(None, 0, len(indices), origin=Origin((indices, self._seed, 0)))

    def reload(self, origin: Any, rows: range) -> Reloaded | None:
        order = _order_for(origin, rows)
        return on_a_copy(
            (self._loader.dataset, self._loader.collate_fn), lambda copy: self._reload(copy[0], copy[1], order)
        )

    def _reload(self, dataset: Any, collate: Any, order: _Order) -> Reloaded | None:
        loader, shared = _part_loader(dataset, collate), SavedState(generators_among(reachable([dataset])))
        try:
            samples = _loaded(loader, order)
            if not isinstance(samples, list) or len(samples) != len(order.indices):
                return None
            # A generator of its own shows as a sample that is not the same twice. One may be out of sight.
            is_few = not (shared.has_drawn() or loader._fetches_batches_only)
            again = loader.load(order._replace(indices=order.indices[: _SAMPLES_LOADED_TWICE if is_few else None]))
            has_drawn = digest_of(again) != digest_of(samples[: len(again)])
        finally:
            # Those that are globals of the program are not copied.
            shared.restore()
        repeats_draws = has_drawn and (loader._fetches_batches_only or not self.draws.is_seeded)
        return Reloaded(lambda cut: collate(samples[cut.start : cut.stop]), samples, has_drawn, repeats_draws)

    def whole_batch(self, part: Part) -> Any:
        """Every rank calls this, also for a part that was loaded before the division changed."""
        origin, form = cast(_Origin, part.origin), self._whole_form()
        if form == "part":
            return joined_parts(part)
        own = part.batch if isinstance(part.batch, Samples) and not part.batch.failure else origin.samples
        if own is None:
            rows = range(part.total) if form == "finished" else self._place.span(part.total)
            with streams_preserved():
                order = _order_for(origin.value, rows)
                items = on_a_copy(self._loader.dataset, lambda copy: _loaded(_part_loader(copy, None), order))
                if form == "finished":
                    return self._loader.collate_fn(items)
                own = Samples(items)
        return collated(self._loader.collate_fn, gather_objects("the samples of a batch", own))

    def pass_over(self, epoch: int) -> None:
        deque(self._draw_batches(epoch), maxlen=0)

    def _plan(self, epoch: int) -> Iterator[_Order]:
        epoch_seed, position = derive_seed(self._seed, "samples", epoch), 0
        for number, (indices, is_last) in enumerate(with_last_marked(self._draw_batches(epoch))):
            total, form = len(indices), self._whole_form() if self.division == "whole" else "part"
            own, rows = rows_of(self._place, self.division, number, total)
            rows = {"part": rows, "samples": own, "finished": range(total)}[form]
            part = Part(None, len(own), total, zlib.crc32(pickle.dumps(indices)), is_last)
            part = part._replace(origin=_Origin((indices, epoch_seed, position)))
            self.opening = self.opening if position else part.digest
            yield _Order(indices[rows.start : rows.stop], epoch_seed, position + rows.start, part, form)
            position += total

    def _whole_form(self) -> Literal["part", "samples", "finished"]:
        if self._part_loader._fetches_batches_only:
            return "finished"
        # The default works row by row, so the workers can still collate.
        return "part" if self._loader.collate_fn is default_collate else "samples"

    def _draw_batches(self, epoch: int) -> Iterator[list[Any]]:
        """The batch sampler's output, under a random stream that nothing else touches."""
        with streams_preserved():
            seed_streams(derive_seed(self._seed, "order", epoch))
            start_samplers(self._loader, self._seed, epoch)
            batches, stream = iter(cast(Any, self._loader.batch_sampler)), capture_streams()
        while True:
            with streams_preserved():
                restore_streams(stream)
                drawn = [_plain_indices(batch) for batch in islice(batches, _BATCHES_DRAWN_AT_ONCE)]
                stream = capture_streams()
            yield from filter(None, drawn)
            if len(drawn) < _BATCHES_DRAWN_AT_ONCE:
                return


def _order_for(origin: Any, rows: range) -> _Order:
    indices, epoch_seed, position = origin
    return _Order(indices[rows.start : rows.stop], epoch_seed, position + rows.start, Part(None, 0, 0))


def _loaded(loader: _PartLoader, order: _Order) -> Any:
    samples = loader.load(order)
    if isinstance(samples, Part):
        raise SafedistError(str(samples.failure))
    return samples


class _Orders:
    """The sampler of the working loader, which lives on from one epoch to the next for its persistent workers."""

    pending: Iterator[_Order]

    def __iter__(self) -> Iterator[_Order]:
        return self.pending


def _plain_indices(batch: Any) -> list[Any]:
    return [index.tolist() if hasattr(index, "tolist") else index for index in batch]


def _under_subsets(dataset: Any) -> Any:
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return dataset
