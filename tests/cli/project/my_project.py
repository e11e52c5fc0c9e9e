"""What the manual's recipes name."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from safedist import SafeTrainer


class Images:
    num_classes = 3

    def __init__(self, root: str, batch_size: int):
        images = TensorDataset(torch.randn(6, 3, 32, 32), torch.arange(6) % self.num_classes)
        self.train_loader = self.val_loader = DataLoader(images, batch_size)


class Classifier(SafeTrainer):
    def compute_loss(self, batch):
        return nn.functional.cross_entropy(self.model(batch[0]), batch[1])

    def eval_step(self, batch):
        self.metrics["accuracy"].update(self.model(batch[0]), batch[1])


def gan():
    generator = nn.ModuleDict({name: nn.Linear(1, 1, bias=False) for name in ("backbone", "head")})
    return nn.ModuleDict({"generator": generator, "critic": nn.Linear(1, 1, bias=False)})
