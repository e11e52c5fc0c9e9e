"""Programs that mix their samples in some place, and the plain loop over their own loaders."""

import itertools
import json
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, default_collate

from safedist import Mean, all_gather
from tests.diagnosis.programs import Program, dice, own_count, with_layer, with_term
from tests.training.cases import CaseTrainer, assert_close, collected_warnings, layers, rows
from tests.training.loaders import Stream


def plain_loop(case):
    """`case.mix` is what its train_step does to a batch."""
    model = case.build_model()
    optimizer = case.optimizer(model)
    scheduler, loader = case.scheduler(optimizer), case.loader()
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for step, batch in zip(range(case.steps), batches, strict=False):
        optimizer.zero_grad()
        loss = case.plain_loss(model, case.mix(batch, step) if hasattr(case, "mix") else batch, step)
        terms = loss.values() if isinstance(loss, dict) else [loss]
        sum(own.total / own.count if isinstance(own, Mean) else own for own in terms if own is not None).backward()
        optimizer.step()
        scheduler.step()
    return model.state_dict()


def train(table, name, **settings):
    """The weights, the warnings, and what the run has noted on the whole batch."""
    with collected_warnings() as messages:
        trainer = table()[name](**settings).trainer()
        trainer.fit()
    record = Path(trainer.config.output_dir, "split_check.json")
    account = json.loads(record.read_text()).get("whole_batch") if trainer.rank == 0 and record.exists() else None
    return {key: value.clone().cpu() for key, value in trainer.model.state_dict().items()}, messages, account


def assert_exact(ranks, table, name, **settings):
    results = ranks.run(train, table, name, **settings)
    expected = plain_loop(table()[name](**settings))
    for state, *_ in results:
        assert_close(state, expected)
    return results[0][1:]


def mixed(batch, step=0):
    assert len(batch[0]) % 2 == 0, "it takes only even batches"
    return [0.7 * field + 0.3 * field.flip(0) for field in batch[:2]]


class MixingTrainer(CaseTrainer):
    calls = 0

    def train_step(self, batches):
        self.calls += self.case.counts
        assert self.calls == (self.step + 1) * self.case.counts or self.calls > self.step + 1
        self.optimize(self.compute_loss, [self.case.mix(batch, self.step) for batch in batches])


class MixedInStep(Program):
    counts = True
    mix = staticmethod(mixed)

    def trainer(self):
        trainer = super().trainer(MixingTrainer)

        @trainer.after_step
        def count():
            assert trainer.calls == trainer.step * self.counts

        return trainer


class MixedInPlace(MixedInStep):
    @staticmethod
    def mix(batch, step):
        batch[0].add_(batch[0].flip(0))
        return batch


class MixedLater(MixedInStep):
    counts = False

    @staticmethod
    def mix(batch, step):
        return mixed(batch) if step >= 2 else batch


class Remembering(CaseTrainer):
    def train_step(self, batches):
        self.case.remember(self.model, batches[0])
        self.optimize(self.compute_loss, batches)


class CentreInStep(Program):
    def model(self):
        model = super().model()
        model.register_buffer("centre", torch.zeros(4))
        return model

    def remember(self, model, batch):
        model.centre.lerp_(batch[1].mean(0), 0.5)

    def plain_loss(self, model, batch, step):
        self.remember(model, batch)
        return self.loss(model, batch, step)

    def trainer(self):
        return super().trainer(Remembering)


def mixing_collate(samples):
    return mixed(default_collate(samples))


def padding_collate(samples):
    return [pad_sequence(field, batch_first=True) for field in zip(*samples, strict=True)]


def sequences():
    return [(x.expand(1 + int(i) * 7 % 11, 4), y.expand(1 + int(i) * 7 % 11, 4)) for x, y, i in rows(36)]


