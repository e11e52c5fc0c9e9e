"""Optimizers and schedules that people use give the plain loop's result, also across a stop."""

import pytest
import schedulefree
import torch
from safetensors.torch import load_file
from timm.scheduler import CosineLRScheduler, StepLRScheduler
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchmetrics import MeanSquaredError

from tests.training.cases import Case, CaseTrainer, assert_close, collected_warnings, error_of, layers, rows


class Scoring(CaseTrainer):
    def train_step(self, batches):
        self.optimize(self.compute_loss, batches, closure=self.case.closure)

    def eval_step(self, batch):
        self.metrics["error"].update(self.model(batch[0]), batch[1])


class Unusual(Case):
    steps, samples, closure = 7, 23, None

    def scheduler(self, optimizer):
        return None

    def trainer(self):
        return super().trainer(
            Scoring, val_loader=DataLoader(rows(5, seed=1), 3), metrics={"error": MeanSquaredError()}
        )

    def update(self, optimizer, closure):
        closure()
        optimizer.step()

    def after(self, scheduler, step, ends_epoch):
        pass

    def finish(self, optimizer):
        pass

    def expected(self):
        model, batches = self.build_model(), list(self.loader())
        optimizer = self.optimizer(model)
        scheduler = self.scheduler(optimizer)
        for step in range(self.steps):

            def closure(step=step):
                optimizer.zero_grad()
                loss = self.loss(model, batches[step % len(batches)], step)
                loss.backward()
                return loss

            self.update(optimizer, closure)
            self.after(scheduler, step + 1, (step + 1) % len(batches) == 0)
        self.finish(optimizer)
        return model.state_dict()


class TimmByUpdates(Unusual):
    def scheduler(self, optimizer):
        return CosineLRScheduler(optimizer, t_initial=9, warmup_t=2, warmup_lr_init=1e-3, t_in_epochs=False)

    def after(self, scheduler, step, ends_epoch):
        scheduler.step_update(step)
        if ends_epoch:
            scheduler.step(step // 4)


class TimmByEpochs(TimmByUpdates):
    def scheduler(self, optimizer):
        return StepLRScheduler(optimizer, decay_t=1, decay_rate=0.5)


class Lbfgs(Unusual):
    def model(self):
        return nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Linear(4, 4))

    def optimizer(self, model):
        return torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=2)

    def update(self, optimizer, closure):
        optimizer.step(closure)


class SharpnessAware(torch.optim.Optimizer):
    """It keeps its momentum in another optimizer, which its own state_dict leaves out."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05, "momentum": 0.9})
        self.base = torch.optim.SGD(self.param_groups, lr=0.05, momentum=0.9)
        self.param_groups = self.base.param_groups

    @torch.no_grad()
    def step(self, closure=None):
        parameters = self.param_groups[0]["params"]
        norm = torch.stack([parameter.grad.norm() for parameter in parameters]).norm()
        ascents = [0.05 * parameter.grad / norm for parameter in parameters]
        torch._foreach_add_(parameters, ascents)
        with torch.enable_grad():
            closure()
        torch._foreach_sub_(parameters, ascents)
        self.base.step()


class Sam(Lbfgs):
    closure = True

    def optimizer(self, model):
        return SharpnessAware(model.parameters())

    def update(self, optimizer, closure):
        closure()
        optimizer.step(closure)


class ScheduleFree(Unusual):
    def optimizer(self, model):
        return schedulefree.AdamWScheduleFree(model.parameters(), lr=0.02)

    def update(self, optimizer, closure):
        optimizer.train()
        super().update(optimizer, closure)

    def finish(self, optimizer):
        optimizer.eval()


class Embedded(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(12, 4, sparse=True), nn.Linear(4, 4)

    def forward(self, x):
        return self.head(self.table((x[:, 0].abs() * 4).long() % 12))


class Sparse(Unusual):
    def model(self):
        return Embedded()

    def optimizer(self, model):
        return torch.optim.Adagrad(model.parameters(), lr=0.1, eps=1e-3)


class SparseAdam(Sparse):
    def optimizer(self, model):
        model.head.requires_grad_(False)
        return torch.optim.SparseAdam(model.table.parameters(), lr=0.1)


class Ramp(nn.LazyLinear):
    """Starts from values that need no random stream."""

    def reset_parameters(self):
        if not self.has_uninitialized_params() and self.in_features:
            self.weight.data.copy_(torch.arange(self.weight.numel()).view_as(self.weight).sin())
            self.bias.data.zero_()


class Lazy(Unusual):
    def model(self):
        return nn.Sequential(Ramp(5), nn.LazyBatchNorm1d(), nn.Tanh(), Ramp(4))


def train(case):
    with collected_warnings() as messages:
        trainer = case.trainer()
        scores = trainer.fit("auto")
    return trainer.model.state_dict(), scores, messages


KINDS = [TimmByUpdates, TimmByEpochs, Lbfgs, Sam, ScheduleFree, Sparse, SparseAdam, Lazy]


@pytest.mark.parametrize("world_size", [1, 2, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_it_equals_the_plain_loop_and_survives_a_stop(pools, tmp_path, kind, world_size):
    ranks, expected = pools[world_size], kind().expected()
    state, scores, messages = ranks.run(train, kind(output_dir=tmp_path / "unbroken"))[0]
    assert messages == []
    assert_close(state, expected)
    assert_close(load_file(tmp_path / "unbroken/model.safetensors"), expected)
    model = kind().build_model().eval()
    model.load_state_dict(expected)
    x, y, _ = rows(5, seed=1).tensors
    assert scores["error"] == pytest.approx(F.mse_loss(model(x), y).item(), rel=1e-6)
    if world_size == 2:
        ranks.run(train, kind(output_dir=tmp_path / "run", steps=3))
        assert_close(ranks.run(train, kind(output_dir=tmp_path / "run"))[1][0], state, 0)


@pytest.mark.parametrize("kind", [Lbfgs, Sam])
def test_a_closure_under_fp16_is_refused_by_name(pools, kind):
    assert "takes a closure, and so cannot skip" in error_of(pools[2], kind(precision="fp16"))


class NeverCalled(Case):
    def model(self):
        return layers(body=None, odd=nn.LazyLinear(4))

    def loss(self, model, batch, step):
        return model.body(batch[0]).mean()


def test_a_lazy_module_that_no_batch_reaches_is_named(pools):
    assert "lazy modules, so odd.bias and odd.weight" in error_of(pools[2], NeverCalled())
