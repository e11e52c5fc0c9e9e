"""Programs as people write them for one device. Each is a class with a model and a loss."""

import copy
import random
import threading

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

from safedist import Mean, all_gather, all_sum
from tests.ranks import own_rank
from tests.training.cases import Case, CaseTrainer, layers, rows
from tests.training.loaders import Stream


class Program(Case):
    samples, batch_size, steps = 36, 12, 5

    def loss(self, model, batch, step):
        return {"main": F.mse_loss(model(batch[0]), batch[1]), "extra": self.extra(model, *batch[:2])}

    def extra(self, model, x, y):
        return None


def with_term(function, **attributes):
    """A program whose term `extra` is the function's result."""
    return type(function.__name__, (Program,), {"extra": staticmethod(function), **attributes})


def with_layer(make, **attributes):
    return type(
        "Layered", (Program,), {"model": lambda _: nn.Sequential(nn.Linear(4, 4), make(), nn.Linear(4, 4))} | attributes
    )


def with_loader(make, **attributes):
    return type("Loaded", (Program,), {"loader": lambda self: make(self), **attributes})


# Terms.


def summed(model, x, y):
    return 0.01 * (model(x) - y).abs().sum()


def own_count(model, x, y):
    return ((model(x) - y).abs() * (y > 0)).sum() / (y > 0).sum()


def averaged_count(model, x, y):
    count = (y > 0).sum().double()
    dist.all_reduce(count)
    return ((model(x) - y).abs() * (y > 0)).sum() / (count / dist.get_world_size())


def dice(model, x, y):
    scores, truth = model(x).sigmoid(), (y > 0).double()
    return 1 - (2 * (scores * truth).sum() + 1) / (scores.sum() + truth.sum() + 1)


def negatives(model, x, y):
    return F.cross_entropy(model(x) @ model(y).T, torch.arange(len(x)))


def balancing(model, x, y):
    return model(x).softmax(1).mean(0).square().sum()


def centred_rewards(model, x, y):
    """Its value is zero under any split, and only its gradient differs."""
    likelihood = model(x).log_softmax(1)[:, 0]
    return ((likelihood - likelihood.detach()).exp() * (y[:, 0] - y[:, 0].mean())).mean()


def mixup(model, x, y):
    share, order = np.random.beta(2, 2), torch.randperm(len(x))
    return F.mse_loss(model(share * x + (1 - share) * x[order]), share * y + (1 - share) * y[order])


def smoothed_weights(model, x, y):
    return F.cross_entropy(model(x), y.argmax(1), weight=torch.arange(1.0, 5).double(), label_smoothing=0.1)


def functional_batch_norm(model, x, y):
    return F.mse_loss(F.batch_norm(model(x), None, None, training=True), y)


TEACHER = nn.BatchNorm1d(4).double().requires_grad_(False)


def outside_teacher(model, x, y):
    return F.mse_loss(model(x), TEACHER(y))


def own_backward(model, x, y):
    F.l1_loss(model(x), y).backward()


def by_rank(model, x, y):
    return (1 + dist.get_rank()) * model(x).square().mean()


class Late(Program):
    steps = 8

    def loss(self, model, batch, step):
        return super().loss(model, batch, step) | ({"extra": dice(model, *batch[:2])} if step == 6 else {})


class GradNorm(Program):
    """The weight of a term follows this rank's gradient, and is used at the next step."""

    weight = 1.0

    def extra(self, model, x, y):
        term, weight = F.l1_loss(model(x), y), self.weight
        self.weight = float(torch.autograd.grad(term, model[2].weight, retain_graph=True)[0].norm())
        return weight * term


def noise_prediction(model, x, y):
    noise, times = torch.randn_like(x), torch.randint(1, 10, (len(x), 1))
    return F.mse_loss(model(x + noise * times / 10), noise)


def gradient_penalty(model, x, y):
    share = torch.rand(len(x), 1, dtype=x.dtype)
    between = (share * x + (1 - share) * y).requires_grad_()
    (slope,) = torch.autograd.grad(model(between).sum(), between, create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean()


def weight_penalty(model, x, y):
    return 0.01 * sum(parameter.square().sum() for parameter in model.parameters())


def sampled(model, x, y):
    choices = torch.distributions.Categorical(logits=model(x))
    gumbel = F.gumbel_softmax(model(x), hard=True)
    return -(choices.log_prob(choices.sample()) * y[:, 0]).mean() + (gumbel * y).mean() * random.random()


def gathered(model, x, y):
    scores = model(x) @ all_gather(model(y)).T
    sizes = all_gather(torch.tensor([len(x)]))
    return F.cross_entropy(scores, torch.arange(len(x)) + sizes[: dist.get_rank()].sum())


def global_dice(model, x, y):
    scores = model(x).sigmoid()
    return 1 - 2 * all_sum((scores * (y > 0)).sum()) / all_sum(scores.sum() + (y > 0).sum())


def counted(model, x, y):
    return Mean(((model(x) - y).abs() * (y > 0)).sum(), (y > 0).sum())


def in_pairs(model, x, y):
    return model(x).view(-1, 2, 4).var(1).mean()


def checkpointed_dropout(model, x, y):
    return checkpoint(lambda x: model(F.dropout(x)), x, use_reentrant=False).square().mean()


def numpy_noise(model, x, y):
    return F.mse_loss(model(x + torch.from_numpy(np.random.randn(*x.shape))), y)


# Layers.


class Codebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.eye(4))

    def forward(self, x):
        nearest = F.one_hot(torch.cdist(x.detach(), self.codes).argmin(1), 4).to(x.dtype)
        self.codes.lerp_(nearest.T @ x.detach(), 0.1)
        return x


