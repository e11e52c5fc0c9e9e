"""Features of training that are drawn together, as written for safedist and for a plain loop.

To add a feature, give it a line in FEATURES. A field of `TrainerConfig` that must not change the result needs no more.
Any other is an attribute of `Combination`, used where the model, the loss, the trainer or the plain loop is made.
"""

import random
import signal
import time
from collections import defaultdict
from functools import partial
from itertools import chain
from types import SimpleNamespace
from unittest import mock

import torch
from schedulefree import SGDScheduleFree
from torch import nn
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, default_collate
from torchmetrics import MeanSquaredError

from safedist import Mean, all_gather
from safedist._runtime import signals
from tests.ranks import own_rank
from tests.training.cases import Case, CaseTrainer, layers, rows
from tests.training.loaders import Stream

EITHER = [False, True]
# The values to draw from, or a function that draws.
FEATURES = {
    "world_size": [1, 2, 2, 3, 3, 4],
    "device": ["cpu"] * 5 + ["sim"],
    "samples": range(1, 21),
    "batch_size": range(1, 10),
    "accumulation": [1, 1, 1, 2, 3],
    "loading": ["in order", "shuffled", "uneven sampler", "stream", "ready-made"] * 3 + ["workers"],
    # The model.
    "norm": EITHER,
    "tied": EITHER,
    "channels_last": EITHER,
    "idle_head": EITHER,
    "dropout": [0.0] * 7 + [0.3],
    # The loss: which samples reach the expert, which elements and steps have the masked term, and the other terms.
    "routed": lambda chance: chance.sample(range(20), chance.randint(0, 5)),
    "threshold": [-9.0, 0.0, 1.5, 9.0],
    "idle_steps": lambda chance: chance.sample(range(6), chance.randint(0, 4)),
    "scalar": EITHER,
    "meeting": EITHER,
    "labels": EITHER,
    # From which step on a term mixes the samples with no all_gather, and so needs the whole batch.
    "mixing_from": [None, None, None, None, 0, 2],
    "whole_batch": [False] * 5 + [True],
    # The update.
    "algorithm": ["SGD", "AdamW"] * 2 + ["closure", "schedule-free"],
    "kernel": ["plain", "foreach", "fused"],
    "precision": ["fp32", "fp32", "fp32", "fp32", "bf16", "fp16"],
    "clipped": EITHER,
    "compile": [False] * 9 + [True],
    # The memory. Under "auto", rank 0 has room for two samples.
    "micro_batch_size": [None, None, None, None, 1, 2, "auto"],
    "recompute": [(), (), "body"],
    "shard": ["none", "none", "optimizer", "model"],
    # Around the training. The hooks move a tracked teacher, and keep a tracked count of their calls.
    "ema_decay": [None, 0.7],
    "hooks": EITHER,
    "validation": EITHER,
    "collecting": EITHER,
    "scored_by_batch": [False, False, True],
    "deterministic": [False] * 5 + [True],
    # The stop.
    "stop_at": range(1, 5),
    "stop_by": ["max_steps", "stop", "signal", "max_time"],
    "resume_on": [None, None, None, None, 1, 2, 3, 4],
    "resume_in_pieces": ["as before"] * 4 + [None, 3, 3],
    "resume_shard": ["as before"] * 3 + ["none", "optimizer", "model"],
}
# Where the first holds, the second is forced.
LIMITS = [
    # These span one batch, where the plain loop's batch is the whole window.
    (lambda drawn: drawn["accumulation"] > 1, {"norm": False, "meeting": False, "mixing_from": None}),
    # Under "auto" the loss itself lacks room, and so would for the whole batch.
    (lambda drawn: drawn["micro_batch_size"] == "auto", {"mixing_from": None, "whole_batch": False}),
    # Batch norm would span one piece.
    (lambda drawn: drawn["norm"], {"micro_batch_size": None, "resume_in_pieces": "as before"}),
    # A run that resumes with whole parts must have begun in pieces.
    (lambda drawn: drawn["resume_in_pieces"] is None and not drawn["micro_batch_size"], {"micro_batch_size": 2}),
    # Beside all_gather, cross-entropy may cover the whole batch already, and so is taken for a plain mean.
    (lambda drawn: drawn["meeting"], {"labels": False}),
    # An optimizer with a closure cannot skip a step.
    (lambda drawn: drawn["algorithm"] == "closure" and drawn["precision"] == "fp16", {"precision": "bf16"}),
    # It also couples all the parameters.
    (lambda drawn: drawn["algorithm"] == "closure", {"shard": "none", "resume_shard": "as before"}),
    # Workers are forked for each epoch, so short epochs would take most of the test's time.
    (lambda drawn: drawn["loading"] == "workers", {"samples": 19, "batch_size": 3}),
    # Each rank with the simulated device takes seconds to start.
    (lambda drawn: drawn["device"] == "sim", {"world_size": 2, "compile": False}),
    (lambda drawn: drawn["device"] == "sim" and drawn["resume_on"], {"resume_on": 1}),
]
HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}
# Keeps fp16's first scale from overflowing, which a rank's part of a gradient may do a step later than the whole.
GAIN = 2**-6


