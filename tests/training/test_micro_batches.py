"""`micro_batch_size` and `recompute` change the memory that a step needs, and never its result."""

import copy
import gc
import queue
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, default_collate

from safedist import Mean, all_gather, all_sum
from tests.run_folder import log_of
from tests.training.cases import Case, CaseTrainer, assert_close, assert_same, collected_warnings, error_of, fit, layers
from tests.training.losses import Contrastive, Mixed
from tests.training.norms import Normed


def same(value):
    return value


def chained(model, x, y, index, gather, total):
    centred = model[0](x) - total(model[0](x).sum(0)) / total(torch.tensor(len(x)))
    return gather(model[2](centred.tanh()) - y).square().logsumexp(0).mean()


def local_anchors(model, x, y, index, gather, total):
    features = model(x)
    return (features @ gather(features).T).logsumexp(1).mean() + gather(y).std() * features.mean()


def hardest(model, x, y, index, gather, total):
    """It fails on one micro-batch's rows alone, and its later calls depend on an earlier one."""
    errors = (model(x) - y).square().sum(1)
    threshold = gather(errors.detach()).topk(2).values[-1]
    return total(errors[errors >= threshold].sum()) / total((errors >= threshold).sum())


FORMULAS = {
    "scalar": lambda model, x, y, *_: F.mse_loss(model(x), y),
    "labels": lambda model, x, y, *_: F.cross_entropy(model(x), y.argmax(1)),
    "ignored labels": lambda model, x, y, *_: F.cross_entropy(model(x), y.argmax(1), ignore_index=2),
    "summed labels": lambda model, x, y, *_: F.cross_entropy(model(x) / 4, y.argmax(1), reduction="sum"),
    "chained": chained,
    "local anchors": local_anchors,
    "hardest": hardest,
}


class Formula(Case):
    name, steps, samples, since = "scalar", 5, 23, 0

    def loss(self, model, batch, step):
        return FORMULAS[self.name if step >= self.since else "scalar"](model, *batch, all_gather, all_sum)

    def plain_loss(self, model, batch, step):
        return FORMULAS[self.name if step >= self.since else "scalar"](model, *batch, same, same)


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize("world_size, size", [(1, 3), (3, 2), (3, 1)])
def test_micro_batches_equal_the_plain_loop(pools, name, world_size, size):
    assert assert_same(pools[world_size], Formula(name=name, micro_batch_size=size)) == []


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize(
    "case",
    [
        Mixed(accumulation=2, steps=4, micro_batch_size=2),
        Contrastive(steps=5, micro_batch_size=2),
        Formula(name="local anchors", since=2, micro_batch_size=2),
    ],
    ids=["means and accumulation", "contrastive", "a gather that comes later"],
)
def test_terms_of_every_kind(pools, world_size, case):
    assert assert_same(pools[world_size], case) == []


class RareTerm(Case):
    steps = 5

    def loss(self, model, batch, step):
        output, chosen = model(batch[0]), batch[2] == 9
        rare = Mean(output[chosen].square().sum(), 1) if chosen.any() else None
        return {"all": all_gather(output).logsumexp(0).mean(), "rare": rare}

    def plain_loss(self, model, batch, step):
        output = model(batch[0])
        return output.logsumexp(0).mean() + output[batch[2] == 9].square().sum()


def test_a_term_that_one_micro_batch_has(pools):
    assert assert_same(pools[2], RareTerm(micro_batch_size=2)) == []