class Queue(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(24, 4))

    def forward(self, x):
        self.keys = torch.cat([self.meet(x.detach()), self.keys])[:24]
        return x

    def meet(self, x):
        return x


class GatheredQueue(Queue):
    def meet(self, x):
        return all_gather(x)


class Observed(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("largest", torch.zeros(()))

    def forward(self, x):
        self.largest.copy_(torch.maximum(self.largest, x.detach().abs().max()))
        return x


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.TransformerEncoderLayer(2, 1, 8, dropout=0.3, batch_first=True)
        self.recurrent = nn.GRU(2, 2, num_layers=2, dropout=0.3, batch_first=True)

    def forward(self, x):
        return self.recurrent(self.block(x.view(-1, 2, 2)))[0].flatten(1)


def exported_batch_norm():
    example, free = (torch.randn(5, 4).double(),), ({0: torch.export.Dim("batch", min=2)},)
    return torch.export.export(nn.BatchNorm1d(4).double(), example, dynamic_shapes=free).module()


class IdleSpectralNorm(Program):
    """Every rank takes the branch in the first batch, and only the first rank in the second."""

    steps = 3

    def model(self):
        return layers(body=None, branch=nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)))

    def loss(self, model, batch, step):
        x, y, index = batch
        routed = (index < 13)[:, None]
        return F.mse_loss(model.body(x) + routed * model.branch(x) if routed.any() else model.body(x), y)


# Loaders.


class Samples(Dataset):
    def __init__(self, change):
        self.rows, self.change, self.generator = rows(36), change, np.random.default_rng(0)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.change(self, *self.rows[index])


def loader_of(change, collate=None):
    return lambda case: DataLoader(Samples(change), case.batch_size, collate_fn=collate)


def other_classes(dataset, x, y, index):
    return x, y.roll(own_rank()), index


def own_draws(dataset, x, y, index):
    return x + dataset.generator.normal(), y, index


def seeded_draws(dataset, x, y, index):
    dataset.generator.bit_generator.state = np.random.default_rng(int(index)).bit_generator.state
    return own_draws(dataset, x, y, index)


def global_draws(dataset, x, y, index):
    return x + np.random.normal() * torch.rand(()), y, index


def bad_in_the_second_batch(dataset, x, y, index):
    return None if index in (12, 13) else (x, y, index)


def bad_part(dataset, x, y, index):
    return None if 12 <= index < 18 else (x, y, index)


def without_bad(samples):
    return default_collate([sample for sample in samples if sample is not None])


def masking(samples):
    x, y, index = default_collate(samples)
    return x * torch.bernoulli(torch.full_like(x, 0.8)), y, index


def unseeded_split(case):
    order = torch.randperm(40, generator=torch.Generator().manual_seed(own_rank()))[:36]
    return DataLoader(TensorDataset(*rows(40)[order]), case.batch_size)


def locked(case):
    dataset = rows(36)
    dataset.lock = threading.Lock()
    return DataLoader(dataset, case.batch_size)


class Graphs(Program):
    """Each sample has its own number of nodes, and a batch is their union."""

    def loader(self):
        graphs = [(x[None].repeat(1 + int(i) % 5, 1), y[None].repeat(1 + int(i) % 5, 1)) for x, y, i in rows(36)]
        return DataLoader(graphs, 12, collate_fn=lambda samples: list(map(torch.cat, zip(*samples, strict=True))))


class TimeFirst(Program):
    def loader(self):
        return [(x.view(6, 2, 4), y.view(6, 2, 4)) for x, y, _ in super().loader()]

    def loss(self, model, batch, step):
        return {"main": F.mse_loss(model(batch[0]).cumsum(0), batch[1])}


class Sequences(Program):
    def loader(self):
        return [list(torch.stack([x, y], 1).permute(1, 0, 2)) for x, y, _ in super().loader()]

    def loss(self, model, batch, step):
        return {"main": model(torch.stack(batch)).mean(1).square().mean()}


# Steps of the user's.


