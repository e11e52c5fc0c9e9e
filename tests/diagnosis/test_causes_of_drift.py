"""Weights that come apart are named at that step, with the cause."""

import numpy as np
import pytest
import torch

from tests.ranks import own_rank
from tests.run_folder import saved_steps
from tests.training.cases import Case, CaseTrainer, assert_same, error_of


class ByHand(CaseTrainer):
    def train_step(self, batches):
        if self.step < self.case.first_step:
            return super().train_step(batches)
        self.compute_loss(batches[0]).backward()
        if self.case.has_optimizer:
            self.optimizers["default"].step()
        else:
            for parameter in self.model.parameters():
                parameter.data -= 0.1 * parameter.grad
        return self.model.zero_grad()


class OwnLoop(Case):
    first_step, has_optimizer = 0, True

    def trainer(self):
        return super().trainer(ByHand)


@pytest.mark.parametrize(
    "first_step, has_optimizer, noticed", [(0, True, 1), (2, True, 3), (3, True, 5), (0, False, 1)]
)
def test_backward_by_hand(pools, first_step, has_optimizer, noticed):
    """The fourth batch has one sample, which both ranks get, so that step leaves them equal."""
    message = error_of(pools[2], OwnLoop(first_step=first_step, has_optimizer=has_optimizer))
    assert f"at step {noticed}:" in message
    assert "train_step called backward" in message
    assert "self.optimize" in message


class OtherSetting(Case):
    setting, from_step = "lr", None

    def optimizer(self, model):
        self.sgd = super().optimizer(model)
        self.before_step(model, None)
        return self.sgd

    def scheduler(self, optimizer):
        return None

    def before_step(self, model, step):
        if step == self.from_step:
            self.sgd.param_groups[0][self.setting] = 0.25 * (1 + own_rank())


@pytest.mark.parametrize("setting, from_step", [("lr", None), ("lr", 3), ("weight_decay", 3)])
def test_another_setting_on_each_rank(pools, setting, from_step):
    message = error_of(pools[2], OtherSetting(setting=setting, from_step=from_step))
    assert f"{setting} in group 0: 0.25 on rank 0; 0.5 on rank 1" in message


class Noisy(Case):
    steps, source, first_step = 5, None, 0

    def optimizer(self, model):
        generator, updates = torch.Generator().manual_seed(0), iter(range(self.steps))

        def add_noise(*_):
            if next(updates) >= self.first_step:
                own = generator if self.source == "seeded" else None
                noise = np.random.randn() if self.source == "numpy" else torch.randn((), generator=own)
                model[0].bias.data += 0.01 * noise

        optimizer = super().optimizer(model)
        optimizer.register_step_post_hook(add_noise)
        return optimizer


@pytest.mark.parametrize("source, first_step", [("torch", 0), ("numpy", 2)])
def test_an_optimizer_that_draws(pools, source, first_step):
    message = error_of(pools[2], Noisy(source=source, first_step=first_step))
    assert "The likely cause: on ranks 0 and 1, the optimizer draws random numbers" in message


def test_an_optimizer_with_a_seeded_generator_is_sound(pools):
    assert assert_same(pools[2], Noisy(source="seeded")) == []


class ExportsOnOneRank(Case):
    def before_step(self, model, step):
        if step == 3 and own_rank() == 0:
            model.half().double()


def test_a_cast_on_one_rank(pools, tmp_path):
    message = error_of(pools[2], ExportsOnOneRank(output_dir=tmp_path, checkpoint_every=3))
    assert "at step 4:" in message
    assert "on rank 0, the model was cast or moved" in message
    assert saved_steps(tmp_path) == [3]
