"""Updates that take turns, and gradients that are balanced between tasks."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torchjd.aggregation import AlignedMTL, PCGrad

from safedist import Mean, SafeTrainer, TrainerConfig
from tests.training.cases import Case, CaseTrainer, assert_close, collected_warnings, error_of, layers


def gan_parts():
    torch.manual_seed(0)
    critic = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))
    model = layers(maker=None, critic=critic).double()
    optimizers = {name: torch.optim.SGD(model[name].parameters(), lr=0.05, momentum=0.5) for name in model}
    return model, optimizers, {"critic": torch.optim.lr_scheduler.ExponentialLR(optimizers["critic"], 0.9)}


def critic_loss(model, batch):
    return (F.softplus(model.critic(model.maker(batch[0]).detach())) + F.softplus(-model.critic(batch[1]))).mean()


def maker_loss(model, batch):
    return F.softplus(-model.critic(model.maker(batch[0]))).mean()


class Gan(SafeTrainer):
    def train_step(self, batches):
        self.optimize(lambda batch: critic_loss(self.model, batch), batches, optimizer="critic")
        if self.step % 2:
            self.optimize(lambda batch: maker_loss(self.model, batch), batches, optimizer="maker")


def fit_gan():
    model, optimizers, schedulers = gan_parts()
    config = TrainerConfig(max_steps=9, device="cpu")
    with collected_warnings() as messages:
        Gan(model, optimizers, Case(samples=21).loader(), config, scheduler=schedulers).fit()
    return model.state_dict(), messages


def test_a_gan_equals_the_plain_loop(ranks):
    model, optimizers, schedulers = gan_parts()
    for step, batch in enumerate(list(Case(samples=21).loader()) * 3):
        for name, loss in [("critic", critic_loss), ("maker", maker_loss)][: 1 + step % 2]:
            optimizers[name].zero_grad()
            loss(model, batch).backward()
            optimizers[name].step()
        schedulers["critic"].step()
    for state, messages in ranks.run(fit_gan):
        assert_close(state, model.state_dict())
        assert messages == []


def fit_gan_in_pieces(size):
    model, optimizers, schedulers = gan_parts()
    model.critic[1].eval()
    config = TrainerConfig(max_steps=4, device="cpu", micro_batch_size=size, split_check="error")
    Gan(model, optimizers, Case(samples=21).loader(), config, scheduler=schedulers).fit()
    return model.state_dict()


def test_a_gan_in_pieces_equals_the_whole(pools):
    assert_close(pools[2].run(fit_gan_in_pieces, 2)[1], pools[1].run(fit_gan_in_pieces, None)[0])


def updates_under_fp16():
    class TwoScales(SafeTrainer):
        def train_step(self, batches):
            for name, factor in (("calm", 0.01), ("wild", 1e4)):
                losses = lambda batch, name=name, factor=factor: factor * model[name](batch[0].float()).float().mean()  # noqa: E731
                applied[name].append(self.optimize(losses, batches, optimizer=name))

    model, applied = layers(calm=None, wild=None), {"calm": [], "wild": []}
    optimizers = {name: torch.optim.SGD(model[name].parameters(), lr=1e-6) for name in model}
    TwoScales(model, optimizers, Case().loader(), TrainerConfig(max_steps=20, precision="fp16", device="cpu")).fit()
    return applied, model.calm.bias.grad


def test_each_optimizer_has_its_own_fp16_scale(ranks):
    for applied, gradient in ranks.run(updates_under_fp16):
        assert all(applied["calm"])
        assert not any(applied["wild"][:8])
        assert any(applied["wild"])
        # At the other's scale, this gradient would have lost most of its digits.
        assert gradient.tolist() == pytest.approx([0.01 / 4] * 4, rel=2e-3)


def by_inverse_norms(matrix):
    return torch.tensor([1.0, 3.0], dtype=matrix.dtype)[: len(matrix)] @ F.normalize(matrix, dim=1)


class Tasks(Case):
    combine = None

    def model(self):
        return layers(body=nn.Sequential(nn.Linear(4, 4), nn.Tanh()), depth=None, boxes=None, idle=None)

    def parts(self, model, batch):
        hidden = model.body(batch[0])
        return (model.depth(hidden) - batch[1]).square()[batch[1] > 0], model.boxes(hidden)

    def loss(self, model, batch, step):
        errors, boxes = self.parts(model, batch)
        return {"depth": Mean(errors.sum(), len(errors)), "boxes": {"a": boxes.abs().mean(), "b": boxes.exp().mean()}}

    def expected(self):
        model = self.build_model()
        optimizer, shared = self.optimizer(model), list(model.body.parameters())
        scheduler = self.scheduler(optimizer)
        batches = list(torch.utils.data.DataLoader(self.dataset(), self.batch_size * self.accumulation))
        for step in range(self.steps):
            errors, boxes = self.parts(model, batches[step % len(batches)])
            losses = [boxes.abs().mean() + boxes.exp().mean(), errors.sum() / max(len(errors), 1)]
            gradients = [torch.autograd.grad(loss, shared, retain_graph=True) for loss in losses]
            optimizer.zero_grad()
            sum(losses).backward()
            vector = self.combine(torch.stack([nn.utils.parameters_to_vector(row) for row in gradients]))
            nn.utils.vector_to_parameters(vector, [parameter.grad for parameter in shared])
            optimizer.step()
            scheduler.step()
        return model.state_dict()


class Balancing(CaseTrainer):
    def train_step(self, batches):
        self.optimize(self.compute_loss, batches, combine=self.case.combine)


def fit_balanced(case):
    with collected_warnings():
        trainer = case.trainer(Balancing)
        trainer.fit()
    return trainer.model.state_dict()


@pytest.mark.parametrize("world_size", [1, 2, 3])
@pytest.mark.parametrize("combine, accumulation", [(by_inverse_norms, 1), (by_inverse_norms, 2), (AlignedMTL(), 1)])
def test_combine_gets_each_tasks_global_gradient(pools, world_size, combine, accumulation):
    case = Tasks(combine=combine, accumulation=accumulation)
    for state in pools[world_size].run(fit_balanced, case):
        assert_close(state, case.expected())


def test_an_aggregator_that_draws_at_random_is_alike_at_any_world_size(pools):
    (alone,) = pools[1].run(fit_balanced, Tasks(combine=PCGrad()))
    for state in pools[3].run(fit_balanced, Tasks(combine=PCGrad())):
        assert_close(state, alone)


def test_a_combine_that_returns_a_matrix_is_named(pools):
    assert "returned shape [2, 20]" in error_of(pools[2], Tasks(combine=torch.abs), fit_balanced)


def optimize_wrongly(arguments):
    class Wrong(CaseTrainer):
        def train_step(self, batches):
            self.optimize(self.compute_loss, batches * arguments.pop("copies", 1), **arguments)

    Case().trainer(Wrong).fit()


def test_added_batches_and_unknown_optimizers_are_named(pools):
    assert "given 2 batches, but train_step was given 1" in error_of(pools[2], {"copies": 2}, optimize_wrongly)
    assert "no optimizer named 'defualt'" in error_of(pools[2], {"optimizer": "defualt"}, optimize_wrongly)