class Scaling(CaseTrainer):
    def train_step(self, batches):
        self.optimize(self.compute_loss, [[2 * field for field in batch] for batch in batches])


class PastTheBatch(CaseTrainer):
    def train_step(self, batches):
        (own,) = batches
        self.optimize(lambda _: self.compute_loss(own), batches)


def with_step(program, kind):
    return type("Stepped", (program,), {"trainer": lambda self: program.trainer(self, kind)})


class Momentum(Program):
    """The teacher follows the student inside the loss."""

    def model(self):
        student = super().model()
        return layers(student=student, teacher=copy.deepcopy(student).requires_grad_(False))

    def loss(self, model, batch, step):
        for own, taught in zip(model.teacher.parameters(), model.student.parameters(), strict=True):
            own.data.lerp_(taught.data, 0.1)
        return F.mse_loss(model.student(batch[0].mul_(2)), model.teacher(batch[1]))


# What must be named: the program, and words of the report.
FAULTY = {
    **{
        function.__name__: (with_term(function), ["the term extra", "Mean(total, count)", "all_gather"])
        for function in (
            summed,
            own_count,
            dice,
            negatives,
            balancing,
            centred_rewards,
            mixup,
            smoothed_weights,
            by_rank,
        )
    },
    "averaged_count": (with_term(averaged_count, samples=31), ["the term extra"]),
    "backward in the loss": (with_term(own_backward), ["the loss calls backward() itself"]),
    "a late term": (Late, ["the term extra", "at step 6"]),
    "GradNorm": (GradNorm, ["the term extra"]),
    "functional batch norm": (with_term(functional_batch_norm), ["the term extra"]),
    "a teacher outside": (with_term(outside_teacher), ["the term extra"]),
    "TorchScript": (with_layer(lambda: torch.jit.script(nn.BatchNorm1d(4))), ["the term main", "1.running_var"]),
    "an exported module": (with_layer(exported_batch_norm), ["the term main"]),
    "a codebook": (with_layer(Codebook), ["the buffer 1.codes"]),
    "a queue": (with_layer(Queue), ["the buffer 1.keys"]),
    "an observer": (with_layer(Observed), ["the buffer 1.largest"]),
    "idle spectral norm": (IdleSpectralNorm, ["the buffer branch.parametrizations.weight.0._u"]),
    "other classes": (with_loader(loader_of(other_classes)), ["train_loader: 12 of 12 samples", "sorted(set(names))"]),
    "an unseeded split": (with_loader(unseeded_split), ["train_loader:", "seed a split"]),
    "dropped samples": (with_loader(loader_of(bad_in_the_second_batch, without_bad)), ["the term main", "at step 1"]),
    "a mean over nodes": (Graphs, ["the term main", "nodes"]),
    "time first": (TimeFirst, ["the term main"]),
    "a list of sequences": (Sequences, ["the term main"]),
    "a stream": (with_term(dice, loader=lambda _: DataLoader(Stream(36), 12)), ["the term extra"]),
    "a dataset that cannot be copied": (with_term(dice, loader=locked), ["the term extra"]),
    "batches made in train_step": (with_step(with_term(dice), Scaling), ["the term extra"]),
    "under dropout": (with_layer(Attending, extra=staticmethod(dice)), ["the term extra"]),
}
SOUND = {
    **{
        function.__name__: with_term(function)
        for function in (
            noise_prediction, gradient_penalty, weight_penalty, sampled, gathered, global_dice, counted, in_pairs,
            checkpointed_dropout, averaged_count, numpy_noise,
        )
    },
    "attention and dropout": with_layer(Attending),
    "batch norm": with_layer(lambda: nn.BatchNorm1d(4)),
    "spectral norm": with_layer(lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))),
    "a gathered queue": with_layer(GatheredQueue),
    "a momentum teacher": Momentum,
    "a generator that each sample seeds": with_loader(loader_of(seeded_draws)),
    "own draws": with_loader(loader_of(own_draws)),
    "a locked dataset": with_loader(locked),
    "global draws": with_loader(loader_of(global_draws)),
    "masks in collate_fn": with_loader(loader_of(lambda _, *sample: sample, masking)),
    "data past the batch": with_step(Program, PastTheBatch),
    "batches made in train_step": with_step(Program, Scaling),
}  # fmt: skip
OTHERS = {
    "a dropped part": with_loader(loader_of(bad_part, without_bad)),
    "squeeze": with_term(lambda model, x, y: F.cross_entropy(model(x).squeeze(), y.argmax(1)).add(0), samples=15),
    "several": with_layer(Queue, extra=staticmethod(dice)),
}


def single_precision(program):
    def loss(self, model, batch, step):
        return program.loss(
            self, model, [field.float() if field.is_floating_point() else field for field in batch], step
        )

    return type("Single", (program,), {"build_model": lambda self: program.build_model(self).float(), "loss": loss})
