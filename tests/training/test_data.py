"""Batch i holds the same samples, augmented alike, at any number of ranks and workers."""

import random
from collections import UserDict, defaultdict
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    get_worker_info,
)

from safedist import all_gather
from tests.training.cases import Case, CaseTrainer, assert_close, assert_same, error_of, fit, rows
from tests.training.loaders import Augmented, Sampled, Stream, Streamed


class Shuffled(Case):
    samples, steps, options = 22, 8, None

    def dataset(self):
        return Augmented(self.samples)

    def loader(self):
        return DataLoader(self.dataset(), self.batch_size, **{"shuffle": True, **(self.options or {})})


class Recorder(CaseTrainer):
    def train_step(self, batches):
        (batch,) = batches
        self.seen.append([all_gather(field) for field in batch])
        super().train_step(batches)


def global_batches(case):
    trainer = case.trainer(Recorder)
    trainer.seen = []
    trainer.fit()
    return trainer.seen, getattr(trainer.train_loader.dataset, "reads", None)


@pytest.fixture(scope="module")
def alone(pools):
    return pools[1].run(global_batches, Shuffled())[0][0]


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}], ids=str)
def test_order_and_augmentation_depend_on_neither_ranks_nor_workers(ranks, alone, options):
    torch.testing.assert_close(ranks.run(global_batches, Shuffled(options=options))[-1][0], alone, rtol=0, atol=0)


def test_workers_that_are_spawned_give_the_same_batches(pools, alone):
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"}
    torch.testing.assert_close(pools[1].run(global_batches, Shuffled(options=options))[0][0], alone, rtol=0, atol=0)


def test_each_epoch_holds_each_sample_once_in_a_new_order_with_new_draws(pools, alone):
    x, _, order = map(torch.cat, zip(*alone, strict=True))
    assert sorted(order[:22].tolist()) == sorted(order[22:].tolist()) == list(range(22))
    assert order[:22].tolist() != order[22:].tolist()
    draws = (x - rows(22).tensors[0][order])[:, :3]
    assert len(draws.unique()) == 44 * 3
    other_seed = pools[1].run(global_batches, Shuffled(seed=1))[0][0]
    assert other_seed[0][2].tolist() != alone[0][2].tolist()


def test_a_dataset_is_read_once_in_total(ranks):
    reads = [index for _, own in ranks.run(global_batches, Shuffled(samples=21, steps=3)) for index in own]
    assert sorted(reads) == list(range(21))


def test_drop_last_drops_the_short_global_batch(ranks):
    seen, _ = ranks.run(global_batches, Shuffled(options={"drop_last": True}))[0]
    assert [len(batch[0]) for batch in seen] == [7] * 8


@pytest.mark.parametrize("kind", ["batch sampler", "weighted", "own generator"])
def test_custom_samplers_give_the_plain_loops_weights_on_their_batches(ranks, kind):
    case = Sampled(kind=kind)
    model = case.build_model()
    optimizer = case.optimizer(model)
    scheduler = case.scheduler(optimizer)
    for batch in ranks.run(global_batches, case)[0][0]:
        optimizer.zero_grad()
        case.loss(model, batch, 0).backward()
        optimizer.step()
        scheduler.step()
    assert_close(ranks.run(fit, case)[-1][0], model.state_dict())


@pytest.mark.parametrize("samples, accumulation", [(22, 1), (21, 2), (1, 1)])
def test_a_stream_whose_length_the_ranks_do_not_divide(ranks, samples, accumulation):
    assert_same(ranks, Streamed(samples=samples, accumulation=accumulation))


class SplitByWorker(Stream):
    def __iter__(self):
        worker = get_worker_info()
        return (self.rows[index] for index in range(worker.id, len(self.rows), worker.num_workers))


class SplitByRank(Stream):
    """The first rank's shard is much the longest."""

    def __iter__(self):
        rank, size = dist.get_rank(), dist.get_world_size()
        return (self.rows[index] for index in range(len(self.rows)) if (index % size if index < 9 else 0) == rank)


class Sharded(Case):
    kind, declared = SplitByRank, True

    def loader(self):
        stream = self.kind(self.samples)
        stream.shards_itself = self.declared
        return DataLoader(stream, 6, num_workers=2 * (self.kind is SplitByWorker))


@pytest.mark.parametrize("kind", [SplitByRank, SplitByWorker])
def test_a_sharded_stream_gives_each_sample_once(ranks, kind):
    seen, _ = ranks.run(global_batches, Sharded(kind=kind, declared=kind is SplitByRank, max_epochs=1, steps=99))[0]
    assert sorted(torch.cat([batch[2] for batch in seen]).tolist()) == list(range(22))


