"""Models with repeated blocks, for `shard`."""

import torch
from torch import nn
from torch.nn import functional as F

from safedist import Mean, all_gather
from tests.training.cases import Case

SHARDS = ["optimizer", "model"]


class Block(nn.Module):
    """Five rows divide evenly between no ranks, and the gate's one row leaves some with none."""

    def __init__(self, norm):
        super().__init__()
        self.up, self.down, self.gate = nn.Linear(4, 5), nn.Linear(5, 4), nn.Linear(4, 1)
        self.norm = nn.BatchNorm1d(5) if norm else nn.Identity()
        self.expert, self.idle = nn.Linear(4, 4), nn.Linear(4, 4)
        self.gain = nn.Parameter(torch.tensor(0.5))

    def forward(self, x, routed):
        x = x + self.gain * self.gate(x).sigmoid() * self.down(self.norm(self.up(x)).tanh())
        return torch.where(routed[:, None], self.expert(x), x) if routed.any() else x


class Stack(nn.Module):
    def __init__(self, norm=False):
        super().__init__()
        self.stem, self.head = nn.Linear(4, 4), nn.Linear(4, 4)
        self.blocks = nn.ModuleList(Block(norm) for _ in range(3))
        self.head.weight = self.stem.weight
        self.blocks[2].down.weight = self.blocks[0].down.weight
        self.blocks[1].up.requires_grad_(False)

    def forward(self, x, index):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x, index % 9 == 8)
        return self.head(x)


class Stacked(Case):
    """It has tied, frozen, idle and scalar weights, and experts that one rank uses. The last batch has one sample."""

    steps, norm, gathers = 5, False, False

    def __init__(self, **settings):
        super().__init__(**{"unused_parameters": "ignore", **settings})

    def model(self):
        return Stack(self.norm)

    def optimizer(self, model):
        return torch.optim.AdamW(model.parameters(), lr=0.02, eps=0.01, weight_decay=0.1)

    def terms(self, model, batch, gather):
        output = model(batch[0], batch[2])
        scalars = {"all": F.mse_loss(output, batch[1])}
        if self.gathers:
            scalars["meeting"] = gather(output).logsumexp(0).mean()
        return scalars, output.square()[batch[1] > 0.5]

    def loss(self, model, batch, step):
        scalars, values = self.terms(model, batch, all_gather)
        return scalars | {"masked": Mean(values.sum(), len(values))}

    def plain_loss(self, model, batch, step):
        scalars, values = self.terms(model, batch, lambda value: value)
        return sum(scalars.values()) + values.sum() / max(len(values), 1)
