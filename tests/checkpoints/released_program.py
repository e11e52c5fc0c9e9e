"""The program that wrote the run folders in `format-2` and `format-3`. Never change what it trains."""

import signal

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanMetric

from safedist import SafeTrainer, TrainerConfig

KINDS = {
    "plain": {"ema_decay": 0.5, "monitor": "fit"},
    "frozen": {},
    "shard-optimizer": {"shard": "optimizer", "ema_decay": 0.5},
    "shard-model": {"shard": "model", "ema_decay": 0.5},
}


class Program(SafeTrainer):
    seen = np.zeros(2)

    def compute_loss(self, batch):
        return (self.model(batch[0]) - batch[1]).square().mean()

    def train_step(self, batches):
        super().train_step(batches)
        self.seen = self.seen + np.array([1, self.step])

    def eval_step(self, batch):
        self.metrics["fit"].update(-(self.model(batch[0]) - batch[1]).square().mean(1))

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def samples(count):
    values = torch.arange(count * 6, dtype=torch.float64).mul(1.7).sin().view(count, 6)
    return TensorDataset(values[:, :4], values[:, 4:])


def build_model(kind):
    torch.manual_seed(0)
    width = 96 if kind == "frozen" else 5
    norm = nn.BatchNorm1d(width) if kind != "frozen" else nn.Identity()
    dropout = nn.Dropout(0.2 if kind == "plain" else 0)
    body = nn.Sequential(nn.Linear(4, width, bias=False), norm, nn.Tanh(), nn.Linear(width, width), dropout)
    model = nn.Sequential(body, nn.Linear(width, 2)).double()
    if kind == "frozen":
        # A pattern compresses well.
        body[3].weight.data.copy_((torch.arange(width * width) % 5 - 2).view(width, width) / 16)
        body.requires_grad_(False)
    return model


def build(kind, folder, **settings):
    model = build_model(kind)
    optimizer = torch.optim.Adam([own for own in model.parameters() if own.requires_grad], lr=0.01, eps=1e-3)
    settings = {"max_steps": 7, "eval_every": 2, "checkpoint_every": 100, "log_every": 1, **KINDS[kind], **settings}
    return Program(
        model,
        optimizer,
        DataLoader(samples(22), 6, shuffle=True),
        TrainerConfig(output_dir=folder, device="cpu", max_grad_norm=0.5, **settings),
        scheduler=torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 7),
        val_loader=DataLoader(samples(5), 3),
        metrics={"fit": MeanMetric().set_dtype(torch.float64)},
    )


def train(kind, folder, stop_at=None, **settings):
    """The last scores and the program's own state, or nothing if SIGTERM came after the step `stop_at`."""
    trainer = build(kind, folder, **settings)
    trainer.after_step(lambda: trainer.step == stop_at and signal.raise_signal(signal.SIGTERM))
    try:
        return {"scores": trainer.fit("auto"), "seen": trainer.seen.tolist()}
    except SystemExit:
        return None


def score(kind, folder, source):
    trainer = build(kind, folder)
    trainer.load_weights(source)
    return trainer.evaluate()
