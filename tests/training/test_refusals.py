"""Set-ups that would train wrongly are named on every rank, and leave the group usable."""

import pytest
import torch
from torch import nn

from safedist import SafedistError, TrainerConfig
from tests.ranks import own_rank
from tests.training.cases import Case, assert_same, error_of, layers


class Copies(Case):
    flat = True

    def optimizer(self, model):
        vector = nn.utils.parameters_to_vector(model.parameters()).detach()
        if self.flat:
            nn.utils.vector_to_parameters(vector, model.parameters())
        return torch.optim.SGD([vector.requires_grad_()], lr=0.1)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_an_optimizer_over_a_flat_buffer(ranks, precision):
    message = error_of(ranks, Copies(precision=precision), Case.trainer)
    assert "holds 1 tensor that is not a parameter of the model (group 0, shape [58])" in message
    assert "shares memory with 0.weight and 3 " in message


def test_an_optimizer_over_copies(pools):
    assert "No optimizer holds 0.weight" in error_of(pools[1], Copies(flat=False), Case.trainer)


class Replaced(Case):
    def before_step(self, model, step):
        if step == 3:
            model[2].weight = nn.Parameter(model[2].weight.detach().clone())


def test_a_parameter_that_is_replaced_during_the_run(ranks):
    assert "No optimizer holds 2.weight" in error_of(ranks, Replaced())


class FrozenDifferently(Case):
    def model(self):
        model = super().model()
        model[0].requires_grad_(own_rank() > 0)
        return model


def test_ranks_that_start_with_different_parameters_frozen(ranks):
    message = error_of(ranks, FrozenDifferently())
    assert "the ranks disagree on which parameters are trained" in message
    assert "0.weight: absent on rank 0" in message


class Odd(Case):
    part = None

    def model(self):
        makers = {
            "shape": lambda: nn.Linear(4, 4 + (own_rank() == 1)),
            "sync": lambda: nn.SyncBatchNorm(4),
        }
        return layers(body=None, odd=makers[self.part]())


@pytest.mark.parametrize(
    "part, words",
    [
        ("shape", "odd.bias: torch.float64 [4] on rank 0; torch.float64 [5] on rank 1"),
        ("sync", "nn.SyncBatchNorm in odd"),
    ],
)
def test_models_that_cannot_be_replicated(pools, part, words):
    assert words in error_of(pools[2], Odd(part=part))


class SeededByRank(Case):
    def build_model(self):
        torch.manual_seed(own_rank())
        return self.model().double()


def test_every_rank_starts_from_the_first_ranks_weights(ranks):
    assert_same(ranks, SeededByRank())


def test_a_run_without_an_end(pools):
    assert "Set max_steps or max_epochs" in error_of(pools[1], Case(steps=None))


def fit_with_own_seed(case):
    Case(seed=own_rank()).trainer()


def test_settings_that_differ_between_ranks(pools):
    assert "seed: 0 on rank 0; 1 on rank 1" in error_of(pools[2], None, fit_with_own_seed)


@pytest.mark.parametrize(
    "settings, words",
    [
        ({"max_time": "50:00"}, "max_time must be seconds above zero, or text such as"),
        ({"ema_decay": 99}, "ema_decay must be a number from 0 to 1"),
        ({"micro_batch_size": 0}, "micro_batch_size must be a whole number of at least 1, or 'auto'"),
        ({"max_steps": 0}, "max_steps must be a whole number of at least 1, not 0"),
        ({"max_steps": True}, "max_steps must be a whole number"),
        ({"precision": "half"}, "precision must be one of 'fp32', 'bf16', 'fp16'"),
        ({"max_grad_norm": float("nan")}, "max_grad_norm must be a number above zero"),
        ({"patience": 2}, "Set monitor"),
        ({"compile": "yes"}, "compile must be true, false or 'auto'"),
    ],
)
def test_the_config_checks_itself(settings, words):
    with pytest.raises(SafedistError, match=words):
        TrainerConfig(**{"max_steps": 1, **settings})
