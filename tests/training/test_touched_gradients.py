"""The gradients' sum holds when the program touches the gradients, the parameters or the graph."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from safedist import Mean
from tests.training.cases import Case, CaseTrainer, assert_close, assert_same, layers


class Cast(Case):
    steps, cast = 5, None

    def before_step(self, model, step):
        if step in (1, 3) and self.cast == "layout":
            model[0].weight.data = model[0].weight.data.t().contiguous().t()
        elif step in (1, 3):
            (model[2] if self.cast == "one layer" else model).half().double()


@pytest.mark.parametrize("cast", ["whole model", "one layer", "layout"])
def test_gradients_are_still_summed_after_a_cast_and_back(pools, cast):
    assert_same(pools[2], Cast(cast=cast))


class Optimistic(torch.optim.Optimizer):
    """It steps along twice the gradient less the one before, which it keeps without a copy."""

    def __init__(self, parameters, keep):
        super().__init__(parameters, {"lr": 0.05})
        self.keep = keep

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            before = torch.as_tensor(self.state[parameter].get("before", 0.0))
            parameter -= 0.05 * (2 * parameter.grad - before)
            self.state[parameter]["before"] = self.keep(parameter.grad)


KEEPERS = {"keeps": lambda grad: grad, "keeps data": lambda grad: grad.data, "keeps NumPy": lambda grad: grad.numpy()}


class Touched(Case):
    steps, how = 5, None

    def optimizer(self, model):
        if self.how in KEEPERS:
            return Optimistic(model.parameters(), KEEPERS[self.how])

        def clamp(*_):
            for parameter in model.parameters():
                if self.how == "rebinds data":
                    parameter.grad.data = parameter.grad.data.clamp(-0.05, 0.05)
                else:
                    parameter.grad = parameter.grad.clamp(-0.05, 0.05)

        optimizer = super().optimizer(model)
        optimizer.register_step_pre_hook(clamp)
        return optimizer


@pytest.mark.parametrize("how", [*KEEPERS, "rebinds data", "rebinds grad"])
def test_an_optimizer_may_keep_or_replace_gradients(pools, how):
    assert_same(pools[2], Touched(how=how, accumulation=2 if "data" in how else 1))


def clamp_in_place(parameter):
    parameter.grad.clamp_(-0.02, 0.02)


class Hooked(Case):
    steps, hook = 4, None

    def model(self):
        model = super().model().double()
        if self.hook == "mask":
            mask = torch.rand(6, 4) > 0.5
            model[0].weight.register_hook(lambda gradient: gradient * mask)
        for parameter in model.parameters():
            if self.hook == "clamp":
                parameter.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))
            elif self.hook == "after accumulation":
                parameter.register_post_accumulate_grad_hook(clamp_in_place)
        return model

    def before_step(self, model, step):
        if self.hook == "added later" and step == 2:
            model[2].weight.register_hook(lambda gradient: gradient / gradient.norm())


@pytest.mark.parametrize("hook", ["mask", "clamp", "after accumulation", "added later"])
def test_a_parameters_hook_gets_the_whole_gradient(pools, hook):
    assert_same(pools[2], Hooked(hook=hook, accumulation=2 if hook == "clamp" else 1, max_grad_norm=0.5))


class Normalised(Case):
    steps, samples = 3, 21

    def model(self):
        return layers(body=nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh()), head=None)


class Adversarial(Normalised):
    attack = None

    def loss(self, model, batch, step):
        x, y, _ = batch
        for _ in range(2):
            x = x.detach().requires_grad_()
            # A sum, so that a sample's gradient does not depend on how many its rank has.
            error = (model.head(model.body(x)) - y).square().sum()
            if self.attack == "backward":
                error.backward(inputs=[x])
            gradient = x.grad if self.attack == "backward" else torch.autograd.grad(error, x)[0]
            x = x + 0.1 * (gradient.sign() if self.attack == "sign" else gradient)
        return F.mse_loss(model.head(model.body(x.detach())), y)


@pytest.mark.parametrize("attack, world_size", [("sign", 2), ("gradient", 3), ("backward", 2)])
def test_an_input_gradient_through_batch_norm_inside_the_loss(pools, attack, world_size):
    assert_same(pools[world_size], Adversarial(attack=attack))


class Recomputed(Normalised):
    is_reentrant, use = False, None

    def terms(self, model, batch):
        x, y, number = batch
        hidden = checkpoint(model.body, x.clone().requires_grad_(), use_reentrant=self.is_reentrant)
        error = F.mse_loss(model.head(hidden if self.use == "both terms" else hidden.detach()), y)
        # Only rank 0 ever has it, and not in the second step.
        rare = (number % 14 == 0) & (self.use != "no term")
        return error, (hidden[rare].square().sum(), rare.sum()) if rare.any() else None

    def loss(self, model, batch, step):
        error, rare = self.terms(model, batch)
        return {"error": error, "rare": rare and Mean(*rare)}

    def plain_loss(self, model, batch, step):
        error, rare = self.terms(model, batch)
        return error + (rare[0] / rare[1] if rare else 0)


@pytest.mark.parametrize("is_reentrant", [False, True], ids=["plain", "reentrant"])
@pytest.mark.parametrize("use", ["both terms", "rare term", "no term"])
def test_a_recomputed_block_with_batch_norm(pools, is_reentrant, use):
    assert_same(pools[2], Recomputed(is_reentrant=is_reentrant, use=use, unused_parameters="ignore"), time_limit=60)


class PartlyComplex(Case):
    steps = 3

    def build_model(self):
        torch.manual_seed(0)
        return nn.ModuleList([nn.Linear(4, 4, dtype=torch.float64), nn.Linear(4, 4, dtype=torch.complex128)])

    def loss(self, model, batch, step):
        output = model[1](model[0](batch[0]) * (1 + 2j)).conj()
        return {"size": output.abs().mean(), "error": F.mse_loss(output.imag, batch[1])}

    def plain_loss(self, model, batch, step):
        terms = self.loss(model, batch, step)
        return 0.25 * terms["error"] + 2 * terms["size"]


def fit_combined(case):
    class Combining(CaseTrainer):
        def train_step(self, batches):
            self.optimize(self.compute_loss, batches, combine=lambda rows: 0.25 * rows[0] + 2 * rows[1])

    trainer = case.trainer(Combining)
    trainer.fit()
    return trainer.model.state_dict()


@pytest.mark.parametrize("world_size", [1, 2])
def test_combine_keeps_the_imaginary_part(pools, world_size):
    assert_close(pools[world_size].run(fit_combined, PartlyComplex())[-1], PartlyComplex().expected())