def draw(seed):
    """Each feature has its own stream, so a new one leaves the others' draws as they were."""
    drawn = {}
    for name, values in FEATURES.items():
        chance = random.Random(f"{seed} {name}")
        drawn[name] = values(chance) if callable(values) else chance.choice(values)
    for applies, forced in LIMITS:
        drawn |= forced if applies(drawn) else {}
    return drawn


class TwoStepSGD(torch.optim.SGD):
    def step(self, closure):
        for _ in range(2):
            super().step(closure)


class Teacher(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.zeros(4, 4))
        self.register_buffer("steps", torch.zeros(()))
        self.register_buffer("epochs", torch.zeros(()))

    def follow(self, model):
        self.weight.lerp_(model.head.weight.detach(), 0.2)
        self.steps += 1

    def count_epoch(self):
        self.epochs += 1


def outputs(model, batch):
    return model.head(model.body(batch[0].to(model.head.weight.dtype)))


def prefixed(prefix, tensors):
    return {prefix + name: value for name, value in tensors.items()}


class Scoring(CaseTrainer):
    def eval_step(self, batch):
        self.metrics["error"].update(self.case.scored(self.model, batch), batch[1])


class Combination(Case):
    """Its weights are float64, except under half precision."""

    steps, world_size, loading = 6, 1, "in order"
    norm, tied, channels_last, idle_head, dropout = False, False, False, False, 0.0
    routed, threshold, idle_steps, scalar, meeting = (), 0.0, (), True, False
    algorithm, kernel, clipped = "SGD", "plain", False
    labels, hooks, validation, collecting = False, False, False, False
    stop_at, stop_by, resume_on, resume_in_pieces, stopping = 1, "max_steps", None, "as before", False
    resume_shard, scored_by_batch, mixing_from = "as before", False, None

    def __init__(self, **features):
        super().__init__(**features)
        self.half = HALF.get(self.settings.get("precision"))
        self.settings["max_grad_norm"] = 0.3 * GAIN if self.clipped else None
        self.settings["max_time"] = "1h" if self.stop_by == "max_time" else None
        # Some ranks skip the expert, so it stays whole. The head's weight is read by hooks.
        self.settings["shard_blocks"] = "body", "head", "auxiliary"
        self.seen, self.scores, self.seconds_skipped = defaultdict(set), {}, 0
        self.teacher = Teacher().to(torch.float32 if self.half else torch.float64)
        self.held_out = {"day": rows(5, seed=1), "night": rows(2, seed=2)}
        # The fixture that gives the ranks.
        self.pools = "simulated_pools" if self.settings.get("device") == "sim" else "pools"

    # What both sides share.

    def model(self):
        norm = nn.BatchNorm2d(2) if self.norm else nn.Identity()
        image = nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 2, 2, padding=1), norm, nn.Flatten()
        body = nn.Sequential(nn.Linear(4, 8), *image, nn.Dropout(self.dropout), nn.Linear(18, 4), nn.Tanh())
        model = layers(body=body, expert=None, head=None, auxiliary=None, **({"idle": None} if self.idle_head else {}))
        if self.tied:
            model.expert.weight = model.head.weight
        return model.to(memory_format=torch.channels_last) if self.channels_last else model

    def build_model(self):
        return super().build_model().to(torch.float32 if self.half else torch.float64)

    def optimizer(self, model):
        kernel = {"foreach": False} if self.kernel == "plain" else {self.kernel: True}
        if self.algorithm == "AdamW":
            # With the usual eps, Adam blows a gradient that is mere rounding up to a whole step.
            return torch.optim.AdamW(model.parameters(), lr=0.02, eps=0.1 * GAIN, weight_decay=0.1, **kernel)
        rates = {"lr": 0.05 / GAIN, "momentum": 0.9, "weight_decay": 0.01 * GAIN}
        if self.algorithm == "schedule-free":
            return SGDScheduleFree(model.parameters(), **rates, foreach=self.kernel != "plain")
        sgd = (TwoStepSGD if self.algorithm == "closure" else torch.optim.SGD)(model.parameters(), **rates, **kernel)
        if self.kernel == "fused":
            # Also in a plain loop, fused SGD fails where one parameter gets its first gradient later than another.
            sgd.state.update({weight: {"momentum_buffer": torch.zeros_like(weight)} for weight in model.parameters()})
        return sgd

    def terms(self, model, batch, step, gather):
        """The scalar terms, and the elements of the masked one."""
        dtype = model.head.weight.dtype
        x, y, index = batch[0].to(dtype), batch[1].to(dtype), batch[2]
        if self.hooks:
            y = y + (x[:, None] * self.teacher.weight).sum(2)
        hidden = model.body(x)
        routed = torch.isin(index, index.new_tensor(self.routed))
        if routed.any():
            hidden = torch.where(routed[:, None], model.expert(hidden), hidden)
        scalars = {"all": GAIN * (model.head(hidden) - y).square().mean()} if self.scalar else {}
        if self.labels:
            logits = GAIN * model.head(hidden).to(dtype)
            scalars["labels"] = F.cross_entropy(logits, batch[1].argmax(1), logits.new_tensor([1, 2, 0.5, 4]))
        if self.meeting:
            scalars["meeting"] = GAIN * gather(hidden).to(dtype).logsumexp(0).mean()
        if self.is_mixing(step):
            scalars["mixing"] = GAIN * hidden.to(dtype).mean(0).square().sum()
        if step in self.idle_steps:
            return scalars, None
        return scalars, GAIN * (model.auxiliary(hidden) - y).square()[y > self.threshold]

    def scored(self, model, batch):
        values = outputs(model, batch)
        return values - values.mean(0) if self.scored_by_batch else values

    def is_mixing(self, step):
        return self.mixing_from is not None and step >= self.mixing_from

    def together(self, model, average, results):
        """Half precision rounds outputs by more than it moves the weights, so there they are left out."""
        tensors = model.state_dict() | prefixed("teacher.", self.teacher.state_dict()) | ({} if self.half else results)
        tensors |= prefixed("average.", average.state_dict() if average else {})
        return {name: value.clone().cpu() for name, value in tensors.items()}

    def batches(self):
        """The numbers of the samples in each batch of an epoch, unless they are shuffled."""
        numbers, batches = list(range(self.samples)), []
        while numbers:
            size = 1 + 5 * len(batches) % self.batch_size if self.loading == "uneven sampler" else self.batch_size
            batches.append(numbers[:size])
            del numbers[:size]
        return batches

    # Under safedist.

    def loader(self):
        if self.loading == "uneven sampler":
            return DataLoader(self.dataset(), batch_sampler=self.batches())
        dataset = Stream(self.samples) if self.loading == "stream" else self.dataset()
        options = {"shuffled": {"shuffle": True}, "workers": {"num_workers": 1}}
        loader = DataLoader(dataset, self.batch_size, **options.get(self.loading, {}))
        return list(loader) if self.loading == "ready-made" else loader

    def loss(self, model, batch, step):
        self.seen[step] |= set(batch[2].tolist())
        if self.settings.get("micro_batch_size") == "auto" and own_rank() == 0 and len(batch[2]) > 2:
            raise torch.OutOfMemoryError("out of memory")
        if self.stopping and step + 1 == self.stop_at:
            self.ask_to_stop()
        scalars, errors = self.terms(model, batch, step, all_gather)
        return scalars | ({} if errors is None else {"masked": Mean(errors.sum(), len(errors))})

    def trainer(self):
        if self.stopping and self.stop_by == "max_steps":
            self.steps = self.stop_at
        loaders = {name: DataLoader(dataset, 3) for name, dataset in self.held_out.items()}
        scoring = {"val_loader": loaders, "metrics": {"error": MeanSquaredError().set_dtype(torch.float64)}}
        trainer = self.running = super().trainer(Scoring, **(scoring if self.validation else {}))
        trainer.after_evaluation(self.scores.update)
        if self.hooks:
            trainer.track(teacher=self.teacher)
            trainer.after_step(lambda: self.teacher.follow(trainer.model))
            trainer.after_epoch(self.teacher.count_epoch)
        return trainer

    def own_clock(self):
        """In this context `ask_to_stop` can let the time run out."""
        clock = SimpleNamespace(monotonic=lambda: time.monotonic() + self.seconds_skipped)
        return mock.patch.object(signals, "time", clock)

    def ask_to_stop(self):
        if self.running.rank == self.running.world_size - 1:
            if self.stop_by == "stop":
                self.running.stop()
            elif self.stop_by == "signal":
                signal.raise_signal(signal.SIGTERM)
            elif self.stop_by == "max_time":
                self.seconds_skipped = 3600

    def outcome(self, trainer):
        """The tensors that must equal those of `expected`, and survive a stop."""
        results = {name: torch.tensor(score, dtype=torch.float64) for name, score in self.scores.items()}
        if self.collecting:
            loader = DataLoader(self.held_out["day"], 3, shuffle=True)
            results["collected"] = trainer.collect(lambda batch: outputs(trainer.model, batch), loader)
        return self.together(trainer.model, getattr(trainer, "ema_model", None), results)

    # In plain PyTorch.

    def windows(self, seen):
        """The samples of each step. A shuffle is safedist's to choose, so it is taken from what the ranks have seen."""
        batches, count = self.batches(), self.accumulation
        epoch = [list(chain(*batches[start : start + count])) for start in range(0, len(batches), count)]
        windows = [epoch[step % len(epoch)] for step in range(self.steps)]
        if self.loading != "shuffled":
            return windows
        shuffled = [sorted(set().union(*(own[step] for own in seen))) for step in range(self.steps)]
        assert list(map(len, shuffled)) == list(map(len, windows))
        for start in range(0, self.steps, len(epoch)):
            numbers = list(chain(*shuffled[start : start + len(epoch)]))
            assert len(set(numbers)) == len(numbers)
        return shuffled

    def plain_loss(self, model, batch, step):
        scalars, errors = self.terms(model, batch, step, lambda value: value)
        values = [*scalars.values(), *([] if errors is None else [errors.sum() / max(len(errors), 1)])]
        return sum(values) if values else None

    def expected(self, seen=()):
        """PyTorch's own recipe, in which autocast and the scaler do nothing at full precision."""
        model, dataset = self.build_model(), self.dataset()
        optimizer = self.optimizer(model)
        scheduler, scaler = self.scheduler(optimizer), torch.amp.GradScaler("cpu", enabled=self.half == torch.float16)
        decay, steps_per_epoch = self.settings.get("ema_decay"), -(-len(self.batches()) // self.accumulation)
        average = decay and AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(decay), use_buffers=True)

        def differentiate(step, window):
            optimizer.zero_grad()
            with torch.autocast("cpu", self.half, enabled=bool(self.half)):
                loss = self.plain_loss(model, default_collate([dataset[number] for number in window]), step)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            if self.clipped:
                nn.utils.clip_grad_norm_(model.parameters(), self.settings["max_grad_norm"])

        if self.algorithm == "schedule-free":
            optimizer.train()
        for step, window in enumerate(self.windows(seen)):
            if not (self.scalar or self.labels or self.meeting or self.is_mixing(step)) and step in self.idle_steps:
                # With no term there is no update, but batch norm has seen the batch.
                with torch.autocast("cpu", self.half, enabled=bool(self.half)):
                    self.plain_loss(model, default_collate([dataset[number] for number in window]), step)
            else:
                if self.algorithm == "closure":
                    optimizer.step(partial(differentiate, step, window))
                else:
                    differentiate(step, window)
                    scaler.step(optimizer)
                    scaler.update()
                scheduler.step()
                if average:
                    average.update_parameters(model)
            if self.hooks:
                self.teacher.follow(model)
                self.teacher.epochs += (step + 1) % steps_per_epoch == 0
        if self.algorithm == "schedule-free":
            optimizer.eval()
        average = average and average.module
        return self.together(model, average, self.plain_results(model, average))

    @torch.no_grad()
    def plain_results(self, model, average):
        results = {"collected": outputs(model.eval(), self.held_out["day"].tensors)} if self.collecting else {}
        for prefix, own in {"": model, "ema/": average}.items():
            for name, dataset in self.held_out.items() if own and self.validation else ():
                values = torch.cat([self.scored(own.eval(), batch) for batch in DataLoader(dataset, 3)])
                results[f"{prefix}{name}/error"] = F.mse_loss(values, dataset.tensors[1])
        return results
