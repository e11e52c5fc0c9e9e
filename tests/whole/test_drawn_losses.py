"""Drawn ways of mixing samples, in drawn places, give the plain loop's weights with default settings."""

import os
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, default_collate

from tests.training.cases import Case, CaseTrainer, assert_close, fit
from tests.whole.programs import plain_loop

# Each maps rows to as many rows.
MIXINGS = {
    "centre": lambda x: x - x.mean(0),
    "flip": lambda x: 0.6 * x + 0.4 * x.flip(0),
    "roll": lambda x: x + 0.5 * x.roll(1, 0),
    "running sum": lambda x: x.cumsum(0) / len(x),
    "attention": lambda x: (x @ x.T).softmax(1) @ x,
    "largest": lambda x: x / (1 + x.abs().max()),
    "nearest": lambda x: x + x[(torch.cdist(x, x) + 99 * torch.eye(len(x))).argmin(1)],
    "sort": lambda x: x.sort(0).values,
}
REDUCTIONS = {
    "mean": lambda errors, y: errors.mean(),
    "sum": lambda errors, y: 0.1 * errors.sum(),
    "masked": lambda errors, y: (errors * (y > 0)).sum() / (y > 0).sum().clamp(min=1),
    "hardest": lambda errors, y: errors.flatten().topk(errors.numel() // 2).values.mean(),
    "root": lambda errors, y: errors.mean().sqrt(),
}
PLACES = ["collate_fn", "train_step", "before the model", "inside a block", "between blocks", "a buffer", "the loss"]


class Mixing(nn.Module):
    def __init__(self, case, place):
        super().__init__()
        self.mix = lambda x: case.at(place, x)

    def forward(self, x):
        return self.mix(x)


class Following(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.mix = mix
        self.register_buffer("centre", torch.zeros(4))

    def forward(self, x):
        self.centre.lerp_(self.mix(x.detach()).square().mean(0), 0.3)
        return x - self.centre


class MixingFirst(CaseTrainer):
    def train_step(self, batches):
        self.optimize(self.compute_loss, [self.case.mix(batch, self.step) for batch in batches])


class Drawn(Case):
    steps = 4

    def __init__(self, seed):
        chance = random.Random(seed)
        self.mixings = {place: chance.choice(list(MIXINGS)) for place in chance.sample(PLACES, chance.randint(1, 2))}
        self.reduction, self.world_size = chance.choice(list(REDUCTIONS)), chance.choice([2, 2, 3, 4])
        self.has_norm, batch_size = chance.random() < 0.3, chance.randint(3, 9)
        # Batch norm needs two samples in the last batch.
        samples = 2 * batch_size + chance.randint(1 + self.has_norm, batch_size)
        memory = [{}, {}, {"shard": "optimizer"}, {"shard": "model", "shard_blocks": ["0", "4"]}, {"recompute": ["0"]}]
        settings = chance.choice(memory + [{"micro_batch_size": 2}] * (not self.has_norm))
        super().__init__(batch_size=batch_size, samples=samples, **settings)

    def at(self, place, x):
        return MIXINGS[self.mixings[place]](x) if place in self.mixings else x

    def model(self):
        norm = nn.BatchNorm1d(6) if self.has_norm else nn.Identity()
        block = nn.Sequential(nn.Linear(4, 6), norm, Mixing(self, "inside a block"), nn.Tanh(), nn.Linear(6, 4))
        following = Following(MIXINGS[self.mixings["a buffer"]]) if "a buffer" in self.mixings else nn.Identity()
        return nn.Sequential(block, Mixing(self, "between blocks"), following, nn.Tanh(), nn.Linear(4, 4))

    def loader(self):
        def collate(samples):
            x, y, _ = default_collate(samples)
            return self.at("collate_fn", x), y

        return DataLoader(self.dataset(), self.batch_size, collate_fn=collate if "collate_fn" in self.mixings else None)

    def mix(self, batch, step):
        return self.at("train_step", batch[0]), batch[1]

    def loss(self, model, batch, step):
        output = self.at("the loss", model(self.at("before the model", batch[0])))
        return REDUCTIONS[self.reduction](F.mse_loss(output, batch[1], reduction="none"), batch[1])

    def trainer(self):
        return super().trainer(MixingFirst if "train_step" in self.mixings else None)


@pytest.mark.parametrize("seed", range(int(os.environ.get("SAFEDIST_DRAWS", 12))))
def test_a_drawn_loss_equals_the_plain_loop(pools, seed):
    case = Drawn(seed)
    print(vars(case))
    for state in pools[case.world_size].run(weights, case):
        assert_close(state, plain_loop(case))


def weights(case):
    return {name: value.clone() for name, value in fit(case)[0].items()}