def test_a_stream_that_shards_itself_in_secret_is_named(ranks):
    assert "shards_itself = True" in error_of(ranks, Sharded(declared=False))


class Pair(NamedTuple):
    x: torch.Tensor
    y: torch.Tensor


def as_pair(samples):
    return Pair(torch.stack([x for x, _, _ in samples]), torch.stack([y for _, y, _ in samples]))


class Collated(Case):
    ready_made = False

    def loader(self):
        loader = DataLoader(self.dataset(), self.batch_size, collate_fn=as_pair)
        return list(loader) if self.ready_made else loader


@pytest.mark.parametrize("ready_made", [False, True])
def test_collate_functions_and_lists_of_batches(ranks, ready_made):
    assert_same(ranks, Collated(ready_made=ready_made))


class Fields(UserDict):
    """As a tokenizer's output, which gives its keys as attributes too."""

    x = property(lambda self: self["x"])
    y = property(lambda self: self["y"])


class Tokenized(Case):
    def loader(self):
        return [Fields(x=x, y=y) for x, y, _ in super().loader()]

    def loss(self, model, batch, step):
        return super().loss(model, (batch.x, batch.y), step)

    def plain_loss(self, model, batch, step):
        return super().loss(model, batch, step)


def test_a_ready_made_tokenizer_output_keeps_its_class_when_it_is_split(ranks):
    assert_same(ranks, Tokenized())


class AttributeDict(dict):
    def __init__(self, *args, **fields):
        super().__init__(*args, **fields)
        self.__dict__ = self


class WithAttributes(Tokenized):
    def loader(self):
        return [AttributeDict(batch) for batch in super().loader()]


class WithDefaults(Tokenized):
    def loader(self):
        return [defaultdict(list, batch) for batch in super().loader()]

    def loss(self, model, batch, step):
        return self.plain_loss(model, (batch["x"], batch["y"]), step)


@pytest.mark.parametrize("case", [WithAttributes, WithDefaults])
def test_a_ready_made_dict_of_another_class_is_split(ranks, case):
    assert_same(ranks, case())


def draws_between_steps(loads_at_random):
    class Drawing(CaseTrainer):
        def compute_loss(self, batch):
            draws[self.step] = torch.rand(()).item(), np.random.rand(), random.random()
            return super().compute_loss(batch)

    draws = {}
    (Shuffled() if loads_at_random else Case(steps=8)).trainer(Drawing).fit()
    return draws


def test_each_rank_has_its_own_random_stream_which_loading_leaves_alone(pools):
    first, second = pools[2].run(draws_between_steps, True)
    assert [first, second] == pools[2].run(draws_between_steps, False)
    assert len({draw for draws in (*first.values(), *second.values()) for draw in draws}) == 2 * 8 * 3


class OwnBatches(Case):
    kind = dict

    def loader(self):
        return [self.kind(x=rows(6, seed=dist.get_rank()).tensors[0])]

    def loss(self, model, batch, step):
        return model(batch["x"]).mean()


@pytest.mark.parametrize("kind", [dict, UserDict])
def test_ready_made_batches_that_differ_between_ranks_are_named_in_any_mapping(pools, kind):
    assert "the ranks disagree on which samples the global batch holds" in error_of(pools[2], OwnBatches(kind=kind))


class Faulty(Case):
    fault = None

    def loader(self):
        if self.fault == "sampler":
            return DataLoader(self.dataset(), 7, sampler=DistributedSampler(self.dataset()))
        if self.fault == "length":
            return DataLoader(rows(22 + dist.get_rank()), 7)
        if self.fault == "order":
            return DataLoader(self.dataset(), 7, sampler=np.random.default_rng(dist.get_rank()).permutation(22))
        return self.dataset() if self.fault == "dataset" else DataLoader(rows(3), 7, drop_last=True)


@pytest.mark.parametrize(
    "fault, words",
    [
        ("sampler", "Write DataLoader(dataset, batch_size=GLOBAL_BATCH_SIZE, shuffle=True)"),
        ("length", "the length of train_loader's dataset: 22 on rank 0; 23 on rank 1"),
        ("order", "the ranks disagree on which samples the global batch holds"),
        ("dataset", "train_loader is a TensorDataset. Give a DataLoader"),
        ("empty", "drop_last does not drop its only batch"),
    ],
)
def test_loaders_that_cannot_be_split_are_named(pools, fault, words):
    assert words in error_of(pools[2], Faulty(fault=fault))