class Centre(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class CentredGradient(nn.Module):
    def forward(self, x):
        x = x.clone()
        if x.requires_grad:
            x.register_hook(lambda gradient: gradient - gradient.mean(0))
        return x


class Keeping(nn.Linear):
    """It leaves a result where its caller does not see it."""

    def forward(self, x):
        self.kept = super().forward(x).softmax(1)
        return x + self.kept


class Prompted(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.prompt = nn.Bilinear(4, 4, 4), nn.Parameter(torch.ones(4))
        self.body.forward = lambda x, prompt: F.bilinear(x, prompt.expand_as(x), self.body.weight, self.body.bias)

    def forward(self, x):
        return self.body(x - x.mean(0), 2 * self.prompt)


class TimeFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.recurrent = nn.LSTM(2, 2)

    def forward(self, x):
        output, (hidden, _) = self.recurrent((x - x.mean(0)).view(-1, 2, 2).transpose(0, 1))
        return (output + hidden).transpose(0, 1).flatten(1)


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, momentum=0.0), nn.Tanh())

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=False)


def around_a_checkpoint(model, x, y):
    return checkpoint(dice, model, x, y, use_reentrant=False)


def penalised(model, x, y):
    between = (0.3 * x + 0.7 * y.flip(0)).requires_grad_()
    (slope,) = torch.autograd.grad(model(between).sum(), between, create_graph=True)
    return (slope.norm() - 1).square()


def adaptive(model, x, y):
    """The weight of a term follows its gradient at the last layer, as in VQGAN."""
    term = F.l1_loss(model(x), y)
    return term * torch.autograd.grad(term, model[2].weight, retain_graph=True)[0].norm()


def over_the_first(model, x, y):
    """The mask is empty on every rank but one."""
    return model(x)[torch.isin(y[:, 0], rows(36).tensors[1][::12, 0])].square().mean()


class Sized(nn.LazyLinear):
    def reset_parameters(self):
        if not self.has_uninitialized_params() and self.in_features:
            nn.init.eye_(self.weight)
            nn.init.zeros_(self.bias)


def seeded_noise(model, x, y):
    return F.mse_loss(model(x + torch.randn(x.shape, generator=torch.Generator().manual_seed(1), dtype=x.dtype)), y)


def seeded_numpy(model, x, y):
    np.random.seed(3)
    return F.mse_loss(model(x + torch.from_numpy(np.random.randn(*x.shape))), y)


class WithCollectives(Program):
    """A Mean, an all_gather with this rank's offset, and a term that needs the cure."""

    def loss(self, model, batch, step):
        x, y = batch[:2]
        offset = all_gather(torch.tensor([len(x)]))[: self.owner.rank].sum()
        return self.terms(model, x, y, all_gather(model(y)), offset)

    def plain_loss(self, model, batch, step):
        return self.terms(model, *batch[:2], model(batch[1]), 0)

    def terms(self, model, x, y, keys, offset):
        counted = Mean(((model(x) - y).abs() * (y > 0)).sum(), (y > 0).sum())
        contrast = F.cross_entropy(model(x) @ keys.T, torch.arange(len(x)) + offset)
        return {"counted": counted, "contrast": contrast, "dice": dice(model, x, y)}

    def trainer(self):
        self.owner = super().trainer()
        return self.owner


class AveragedCount(Program):
    samples = 31

    def extra(self, model, x, y):
        count = (y > 0).sum().double()
        dist.all_reduce(count)
        return ((model(x) - y).abs() * (y > 0)).sum() / (count / dist.get_world_size())

    def plain_loss(self, model, batch, step):
        return F.mse_loss(model(batch[0]), batch[1]) + own_count(model, *batch[:2])


class Normaliser(Program):
    """A number in Python follows the samples, and is used from the next step on."""

    def model(self):
        model = super().model()
        model.scale = 1.0
        return model

    def extra(self, model, x, y):
        scale, model.scale = model.scale, float(y.abs().max())
        return F.l1_loss(model(x), y) / scale


