"""Scalars, `Mean`s and accumulation: every mix makes the update of one large batch."""

import pytest
import torch
from torch.nn import functional as F

from safedist import Mean, SafedistError
from tests.training.cases import Case, assert_same, error_of, layers
from tests.training.losses import Mixed, masked_errors


class Masked(Case):
    threshold = 0.3

    def loss(self, model, batch, step):
        errors = masked_errors(model, batch, self.threshold)
        return Mean(errors.sum(), len(errors))

    def plain_loss(self, model, batch, step):
        errors = masked_errors(model, batch, self.threshold)
        return errors.sum() / max(len(errors), 1)


@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize("threshold", [0.3, 1.9, 99], ids=["unequal", "mostly-none", "none"])
def test_a_mean_over_valid_elements(ranks, threshold, accumulation):
    assert_same(ranks, Masked(threshold=threshold, accumulation=accumulation, batch_size=5))


@pytest.mark.parametrize("batch_size, accumulation", [(5, 2), (3, 3), (1, 4), (7, 9)])
def test_accumulation_with_a_short_last_window(ranks, batch_size, accumulation):
    assert assert_same(ranks, Case(batch_size=batch_size, accumulation=accumulation)) == []


@pytest.mark.parametrize("world_size", [1, 2, 3])
@pytest.mark.parametrize("accumulation", [1, 2, 3])
def test_scalars_and_means_together(pools, world_size, accumulation):
    assert_same(pools[world_size], Mixed(accumulation=accumulation, batch_size=5))


class Positives(Case):
    """A term, and its head, exist only where a batch holds one of a few samples."""

    positives, first_step, alone = (6, 20), 0, False

    def model(self):
        return layers(body=None, head=None)

    def terms(self, model, batch, step):
        x, y, index = batch
        hidden, chosen = model.body(x), torch.isin(index, torch.tensor(self.positives))
        terms = {} if self.alone else {"main": F.mse_loss(hidden, y)}
        if chosen.any() and step >= self.first_step:
            terms["rare"] = model.head(hidden[chosen]).square().sum(), chosen.sum()
        return terms

    def loss(self, model, batch, step):
        terms = self.terms(model, batch, step)
        return {name: Mean(*term) if name == "rare" else term for name, term in terms.items()}

    def plain_loss(self, model, batch, step):
        values = [
            term[0] / term[1] if name == "rare" else term for name, term in self.terms(model, batch, step).items()
        ]
        return sum(values) if values else None


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("first_step", [0, 3])
@pytest.mark.parametrize("alone", [False, True], ids=["beside-another", "alone"])
def test_a_term_that_only_some_ranks_have(ranks, alone, first_step, accumulation):
    assert_same(ranks, Positives(alone=alone, first_step=first_step, accumulation=accumulation))


class LateScalar(Case):
    def loss(self, model, batch, step):
        late = {"late": model(batch[0]).abs().mean()} if step >= 4 else {}
        return {"main": super().loss(model, batch, step), **late}

    def plain_loss(self, model, batch, step):
        return sum(self.loss(model, batch, step).values())


def test_a_scalar_that_appears_later(ranks):
    assert_same(ranks, LateScalar(accumulation=2))


class Penalty(Case):
    def loss(self, model, batch, step):
        return super().loss(model, batch, step) + sum(parameter.square().sum() for parameter in model.parameters())


def test_a_penalty_on_the_weights_counts_once(ranks):
    assert_same(ranks, Penalty(batch_size=2, samples=5))


class Returns(Case):
    value = None

    def loss(self, model, batch, step):
        return self.value


@pytest.mark.parametrize(
    "value, words",
    [
        ({"boxes": torch.ones(3)}, "the loss term boxes has shape [3]"),
        ((torch.ones(()), 3), "the loss term loss is a tuple"),
        ({"a/b": 1.0, "a": {"b": 2.0}}, "two loss terms are named a/b"),
    ],
)
def test_what_is_not_a_term_is_named(pools, value, words):
    assert words in error_of(pools[2], Returns(value=value))


def test_a_mean_refuses_vectors_and_learnt_counts():
    with pytest.raises(SafedistError, match=r"total has shape \[2\]"):
        Mean(torch.ones(2), 2)
    with pytest.raises(SafedistError, match="count requires a gradient"):
        Mean(torch.ones(()), torch.ones((), requires_grad=True))
