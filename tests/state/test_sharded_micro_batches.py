"""Under shard="model" every backward is a collective, yet ranks may have different numbers of micro-batches."""

import pytest
import torch
from torch import nn

from safedist import all_gather
from tests.training.cases import Case, assert_same


class Uneven(Case):
    """Two ranks have 4 and 3 samples, and so 2 micro-batches and 1."""

    steps, gathers = 4, False

    def model(self):
        return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2)))

    def plain_loss(self, model, batch, step):
        return self.loss(model, batch, step, gather=torch.clone)

    def loss(self, model, batch, step, gather=all_gather):
        errors = (model(batch[0]) - batch[1]).square()
        return gather(errors).logsumexp(0).mean() if self.gathers else errors.mean()


@pytest.mark.parametrize("settings", [{}, {"gathers": True}, {"recompute": ["0", "1"]}], ids=str)
def test_the_rank_with_fewer_adds_nothing(pools, settings):
    assert_same(pools[2], Uneven(shard="model", shard_blocks=["0", "1"], micro_batch_size=3, **settings), time_limit=60)