class Queued(Case):
    """A momentum teacher, a queue of gathered keys and spectral norm all move once in a step, inside the loss."""

    steps = 5

    def model(self):
        model = layers(student=nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), head=None)
        model.teacher = copy.deepcopy(model.head).requires_grad_(False)
        model.register_buffer("queue", torch.randn(9, 4))
        return model

    def formula(self, model, batch, gather):
        for own, taught in zip(model.teacher.parameters(), model.head.parameters(), strict=True):
            own.data.lerp_(taught.data, 0.3)
        keys = gather(model.teacher(batch[1].mul_(2)))
        scores = model.head(model.student(batch[0])) @ torch.cat([keys, model.queue]).T
        model.queue = torch.cat([keys, model.queue])[:9]
        return scores.logsumexp(1).mean()

    def loss(self, model, batch, step):
        return self.formula(model, batch, all_gather)

    def plain_loss(self, model, batch, step):
        return self.formula(model, batch, same)


@pytest.mark.parametrize("world_size", [1, 3])
def test_what_the_loss_changes_moves_once(pools, world_size):
    assert assert_same(pools[world_size], Queued(micro_batch_size=2)) == []


class Offsets(CaseTrainer):
    def compute_loss(self, batch):
        first = all_gather(torch.tensor([len(batch[0])]))[: self.rank].sum()
        scores = self.model(batch[0]) @ all_gather(self.model(batch[1])).T
        return F.cross_entropy(scores, first + torch.arange(len(scores)))


def fit_with(case, kind):
    trainer = case.trainer(kind)
    trainer.fit()
    return trainer.model.state_dict()


def test_each_micro_batch_counts_as_a_rank(pools):
    assert_close(pools[2].run(fit_with, Case(steps=3, micro_batch_size=2), Offsets)[1], Contrastive(steps=3).expected())


class Balanced(CaseTrainer):
    def train_step(self, batches):
        def losses(batch):
            output = self.model(batch[0])
            errors = (output - batch[1]).square()[batch[1] > 0]
            return {"a": all_gather(output).logsumexp(0).mean(), "b": Mean(errors.sum(), len(errors))}

        self.optimize(losses, batches, combine=lambda rows: F.normalize(rows).sum(0))


def test_combine_gets_the_whole_parts_gradients(pools):
    (whole,) = pools[1].run(fit_with, Case(steps=3), Balanced)
    assert_close(pools[3].run(fit_with, Case(steps=3, micro_batch_size=1), Balanced)[2], whole)


def sizes_of_calls(kind, **settings):
    # Trial passes would undo what they add to a list.
    sizes = queue.Queue()

    class Counting(CaseTrainer):
        def compute_loss(self, batch):
            sizes.put((self.step, len(batch[0])))
            return super().compute_loss(batch)

    kind(steps=2, **settings).trainer(Counting).fit()
    return [size for step, size in sizes.queue if step == 1]


def test_only_a_loss_with_collectives_pays_for_more_passes(pools):
    assert pools[2].run(sizes_of_calls, Case, micro_batch_size=3) == [[2, 2], [3]]
    assert pools[1].run(sizes_of_calls, Contrastive, micro_batch_size=4) == [[3, 4] * 3]


class Dropping(Case):
    def model(self):
        return nn.Sequential(nn.Linear(4, 6), nn.Dropout(), nn.Linear(6, 4))

    def loss(self, model, batch, step):
        return all_gather(model(batch[0]) * np.random.rand()).logsumexp(0).mean()


def dropout_in_micro_batches():
    """The plain loop draws for the same micro-batches, in the same order."""
    case = Dropping(steps=1, micro_batch_size=4, split_check="off")
    trainer, model, (x, _, _) = case.trainer(), case.build_model(), next(iter(case.loader()))
    streams = torch.get_rng_state(), np.random.get_state()
    trainer.fit()
    torch.set_rng_state(streams[0])
    np.random.set_state(streams[1])
    torch.cat([model(own) * np.random.rand() for own in (x[:3], x[3:])]).logsumexp(0).mean().backward()
    case.optimizer(model).step()
    return trainer.model.state_dict(), model.state_dict()


def test_every_pass_over_a_micro_batch_makes_the_same_draws(pools):
    assert_close(*pools[1].run(dropout_in_micro_batches)[0])


@dataclass(frozen=True)
class Record:
    images: list
    targets: dict


