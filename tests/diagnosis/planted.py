"""The project of planted.yaml. Each class takes the name of a fault that makes N processes differ from one."""

from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, default_collate

from safedist import Mean, SafeTrainer
from tests.training.cases import rows

RECIPE = str(Path(__file__).with_suffix(".yaml"))


def centred(x):
    return x - x.mean(0)


def collate_centred(samples):
    x, y, index = default_collate(samples)
    return centred(x), y, index


class Points:
    def __init__(self, fault: str = ""):
        self.train_loader = DataLoader(rows(21), 7, collate_fn={"centred": collate_centred}.get(fault))
        self.val_loader = DataLoader(rows(11, seed=1), 7)


class Centre(nn.Module):
    def forward(self, x):
        return centred(x)


class CentreInEvaluation(nn.Module):
    def forward(self, x):
        return x if self.training else centred(x)


class Noise(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


class NumPyNoise(nn.Module):
    def forward(self, x):
        return x + torch.from_numpy(np.random.randn(*x.shape))


class CentreGradient(nn.Module):
    def forward(self, x):
        x = x.clone()
        if x.requires_grad:
            x.register_hook(centred)
        return x


class RememberMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        self.mean.copy_(x.detach().mean(0))
        return x


class CentreBetweenLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.after = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.after(centred(self.before(x)))


class Network(nn.Module):
    """`first` and `second` name the classes of blocks.0.1 and blocks.1.1."""

    def __init__(self, first: str = "", second: str = "", fault: str = ""):
        super().__init__()
        kinds = globals() | {"": nn.Dropout, "BatchNorm1d": lambda: nn.BatchNorm1d(4)}
        blocks = [nn.Sequential(nn.Linear(4, 4), kinds[name](), nn.Tanh()) for name in (first, second)]
        self.blocks, self.head, self.fault = nn.Sequential(*blocks), nn.Linear(4, 4), fault

    def forward(self, x):
        hidden = self.blocks(x)
        return self.head(centred(hidden) if self.fault == "centred" else hidden)


class Regression(SafeTrainer):
    def __init__(self, *args, fault: str = "", from_step: int = 0, **kwargs):
        super().__init__(*args, **kwargs)
        self.fault, self.from_step = fault, from_step

    def has(self, fault):
        return self.fault == fault and self.step >= self.from_step

    def train_step(self, batches):
        super().train_step(batches)
        if self.has("edit on one rank") and self.rank == 1:
            self.model.head.bias.data += 1

    def compute_loss(self, batch):
        x, y, _ = batch
        errors = (self.model(centred(x) if self.has("centred") else x) - y).square()
        masked = errors[y > -0.5]
        terms = {"all": errors.mean(), "masked": Mean(masked.sum(), len(masked)), "largest": errors.amax(1).mean()}
        if self.has("sum"):
            terms["largest"] = errors.amax(1).sum()
        if self.has("own count"):
            terms["masked"] = masked.mean()
        if self.has("noise"):
            terms["all"] = (errors * torch.rand_like(errors)).mean()
        if self.has("NumPy's noise"):
            terms["all"] = (errors * torch.from_numpy(np.random.rand(*errors.shape))).mean()
        return terms

    def eval_step(self, batch):
        output = self.model(batch[0])
        self.metrics["error"].update(output, batch[1])
        self.metrics["spread"].update(output.std() if self.has("batch statistic") else output.std(1))
