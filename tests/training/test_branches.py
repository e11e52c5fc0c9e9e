"""Models whose loss reaches different parameters at different times, or on different ranks."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.training.cases import Case, assert_same, fit, layers


def test_one_process_equals_the_plain_loop(pools):
    assert assert_same(pools[1], Case()) == []


@pytest.mark.parametrize("samples, batch_size", [(22, 7), (7, 6), (5, 1), (3, 8)])
def test_uneven_and_tiny_batches(ranks, samples, batch_size):
    assert assert_same(ranks, Case(samples=samples, batch_size=batch_size)) == []


class IdleHeads(Case):
    def model(self):
        return layers(body=None, head=None, never=None, ignored=nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))

    def optimizer(self, model):
        return torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.5)

    def loss(self, model, batch, step):
        hidden = model.body(batch[0]).tanh()
        model.ignored(hidden)
        return F.mse_loss(model.head(hidden), batch[1])


def test_idle_heads_do_not_decay_and_one_warning_names_them(ranks):
    (warning,) = assert_same(ranks, IdleHeads())
    assert "never: no gradient from any term; not called" in warning
    assert "ignored: no gradient from any term; called, but left out of the loss" in warning
    assert "body" not in warning
    state, _ = ranks.run(fit, IdleHeads())[1]
    assert torch.equal(state["never.weight"], IdleHeads().build_model().never.weight)


def without_gradients(case):
    trainer = case.trainer()
    trainer.fit()
    return [name for name, parameter in trainer.model.named_parameters() if parameter.grad is None]


class Branch(Case):
    used = range(0)

    def model(self):
        return layers(body=None, branch=None)

    def loss(self, model, batch, step):
        hidden = model.body(batch[0])
        return F.mse_loss(model.branch(hidden) if step in self.used else hidden, batch[1])


def test_unused_gradients_stay_none(ranks):
    idle = ["branch.weight", "branch.bias"]
    assert ranks.run(without_gradients, Branch(unused_parameters="ignore"))[-1] == idle
    assert ranks.run(without_gradients, Branch(used=range(5)))[-1] == idle
    assert ranks.run(without_gradients, Branch(used=range(10)))[-1] == []


@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize("used", [range(5, 10), range(5), range(0, 10, 2), range(1, 10, 3)], ids=str)
def test_branch_that_comes_and_goes(ranks, used, accumulation):
    assert_same(ranks, Branch(used=used, accumulation=accumulation))


class Routed(Branch):
    """Only some samples go through the branch, so only some ranks and batches use it."""

    chosen = (0,)

    def loss(self, model, batch, step):
        hidden = model.body(batch[0])
        picked = torch.isin(batch[2], torch.tensor(self.chosen))
        if picked.any():
            hidden = hidden.index_put((picked,), model.branch(hidden[picked]))
        return F.mse_loss(hidden, batch[1])


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("chosen", [(0,), (6,), (13,), (21,), (3, 20)], ids=str)
def test_branch_on_one_rank_only(ranks, chosen, accumulation):
    assert_same(ranks, Routed(chosen=chosen, accumulation=accumulation))


class Thawing(Case):
    def before_step(self, model, step):
        model[0].requires_grad_(step >= 3)
        model[2].requires_grad_(step not in (2, 6, 7))


def test_freezing_and_unfreezing(ranks):
    assert assert_same(ranks, Thawing()) == []


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.gain = nn.Linear(4, 4), nn.Parameter(torch.ones(()))

    def encode(self, x):
        return self.inner(x) * self.gain


class CustomMethod(Case):
    def model(self):
        return Encoder()

    def loss(self, model, batch, step):
        return F.mse_loss(model.inner(model.encode(batch[0])), batch[1])


class Tied(Case):
    def model(self):
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
        model[2].weight = model[0].weight
        return model


class Strided(Case):
    def model(self):
        model = layers(
            conv=nn.Conv2d(2, 2, 2, padding=1).to(memory_format=torch.channels_last), a=None, b=None
        ).double()
        model.a.weight = nn.Parameter(torch.randn(4, 4, dtype=torch.float64).T)
        model.b.weight = nn.Parameter(torch.randn(4, 8, dtype=torch.float64)[:, ::2])
        return model

    def loss(self, model, batch, step):
        hidden = model.conv(batch[0].view(-1, 2, 2, 1)).flatten(1)[:, :4].tanh()
        return F.mse_loss(model.b(model.a(hidden).tanh()), batch[1])


@pytest.mark.parametrize("case", [CustomMethod(), Tied(), Strided()], ids=lambda case: type(case).__name__)
def test_unusual_models(ranks, case):
    assert assert_same(ranks, case) == []


class CheckpointedTwice(Case):
    reentrant, with_norm, since = True, False, 0

    def model(self):
        norm = nn.BatchNorm1d(4) if self.with_norm else nn.Identity()
        return layers(stem=None, block=nn.Sequential(nn.Linear(4, 4), norm, nn.Tanh()))

    def loss(self, model, batch, step):
        hidden = model.block(model.stem(batch[0]))
        for _ in range(2 * (step >= self.since)):
            hidden = checkpoint(model.block, hidden, use_reentrant=self.reentrant)
        return F.mse_loss(hidden, batch[1])


@pytest.mark.parametrize("since", [0, 4])
@pytest.mark.parametrize("with_norm", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_one_block_checkpointed_twice(ranks, reentrant, with_norm, since):
    case = CheckpointedTwice(reentrant=reentrant, with_norm=with_norm, since=since, samples=23, steps=6)
    assert assert_same(ranks, case) == []


class Large(Case):
    """Its gradients fill several buckets, which the ranks do not divide evenly."""

    steps = 3

    def model(self):
        return nn.Sequential(nn.Linear(4, 1301), nn.Tanh(), nn.Linear(1301, 1297), nn.Tanh(), nn.Linear(1297, 4))


def test_large_gradients_are_summed_exactly(ranks):
    assert assert_same(ranks, Large()) == []
