"""What a run has changed as it went, in its model, optimizer or loader, is there again after a stop."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from tests.training.cases import Case, CaseTrainer, assert_close, collected_warnings, error_of, rows


def resume(case):
    with collected_warnings() as messages:
        trainer = case.trainer()
        trainer.fit("auto")
    return trainer.model.state_dict(), messages


def assert_resumes(ranks, kind, folder, stop, expected, **settings):
    ranks.run(resume, kind(output_dir=folder, steps=stop, **settings))
    for weights, messages in ranks.run(resume, kind(output_dir=folder, **settings)):
        assert_close(weights, expected)
        assert messages == []


class ChannelsLast(Case):
    steps = 5

    def model(self):
        stem = nn.Linear(4, 18), nn.Unflatten(1, (2, 3, 3))
        return nn.Sequential(*stem, nn.Conv2d(2, 4, 3).to(memory_format=torch.channels_last), nn.Flatten())

    def optimizer(self, model):
        return torch.optim.AdamW(model.parameters(), 0.01, fused=True)


def test_channels_last_weights_under_a_fused_optimizer(pools, tmp_path):
    assert_resumes(pools[2], ChannelsLast, tmp_path, 3, ChannelsLast().expected())


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.limit, self.squash, self.order, self.calls = 1, None, "tanh", [0, 1, 2, 3], 0
        self.shift = torch.zeros(4, dtype=torch.float64)
        self.register_buffer("scale", torch.ones(4), persistent=False)
        self.register_buffer("mask", None, persistent=False)
        self.register_buffer("offset", torch.ones(4), persistent=False)

    def forward(self, x):
        x = getattr(torch, self.squash)(self.gain * x[:, self.order] * self.scale + self.shift + self.calls / 10)
        x = x if self.limit is None else x.clamp(max=self.limit)
        x = x if self.offset is None else x + self.offset
        return x if self.mask is None else x * self.mask


EDITS = {
    "frozen": lambda model: model[0].requires_grad_(False),
    "thawed": lambda model: model[3].bias.requires_grad_(),
    "eval mode": lambda model: model[1].eval(),
    "momentum": lambda model: setattr(model[1], "momentum", None),
    "unsaved buffer": lambda model: model[2].scale.mul_(0.5),
    "buffer from None": lambda model: setattr(model[2], "mask", torch.arange(4.0)),
    "buffer to None": lambda model: setattr(model[2], "offset", None),
    "plain tensor": lambda model: setattr(model[2], "shift", model[2].shift + 0.5),
    "int to float": lambda model: setattr(model[2], "gain", np.cos(1.0)),
    "None to float": lambda model: setattr(model[2], "limit", 0.1),
    "text": lambda model: setattr(model[2], "squash", "sin"),
    "list": lambda model: model[2].order.reverse(),
    "count": lambda model: setattr(model[2], "calls", 3),
}


class Edited(Case):
    steps, samples, edits, gain = 6, 21, tuple(EDITS), 1

    def model(self):
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), Gate(), nn.Linear(4, 4))
        model[2].gain = self.gain
        model[3].bias.requires_grad_(False)
        return model

    def before_step(self, model, step):
        for edit in self.edits * (step == 2):
            EDITS[edit](model)


@pytest.mark.parametrize("edits", [tuple(EDITS)[:3], tuple(EDITS)[3:8], tuple(EDITS)[8:]], ids=", ".join)
def test_a_change_to_the_model_outlives_two_resumes(pools, tmp_path, edits):
    pools[2].run(resume, Edited(output_dir=tmp_path, steps=3, edits=edits))
    assert_resumes(pools[2], Edited, tmp_path, 4, Edited(edits=edits).expected(), edits=edits)


class NewGain(Edited):
    def before_step(self, model, step):
        super().before_step(model, step)
        if step == 4:
            model[2].gain = 2


def test_a_value_that_the_program_has_changed_since_is_the_programs(pools, tmp_path):
    pools[1].run(resume, Edited(output_dir=tmp_path, steps=4))
    changed = Edited(output_dir=tmp_path, gain=2, resume_settings="new")
    assert_close(pools[1].run(resume, changed)[0][0], NewGain().expected())


class Growing(Case):
    steps, schedule, when = 6, None, "at one step"

    def optimizer(self, model):
        self.sgd = super().optimizer(model[2])
        return self.sgd

    def scheduler(self, optimizer):
        if self.schedule == "lambda":
            self.rates = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
            return self.rates
        return super().scheduler(optimizer)

    def before_step(self, model, step):
        if step == 2 if self.when == "at one step" else step >= 2 and len(self.sgd.param_groups) == 1:
            self.sgd.add_param_group({"params": model[0].parameters(), "lr": 0.1, "initial_lr": 0.1})
            if self.schedule == "lambda":
                self.rates.base_lrs.append(0.1)
                self.rates.lr_lambdas.append(self.rates.lr_lambdas[0])


@pytest.mark.parametrize("settings", [{}, {"when": "if absent"}, {"schedule": "lambda"}], ids=str)
def test_a_parameter_group_that_was_added(pools, tmp_path, settings):
    expected = Growing(**settings).expected()
    assert_resumes(pools[2], Growing, tmp_path, 4, expected, unused_parameters="ignore", **settings)


class OwnFunction(Growing):
    def before_step(self, model, step):
        super().before_step(model, step)
        if step == 2:
            self.rates.lr_lambdas[1] = lambda step: 0.5


def test_an_added_groups_own_function_is_asked_for(pools, tmp_path):
    settings = {"output_dir": tmp_path, "schedule": "lambda", "unused_parameters": "ignore"}
    pools[1].run(resume, OwnFunction(steps=4, **settings))
    assert "Append it to scheduler.lr_lambdas" in error_of(pools[1], OwnFunction(**settings), resume)


class Faster(Growing):
    from_step = 0

    def optimizer(self, model):
        super().optimizer(model).param_groups[0]["lr"] *= 1 if self.from_step else 3
        return self.sgd

    def before_step(self, model, step):
        super().before_step(model, step)
        if step == self.from_step > 0:
            self.sgd.param_groups[0]["lr"] *= 3
            self.rates.base_lrs[0] *= 3


def test_an_added_group_keeps_its_rate_under_new_settings(pools, tmp_path):
    settings = {"output_dir": tmp_path, "schedule": "lambda", "unused_parameters": "ignore"}
    pools[1].run(resume, Growing(steps=4, **settings))
    ((weights, _),) = pools[1].run(resume, Faster(resume_settings="new", **settings))
    assert_close(weights, Faster(from_step=4, schedule="lambda").expected())


class Jitter(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift, self.scale = np.random.default_rng(0), random.Random(0)

    def forward(self, x):
        return x * self.scale.uniform(0.5, 1.5) + self.shift.normal()


class Langevin(torch.optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters, 0.05)
        self.generator = torch.Generator().manual_seed(0)

    def step(self):
        super().step()
        for parameter in self.param_groups[0]["params"]:
            parameter.data += 0.01 * torch.randn(parameter.shape, generator=self.generator)


class Noisy(Case):
    steps, samples = 5, 21

    def model(self):
        return super().model().append(Jitter())

    def optimizer(self, model):
        return Langevin(model.parameters())


def test_the_generators_of_a_module_and_an_optimizer(pools, tmp_path):
    assert_resumes(pools[2], Noisy, tmp_path, 2, Noisy().expected())


class Order:
    """Another order in each epoch, from a state of its own."""

    def __init__(self, source):
        self.source, self.passes = source, 0
        self.own = {"random": random.Random(0), "numpy": np.random.default_rng(0)}.get(source)
        self.own = torch.Generator().manual_seed(0) if source == "torch" else self.own

    def __iter__(self):
        if self.source == "count":
            self.passes += 1
            return iter(random.Random(self.passes).sample(range(21), 21))
        if self.source == "torch":
            return iter(torch.randperm(21, generator=self.own).tolist())
        self.own.shuffle(order := list(range(21)))
        return iter(order)


class Shuffled(IterableDataset):
    def __init__(self, source):
        self.order, self.rows = Order(source), rows(21)

    def __iter__(self):
        return (self.rows[index] for index in self.order)


class OwnOrder(Case):
    steps, source, is_stream = 8, "random", False

    def loader(self):
        if self.is_stream:
            return DataLoader(Shuffled(self.source), 7)
        return DataLoader(rows(21), 7, sampler=Order(self.source))

    def dataset(self):
        """For the plain loop: the samples of three epochs."""
        samples, order = rows(21), Order(self.source)
        return [samples[index] for _ in range(3) for index in order]


@pytest.mark.parametrize(
    "is_stream, source, stop",
    [(True, "random", 4), (True, "torch", 3), (True, "count", 7), (False, "numpy", 7), (False, "count", 3)],
)
def test_a_loader_with_a_state_of_its_own(pools, tmp_path, is_stream, source, stop):
    settings = {"is_stream": is_stream, "source": source}
    assert_resumes(pools[2], OwnOrder, tmp_path, stop, OwnOrder(**settings).expected(), **settings)


class Stopping(CaseTrainer):
    def train_step(self, batches):
        super().train_step(batches)
        if self.step in (1, 2, 4):
            self.stop()


def fit_again_and_again(case, source):
    trainer, stops = case.trainer(Stopping), []
    for _ in range(4):
        trainer.fit(source)
        stops.append(trainer.step)
    return trainer.model.state_dict(), stops


@pytest.mark.parametrize("source", [None, "auto"])
@pytest.mark.parametrize("is_stream", [False, True], ids=["sampler", "stream"])
def test_fit_goes_on_after_stop(pools, tmp_path, is_stream, source):
    weights, stops = pools[2].run(fit_again_and_again, OwnOrder(output_dir=tmp_path, is_stream=is_stream), source)[1]
    assert stops == [2, 3, 5, 8]
    assert_close(weights, OwnOrder().expected())
