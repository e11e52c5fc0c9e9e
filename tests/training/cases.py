"""A training set-up that can run both under safedist and in the plain loop."""

import warnings
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from safedist import SafedistError, SafeTrainer, TrainerConfig
from safedist.errors import SafedistWarning
from tests.training import plain


def rows(count=22, width=4, seed=0):
    """Inputs, targets, and each sample's number."""
    generator = torch.Generator().manual_seed(seed)
    x, y = torch.randn(2, count, width, generator=generator, dtype=torch.float64)
    return TensorDataset(x, y, torch.arange(count))


def layers(**modules):
    return nn.ModuleDict({name: nn.Linear(4, 4) if module is None else module for name, module in modules.items()})


class Case:
    batch_size, steps, accumulation, samples = 7, 10, 1, 22
    before_step = None

    def __init__(self, **settings):
        self.settings = {}
        for name, value in settings.items():
            if hasattr(self, name):
                setattr(self, name, value)
            else:
                self.settings[name] = value

    def model(self):
        return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))

    def dataset(self):
        return rows(self.samples)

    def loader(self):
        return DataLoader(self.dataset(), self.batch_size)

    def optimizer(self, model):
        return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01)

    def scheduler(self, optimizer):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def loss(self, model, batch, step):
        """As written for safedist."""
        return F.mse_loss(model(batch[0]), batch[1])

    def plain_loss(self, model, batch, step):
        """As written for one process."""
        return self.loss(model, batch, step)

    def build_model(self):
        torch.manual_seed(0)
        return self.model().double()

    def expected(self):
        model = self.build_model()
        optimizer = self.optimizer(model)
        return plain.train(
            model,
            optimizer,
            self.dataset(),
            self.plain_loss,
            batch_size=self.batch_size,
            steps=self.steps,
            accumulation=self.accumulation,
            scheduler=self.scheduler(optimizer),
            clip=self.settings.get("max_grad_norm"),
            before=self.before_step,
        )

    def trainer(self, kind=None, **arguments):
        model = self.build_model()
        optimizer = self.optimizer(model)
        settings = {"max_steps": self.steps, "accumulation_steps": self.accumulation, "checkpoint_every": 10**6}
        config = TrainerConfig(**{"device": "cpu", **settings, **self.settings})
        kind = kind or (HookedTrainer if self.before_step else CaseTrainer)
        trainer = kind(model, optimizer, self.loader(), config, scheduler=self.scheduler(optimizer), **arguments)
        trainer.case = self
        return trainer


class CaseTrainer(SafeTrainer):
    def compute_loss(self, batch):
        return self.case.loss(self.model, batch, self.step)


class HookedTrainer(CaseTrainer):
    def train_step(self, batches):
        self.case.before_step(self.model, self.step)
        super().train_step(batches)


@contextmanager
def collected_warnings():
    """Fills the list that it yields with safedist's warnings, on leaving."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(warning.message) for warning in caught if warning.category is SafedistWarning]


def fit(case):
    with collected_warnings() as messages:
        trainer = case.trainer()
        trainer.fit()
    return trainer.model.state_dict(), messages


def assert_close(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=tolerance)


def assert_same(ranks, case, time_limit=120):
    """Every rank ends on the plain loop's weights and buffers. Returns rank 0's warnings."""
    results, expected = ranks.run(fit, case, time_limit=time_limit), case.expected()
    for state, _ in results:
        assert_close(state, expected)
    return results[0][1]


def caught_error(case, action=fit):
    try:
        action(case)
    except SafedistError as error:
        return str(error)
    return None


def error_of(ranks, case, action=fit):
    """Rank 0's message. Every rank must raise a SafedistError, and be able to train afterwards."""
    messages = ranks.run(caught_error, case, action)
    assert all(messages), messages
    assert_same(ranks, Case(steps=2))
    return messages[0]
