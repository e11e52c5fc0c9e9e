"""Batch norm takes its statistics from the global batch."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from safedist import SafeTrainer, TrainerConfig
from tests.training.cases import Case, assert_close, assert_same, error_of, fit, layers
from tests.training.norms import NORMS, Normed


@pytest.mark.parametrize("norm", NORMS)
def test_weights_and_running_statistics_equal_one_process(ranks, norm):
    # The last batch has two samples: one for each rank, or none for the third.
    assert assert_same(ranks, Normed(norm=norm, samples=23)) == []


def test_a_batch_of_one_image(ranks):
    assert_same(ranks, Normed(samples=8))


def test_one_value_for_each_channel_is_named(ranks):
    assert "batch norm 2 got one value for each channel" in error_of(ranks, Normed(norm="1d", samples=8))


def test_local_statistics_differ_and_the_weights_still_agree(pools):
    (first, _), (second, _) = pools[2].run(fit, Normed(batch_norm="local"))
    assert torch.equal(first["0.weight"], second["0.weight"])
    assert not torch.allclose(first["0.weight"], Normed().expected()["0.weight"], atol=1e-4)


def test_accumulation_says_once_that_batch_norm_spans_one_batch(pools):
    case = Normed(accumulation=2)
    [(alone, [warning])], (together, _) = pools[1].run(fit, case), pools[3].run(fit, case)[2]
    assert "batch norm. Those span one batch" in warning
    assert_close(together, alone)


class Blocks(Case):
    style = None

    def model(self):
        return layers(body=None, norm=nn.BatchNorm1d(4), branch=None, spare=nn.BatchNorm1d(4), head=None)

    def loss(self, model, batch, step):
        x, y, index = batch

        def block(hidden):
            return model.norm(model.body(hidden)).tanh()

        if self.style == "penalty":
            x = x.clone().requires_grad_()
            output = block(x)
            (slope,) = torch.autograd.grad((output * y).sum(), x, create_graph=True)
            return F.mse_loss(output, y) + 0.01 * slope.square().sum(1).mean()
        hidden = model.head(x)
        for _ in range(2):
            is_saved = self.style in ("reentrant", "checkpoint")
            hidden = checkpoint(block, hidden, use_reentrant=self.style == "reentrant") if is_saved else block(hidden)
        model.spare(hidden)
        if self.style == "branch" and (index == 1).any():
            hidden = torch.where(index[:, None] == 1, model.branch(hidden), hidden)
        return F.mse_loss(hidden, y)


@pytest.mark.parametrize("style", ["twice", "checkpoint", "reentrant", "branch", "penalty"])
def test_batch_norm_in_awkward_graphs(ranks, style):
    assert_same(ranks, Blocks(style=style, samples=21))


def test_a_gradient_penalty_with_an_empty_rank(pools):
    assert_same(pools[4], Blocks(style="penalty", samples=17, steps=4))


class SkippedByOneRank(Blocks):
    def loss(self, model, batch, step):
        hidden = model.body(batch[0])
        if dist.get_rank() == 0:
            return model.norm(hidden).sum()
        return model.spare(hidden).sum()


def test_ranks_in_different_layers_are_named_with_their_lines(ranks):
    message = error_of(ranks, SkippedByOneRank())
    assert "rank 0: batch norm norm" in message
    assert "return model.norm(hidden).sum()" in message
    assert "return model.spare(hidden).sum()" in message


def images(offset):
    x, y = torch.randn(2, 9, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    return x + offset, y


class Fitter(SafeTrainer):
    def compute_loss(self, batch):
        return F.mse_loss(self.model(batch[0]).float(), batch[1])


def convolved(precision):
    torch.manual_seed(0)
    return nn.Sequential(nn.Identity() if precision == "fp32" else nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3, momentum=1.0))


def one_step(offset, precision):
    model = convolved(precision)
    loader = DataLoader(TensorDataset(*images(offset)), 9)
    config = TrainerConfig(max_steps=1, precision=precision, device="cpu")
    Fitter(model, torch.optim.SGD(model.parameters(), lr=0.1), loader, config).fit()
    return copy.deepcopy(model)


@pytest.mark.parametrize("offset, precision, tolerance", [(1e4, "fp32", 1e-3), (3, "bf16", 2e-2), (3, "fp16", 2e-3)])
def test_statistics_are_stable_with_a_large_mean_and_under_autocast(ranks, offset, precision, tolerance):
    exact, (x, y) = convolved(precision).double(), images(offset)
    F.mse_loss(exact(x.double()), y.double()).backward()
    torch.optim.SGD(exact.parameters(), lr=0.1).step()
    model = ranks.run(one_step, offset, precision)[-1]
    assert "forward" not in vars(model[1])
    assert model[1].running_var.dtype == torch.float32
    torch.testing.assert_close(model.double().state_dict(), exact.state_dict(), rtol=tolerance, atol=tolerance)