class Records(Case):
    def loader(self):
        def collate(samples):
            return Record([x for x, _, _ in samples], {"y": torch.stack([y for _, y, _ in samples]), "kind": "points"})

        return DataLoader(self.dataset(), self.batch_size, collate_fn=collate)

    def loss(self, model, batch, step):
        return F.mse_loss(model(torch.stack(batch.images)), batch.targets.pop("y"))

    def plain_loss(self, model, batch, step):
        return super().loss(model, batch, step)


def test_a_dataclass_of_lists_and_mappings_is_cut(pools):
    assert_same(pools[2], Records(steps=4, micro_batch_size=3))


class Unstacked(Case):
    def loader(self):
        return DataLoader(self.dataset(), self.batch_size, collate_fn=list)

    def loss(self, model, batch, step):
        return super().loss(model, default_collate(batch), step)

    def plain_loss(self, model, batch, step):
        return super().loss(model, batch, step)


def test_a_list_of_as_many_samples_as_each_has_fields_is_cut_by_sample(pools):
    assert_same(pools[1], Unstacked(steps=2, batch_size=3, micro_batch_size=1))


class Nodes(Case):
    def loader(self):
        return DataLoader(self.dataset(), 7, collate_fn=lambda samples: {"nodes": torch.cat([x for x, *_ in samples])})


class Unsteady(Case):
    def loss(self, model, batch, step):
        return all_gather(model(batch[0]) * np.random.default_rng().random()).square().mean()


class Dice(Case):
    def loss(self, model, batch, step):
        return 1 / model(batch[0]).sigmoid().sum()


@pytest.mark.parametrize(
    "case, words",
    [
        (Nodes(micro_batch_size=2), "batch['nodes'] has 28 rows, and this rank's part has 7 samples"),
        (Unsteady(micro_batch_size=2), "call 1 of all_gather or all_sum got other values"),
        (Normed(micro_batch_size=2), "batch norm in training mode, as in 2"),
        (Normed(micro_batch_size="auto"), "Use recompute in its place, freeze those layers with .eval(), or"),
        (Dice(micro_batch_size=2, split_check="error"), "the term loss is"),
        (Case(recompute="block*"), "no module matches 'block*'.\nThe names include 0, 1 and 2"),
    ],
    ids=["rows", "replay", "batch norm", "auto", "split", "pattern"],
)
def test_what_cannot_be_exact_is_named(pools, case, words):
    assert words in error_of(pools[1], case)


def test_frozen_batch_norm_goes_in_micro_batches(pools):
    assert_same(pools[2], Normed(norm="frozen", steps=4, micro_batch_size=2))


class Tight(CaseTrainer):
    """From its third step on, the last rank has room for so many samples."""

    def compute_loss(self, batch):
        self.log("rows", 1.0 * len(batch[0]))
        loss, case = super().compute_loss(batch), self.case
        is_last = not torch.distributed.is_initialized() or torch.distributed.get_rank() == case.ranks - 1

        def use_memory(*_):
            if is_last and self.step >= case.tight_from and len(batch[0]) > case.room:
                raise torch.OutOfMemoryError("out of memory")

        if case.in_backward and loss.requires_grad:
            loss.register_hook(use_memory)
        elif not case.in_backward:
            use_memory()
        return loss


def fit_tightly(kind, folder, ranks, room, in_backward=False, tight_from=2, size="auto"):
    case = kind(steps=5, batch_size=12, samples=36, micro_batch_size=size, output_dir=folder, log_every=1)
    case.ranks, case.room, case.in_backward, case.tight_from = ranks, room, in_backward, tight_from
    with collected_warnings() as messages:
        trainer = case.trainer(Tight)
        trainer.fit("auto")
    return trainer.model.state_dict(), messages


