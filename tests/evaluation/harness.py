"""A trainer that exists to evaluate, and the plain loop that it must agree with."""

import tempfile

import torch
from torch.utils.data import DataLoader, TensorDataset

from safedist import SafedistError, SafeTrainer, TrainerConfig


class Scorer(SafeTrainer):
    def compute_loss(self, batch):
        return self.model(batch[0]).square().mean()

    def eval_step(self, batch):
        self.on_batch(self, batch)


def update_all(trainer, batch):
    for metric in trainer.metrics.values():
        metric.update(*batch)


def rows(*columns, batch_size=4):
    return DataLoader(TensorDataset(*columns), batch_size=batch_size)


def scorer(metrics, val_loader, on_batch=update_all, model=None, **settings):
    model = torch.nn.Linear(2, 1) if model is None else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    inputs = torch.randn(12, 2, generator=torch.Generator().manual_seed(0))
    # Each pool of ranks works in a temporary folder of its own.
    config = TrainerConfig(**{"max_steps": 2, "device": "cpu", "output_dir": tempfile.mkdtemp(dir="."), **settings})
    trainer = Scorer(model, optimizer, rows(inputs, batch_size=6), config, val_loader=val_loader, metrics=metrics)
    trainer.on_batch = on_batch
    return trainer


def refusal(action, *args):
    try:
        action(*args)
    except SafedistError as error:
        return str(error)
    return "nothing was refused"
