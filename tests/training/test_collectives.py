"""Losses in which samples meet, through `all_gather` and `all_sum`."""

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from safedist import Mean, all_gather, all_sum, process_group
from tests.training.cases import Case, assert_same, error_of, fit, layers
from tests.training.losses import Contrastive, Meeting, same


class LocalAnchors(Meeting):
    def formula(self, model, x, y, index, gather, total):
        features = model(x)
        distances = (features[:, None] - gather(features)).square().sum(2)
        is_positive = index[:, None] % 3 == gather(index) % 3
        hardest = distances.where(is_positive, 0).amax(1) - distances.where(~is_positive, 1e3).amin(1)
        return F.softplus(hardest).mean()


class ScaleInvariant(Meeting):
    def formula(self, model, x, y, index, gather, total):
        errors = (model(x) - y)[y > 0]
        count = total(torch.tensor(len(errors))).clamp(min=1)
        return (total(errors.square().sum()) / count - 0.85 * (total(errors.sum()) / count).square() + 1e-3).sqrt()


class Ragged(Meeting):
    def formula(self, model, x, y, index, gather, total):
        chosen = gather(model(x)[index % 9 < 2])
        return (chosen @ chosen.T).tanh().sum() + F.mse_loss(model(x), y)


class Chained(Meeting):
    def formula(self, model, x, y, index, gather, total):
        centred = model[0](x) - total(model[0](x).sum(0)) / total(torch.tensor(len(x)))
        return gather(model[2](centred.tanh()) - y).square().logsumexp(0).mean()


@pytest.mark.parametrize("kind", [Contrastive, LocalAnchors, ScaleInvariant, Ragged, Chained])
@pytest.mark.parametrize("batch_size", [7, 2])
def test_samples_meet_as_in_one_process(ranks, kind, batch_size):
    assert_same(ranks, kind(batch_size=batch_size, samples=15))


class UsedByOneRank(Case):
    def model(self):
        return layers(body=None, memory=None)

    def parts(self, model, batch, gather):
        x, y, index = batch
        keys, chosen = gather(model.memory(y)), index == 0
        main = F.mse_loss(model.body(x), y)
        return main, (x[chosen] @ keys.T).tanh().sum() if chosen.any() else None

    def loss(self, model, batch, step):
        main, rare = self.parts(model, batch, all_gather)
        return {"main": main, "rare": None if rare is None else Mean(rare, 1)}

    def plain_loss(self, model, batch, step):
        main, rare = self.parts(model, batch, same)
        return main if rare is None else main + rare


def test_a_gathered_value_that_one_rank_or_none_uses(ranks):
    assert_same(ranks, UsedByOneRank())


class InCheckpoint(Meeting):
    reentrant = False

    def formula(self, model, x, y, index, gather, total):
        def block(hidden):
            return model[2]((hidden - total(hidden.sum(0)) / 7).tanh())

        return F.mse_loss(checkpoint(block, model[0](x), use_reentrant=self.reentrant), y)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_sum_inside_a_checkpointed_block(ranks, reentrant):
    assert_same(ranks, InCheckpoint(reentrant=reentrant))


@pytest.mark.parametrize("world_size", [1, 2])
def test_accumulation_says_once_that_a_gather_spans_one_batch(pools, world_size):
    (warning,) = pools[world_size].run(fit, Contrastive(accumulation=2))[0][1]
    assert "all_gather or all_sum. Those span one batch" in warning


def exchange_by_hand():
    rank = Case().trainer().rank
    x = torch.full((rank, 2), float(rank), requires_grad=True)
    gathered, total = all_gather(x), all_sum(x.sum())
    (gathered.sum() * (rank + 1) + total).backward()
    others = all_gather(torch.tensor([rank == 1])), all_gather(torch.ones(0, 3)).shape, all_sum(torch.tensor(rank))
    return gathered.tolist(), total.item(), x.grad.tolist(), others[0].tolist(), others[1], others[2].item()


def test_rows_arrive_in_rank_order_and_gradients_come_back_summed(pools):
    for rank, result in enumerate(pools[3].run(exchange_by_hand)):
        gradient = [[1 + 2 + 3 + 3] * 2] * rank
        assert result == ([[1, 1], [2, 2], [2, 2]], 10, gradient, [False, True, False], (0, 3), 3)


def test_one_process_gets_its_input_back():
    x = torch.ones(2)
    assert all_gather(x) is x
    assert all_sum(x) is x


def sum_over_the_outer_ranks():
    rank = Case().trainer().rank
    group, value = process_group([2, 0]), torch.tensor(rank + 1)
    if rank != 1:
        dist.all_reduce(value, group=group)
    return group is process_group(range(0, 3, 2)), value.item()


def test_a_group_is_made_once_for_each_set_of_ranks(pools):
    assert pools[3].run(sum_over_the_outer_ranks) == [(True, 4), (True, 2), (True, 4)]


class OtherWidth(Case):
    def loss(self, model, batch, step):
        return all_gather(model(batch[0])[:, : 2 + dist.get_rank()]).sum()


def test_rows_of_other_shapes_are_named(ranks):
    message = error_of(ranks, OtherWidth())
    assert "rank 0: all_gather of rows of torch.float64 [2]" in message
    assert "rank 1: all_gather of rows of torch.float64 [3]" in message
    assert "test_collectives.py" in message
