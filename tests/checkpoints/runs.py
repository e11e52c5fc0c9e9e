"""A run that has every kind of state: dropout, augmentation, batch norm, Adam, a schedule, and a count of its own."""

import resource
import signal

import torch
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import MeanSquaredError

from safedist import Mean
from tests.training.cases import Case, CaseTrainer, collected_warnings, rows
from tests.training.loaders import Augmented


class Counting(CaseTrainer):
    loss_seen = 0.0

    def train_step(self, batches):
        if self.step == self.case.crash_at:
            raise InterruptedError
        super().train_step(batches)
        self.loss_seen += float(self.model[0].weight.detach().sum())

    def eval_step(self, batch):
        self.metrics["error"].update(self.model(batch[0]), batch[1])

    def state_dict(self):
        return {"loss_seen": self.loss_seen}

    def load_state_dict(self, state):
        self.loss_seen = state["loss_seen"]


class Run(Case):
    steps, dropout, workers, crash_at, width = 11, 0.3, 0, None, 6

    def model(self):
        hidden = nn.BatchNorm1d(self.width), nn.Tanh(), nn.Dropout(self.dropout)
        return nn.Sequential(nn.Linear(4, self.width, bias=False), *hidden, nn.Linear(self.width, 4))

    def loader(self):
        return DataLoader(Augmented(self.samples + 2), self.batch_size, shuffle=True, num_workers=self.workers)

    def optimizer(self, model):
        return torch.optim.Adam(model.parameters(), lr=0.01)

    def loss(self, model, batch, step):
        errors = (model(batch[0]) - batch[1]).square()[batch[1] > -1]
        return Mean(errors.sum(), len(errors))

    def trainer(self):
        evaluation = {"val_loader": DataLoader(rows(5, seed=1), 3), "metrics": {"error": MeanSquaredError()}}
        return super().trainer(Counting, **evaluation)


def run(case, resume="auto"):
    """What the run ends on. `crash_at` ends it early, with no last checkpoint."""
    with collected_warnings() as messages:
        trainer = case.trainer()
        try:
            scores = trainer.fit(resume)
        except InterruptedError:
            scores = None
    state = trainer.model.state_dict() | {"own": torch.tensor(trainer.loss_seen), "step": torch.tensor(trainer.step)}
    return {"state": state, "scores": scores, "warnings": messages, "reads": trainer.train_loader.dataset.reads}


class DiskFillsUp(Run):
    """The system's limit on a file's size makes writes fail as on a full disk."""

    width, full_steps = 2000, ()

    def loss(self, model, batch, step):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        limit_file_size(100_000 if step in self.full_steps else resource.RLIM_INFINITY)
        return super().loss(model, batch, step)


def limit_file_size(most):
    resource.setrlimit(resource.RLIMIT_FSIZE, (most, resource.RLIM_INFINITY))


def run_on_a_full_disk(case):
    try:
        return run(case)
    finally:
        limit_file_size(resource.RLIM_INFINITY)