class Cropped(Program):
    """The model crops to its longest sample, and the parts' longest differ only in a step that no schedule checks."""

    steps, samples = 3, 36

    def dataset(self):
        x, y, index = rows(36).tensors
        lengths = torch.full((36,), 4).masked_fill((index >= 12) & (index < 23), 2)
        return torch.utils.data.TensorDataset(x[:, None].repeat(1, 4, 1), y, lengths)

    def loss(self, model, batch, step):
        x = batch[0] * torch.arange(4)[:, None]
        return F.mse_loss(model(x[:, : batch[2].max()]).mean(1), batch[1])


class LateSummand(Program):
    steps = 7

    def loss(self, model, batch, step):
        loss = F.mse_loss(model(batch[0]), batch[1])
        return loss + dice(model, *batch[:2]) if step >= 5 else loss


class EqualAtFirst(Program):
    """In the first batch, each part has as many samples under the mask, on two ranks and on three."""

    def loss(self, model, batch, step):
        chosen = torch.isin(batch[2], torch.tensor([0, 1, 4, 7, 10, 11, 12, 13, 14, 23, 24, 25, 26, 35]))
        return (model(batch[0]) - batch[1])[chosen].square().mean()


class WithIdleHead(Program):
    def model(self):
        return layers(body=None, idle=None, unused=None)

    def loss(self, model, batch, step):
        model.unused(model.body(batch[0]))
        return dice(model.body, *batch[:2])


def with_loader(make):
    return type("Loaded", (Program,), {"loader": lambda self: make()})


def mixing():
    return {
        "uneven and empty parts": with_term(dice, samples=15, batch_size=7),
        "a batch of 6 that must be even": with_term(
            lambda model, x, y: F.mse_loss(model(mixed([x, y])[0]), y), batch_size=6
        ),
        "mixup in train_step": MixedInStep,
        "an even batch in train_step": type("Even", (MixedInStep,), {"batch_size": 6}),
        "train_step mixes in place": MixedInPlace,
        "train_step mixes later": MixedLater,
        "train_step keeps a buffer": CentreInStep,
        "mixup in collate_fn": with_loader(lambda: DataLoader(rows(36), 12, collate_fn=mixing_collate)),
        "an even batch in collate_fn": with_loader(lambda: DataLoader(rows(36), 6, collate_fn=mixing_collate)),
        "padding": with_loader(lambda: DataLoader(sequences(), 5, collate_fn=padding_collate)),
        "workers": with_loader(lambda: DataLoader(rows(36), 12, collate_fn=mixing_collate, num_workers=1)),
        "a stream with workers": with_loader(
            lambda: DataLoader(Stream(36), 12, collate_fn=mixing_collate, num_workers=1)
        ),
        "inside forward": with_layer(Centre),
        "inside backward": with_layer(CentredGradient),
        "a result that is kept": with_layer(
            lambda: Keeping(4, 4), extra=staticmethod(lambda model, x, y: model[1].kept.mean(0).square().sum())
        ),
        "an argument without rows": with_layer(Prompted),
        "time first": with_layer(TimeFirst),
        "batch norm": with_layer(lambda: nn.BatchNorm1d(4), extra=staticmethod(dice)),
        "a checkpoint inside": with_layer(Checkpointed, extra=staticmethod(dice)),
        "a checkpoint around": with_term(around_a_checkpoint),
        "a gradient penalty": with_term(penalised),
        "a weight from a gradient": with_term(adaptive),
        "a seeded generator": with_term(seeded_noise),
        "seeded NumPy": with_term(seeded_numpy),
        "Mean and all_gather": WithCollectives,
        "torch.distributed": AveragedCount,
        "a number in Python": Normaliser,
        "shapes that differ between checks": Cropped,
        "a late summand": LateSummand,
        "a mean over none": with_term(over_the_first),
        "a lazy module": with_layer(lambda: Sized(4), extra=staticmethod(dice)),
        "a lazy module and train_step": type("Lazy", (MixedInStep,), {"model": lambda _: nn.Sequential(Sized(4))}),
        "counts that are equal at first": EqualAtFirst,
        "idle heads": WithIdleHead,
    }
