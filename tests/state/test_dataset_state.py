"""A dataset's own draws are one process's, and what a run changed in a dataset or a model is there after a stop."""

import multiprocessing
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, Subset

from tests.training.cases import Case, assert_close, collected_warnings, error_of, rows


class Shift:
    def __init__(self, by):
        self.by = by

    def __call__(self, x):
        return x + self.by


class Points(Dataset):
    def __init__(self, draws_from=None, samples=22):
        self.rows, self.draws_from, self.generator = rows(samples), draws_from, np.random.default_rng(0)
        self.flip, self.transforms = True, [Shift(1.0)]
        self.shared = multiprocessing.Value("d", 1.0)
        self.is_open, self.table = False, None

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        if not self.is_open:
            self.is_open, self.table = True, {"scale": torch.ones(2000)}
        x, y, _ = self.rows[index]
        for transform in self.transforms:
            x = transform(x)
        if self.draws_from is not None and index >= self.draws_from:
            x = x + self.generator.normal()
        return (x.flip(0) if self.flip else x) * self.table["scale"][0] * self.shared.value, y


SWITCHES = {
    "nothing": lambda data: None,
    "flag": lambda data: setattr(data, "flip", False),
    "nested number": lambda data: setattr(data.transforms[0], "by", -1.0),
    "shared value": lambda data: setattr(data.shared, "value", 0.5),
    "transform": lambda data: data.transforms.append(torch.tanh),
}


class Switched(Case):
    """The switch is made after the first of three epochs."""

    steps, switch, draws_from, workers = 12, "nothing", None, 0

    def loader(self):
        data = Points(self.draws_from, self.samples)
        return DataLoader(Subset(data, range(self.samples)), self.batch_size, num_workers=self.workers)

    def expected(self):
        model, loader = self.build_model(), self.loader()
        scheduler = self.scheduler(optimizer := self.optimizer(model))
        for epoch in range(3):
            for x, y in loader:
                optimizer.zero_grad()
                F.mse_loss(model(x), y).backward()
                optimizer.step()
                scheduler.step()
            if epoch == 0:
                SWITCHES[self.switch](loader.dataset.dataset)
        return model.state_dict()


def resume(case):
    with collected_warnings() as messages:
        trainer = case.trainer()

        @trainer.after_epoch
        def switch():
            if trainer.step == 4 and hasattr(case, "switch"):
                SWITCHES[case.switch](trainer.train_loader.dataset.dataset)

        trainer.fit("auto")
    return trainer.model.state_dict(), messages


def assert_resumes(ranks, kind, folder, stop, **settings):
    ranks.run(resume, kind(output_dir=folder, steps=stop, **settings))
    for weights, messages in ranks.run(resume, kind(output_dir=folder, **settings)):
        assert_close(weights, kind(**settings).expected())
        assert messages == []


@pytest.mark.parametrize("switch, workers", [("flag", 0), ("nested number", 1), ("shared value", 0)])
def test_a_switch_of_the_augmentation_outlives_a_resume(pools, tmp_path, switch, workers):
    assert_resumes(pools[2], Switched, tmp_path, 6, switch=switch, workers=workers)


def test_a_new_transform_is_refused_until_the_setting_says_to_go_on(pools, tmp_path):
    pools[1].run(resume, Switched(output_dir=tmp_path, steps=6, switch="transform"))
    message = error_of(pools[1], Switched(output_dir=tmp_path), resume)
    assert "dataset.dataset.transforms (saved a list of 2, here a list of 1)" in message
    assert "resume_settings='new'" in message
    pools[1].run(resume, Switched(output_dir=tmp_path, resume_settings="new"))


@pytest.mark.parametrize("world_size, workers, stop", [(3, 0, 6), (2, 2, 8)])
def test_a_seeded_dataset_makes_the_draws_of_one_process(pools, tmp_path, world_size, workers, stop):
    assert_resumes(pools[world_size], Switched, tmp_path, stop, draws_from=0, workers=workers)


def test_a_resume_that_would_change_the_draws_of_workers_is_refused(pools, tmp_path):
    pools[1].run(resume, Switched(output_dir=tmp_path, steps=2, draws_from=0, workers=1))
    message = error_of(pools[1], Switched(output_dir=tmp_path, draws_from=0, workers=1), resume)
    assert "which new workers start afresh" in message


def test_a_first_draw_after_many_samples_is_refused(pools):
    case = Switched(draws_from=300, samples=400, batch_size=100)
    assert "the ranks would repeat each other's draws" in error_of(pools[2], case)


class Unseeded:
    def __iter__(self):
        return iter(random.SystemRandom().sample(range(22), 22))


class Reshuffled(Case):
    def loader(self):
        return DataLoader(rows(), 7, sampler=Unseeded())


def test_a_resume_that_would_repeat_and_miss_samples_is_refused(pools, tmp_path):
    pools[1].run(resume, Reshuffled(output_dir=tmp_path, steps=2))
    assert "some samples would repeat" in error_of(pools[1], Reshuffled(output_dir=tmp_path), resume)
    pools[1].run(resume, Reshuffled(output_dir=tmp_path, resume_settings="new"))


class Drifting(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.centre, self.is_hooked, self.last = None, False, nn.Identity()

    def forward(self, x):
        if not self.is_hooked:
            self.is_hooked = bool(self.last.register_forward_hook(lambda _, args, output: output / 2))
        self.calls = getattr(self, "calls", 0) + 1
        self.centre = self.bias.detach() + (0 if self.centre is None else self.centre / 2)
        return self.last(super().forward(x)) - self.centre / self.calls


class MakesState(Case):
    steps = 4

    def model(self):
        return nn.Sequential(Drifting())


def test_a_tensor_a_count_and_a_hook_that_training_first_made(pools, tmp_path):
    assert_resumes(pools[2], MakesState, tmp_path, 2)