@pytest.mark.parametrize("world_size, in_backward, tight_from", [(1, False, 0), (2, False, 2), (2, True, 2)])
@pytest.mark.parametrize("kind", [Case, Queued])
def test_auto_takes_the_update_again_and_says_so_once(pools, tmp_path, kind, world_size, in_backward, tight_from):
    results = pools[world_size].run(fit_tightly, kind, tmp_path, world_size, 2, in_backward, tight_from)
    for state, _ in results:
        assert_close(state, kind(steps=5, batch_size=12, samples=36).expected())
    (message,) = results[0][1]
    assert f"ran out of memory at step {tight_from}" in message
    assert "micro-batches of at most 2 samples" in message
    assert log_of(tmp_path)[2]["rows"] == 2


def fit_with_no_room(folder):
    fit_tightly(Case, folder, 2, 0)


def test_where_one_sample_does_not_fit_all_ranks_stop_with_the_cures(pools, tmp_path):
    message = error_of(pools[2], tmp_path, fit_with_no_room)
    assert "rank 1 ran out of memory at step 2 with a single sample" in message
    assert "recompute" in message


def test_without_auto_the_report_names_the_settings(pools, tmp_path):
    with pytest.raises(AssertionError, match=r"micro_batch_size \(a number, or 'auto'\) and recompute"):
        pools[1].run(fit_tightly, Case, tmp_path, 1, 2, size=None)


class Blocks(Case):
    steps, dropout = 4, 0.0

    def model(self):
        def block():
            spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4, bias=False))
            return nn.Sequential(spectral, nn.BatchNorm1d(4), nn.Dropout(self.dropout), nn.Tanh())

        return layers(stem=None, blocks=nn.ModuleList([block(), block()]))

    def loss(self, model, batch, step):
        hidden = model.stem(batch[0])
        for block in (*model.blocks, model.blocks[0]):
            hidden = block(hidden)
        return F.mse_loss(hidden, batch[1])


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize("patterns", [["blocks.*"], "blocks", ["Sequential", "stem"], ["BatchNorm1d"]], ids=str)
def test_recompute_equals_the_plain_loop_and_statistics_move_once(pools, world_size, patterns):
    assert assert_same(pools[world_size], Blocks(samples=23, recompute=patterns)) == []


def test_recompute_repeats_the_draws_of_dropout(pools):
    kept, recomputed = (
        pools[2].run(fit, Blocks(samples=23, dropout=0.3, recompute=own))[1][0] for own in ((), "blocks")
    )
    assert_close(recomputed, kept, 0)


def calls_of_a_block(**settings):
    trainer, calls = Blocks(steps=2, samples=23, **settings).trainer(), []
    trainer.model.blocks[1][1].register_forward_hook(lambda *_: calls.append(trainer.step))
    trainer.fit()
    return calls.count(1), "forward" in vars(trainer.model.blocks[1])


def test_a_recomputed_block_runs_twice_and_is_left_as_it_was(pools):
    assert pools[1].run(calls_of_a_block, recompute="blocks") == [(2, False)]


class Counted(Formula):
    """Notes the most samples whose activations were alive at once."""

    most = 0

    def loss(self, model, batch, step):
        def note(module, inputs, output):
            self.alive.append((weakref.ref(output.untyped_storage()), len(output)))
            self.most = max(self.most, sum(rows for storage, rows in self.alive if storage() is not None))

        with model[1].register_forward_hook(note):
            return super().loss(model, batch, step)


def most_samples_alive(name):
    case = Counted(name=name, steps=2, batch_size=16, samples=16, micro_batch_size=2)
    case.alive = []
    gc.disable()
    try:
        case.trainer().fit()
    finally:
        gc.enable()
    return case.most


@pytest.mark.parametrize("name", ["scalar", "labels", "local anchors"])
def test_no_pass_keeps_the_activations_of_an_earlier_one(pools, name):
    """Not in the dry run or the split check either, and with no help from the garbage collector."""
    assert pools[1].run(most_samples_alive, name) == [2]
