"""The dry run says which term trains which module, and where a gradient stops."""

import copy
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional as F

from safedist import Mean
from tests.training.cases import Case, assert_close, assert_same, error_of, fit, layers
from tests.training.loaders import Streamed
from tests.training.norms import Normed


def check(case):
    report = case.trainer().check()
    return json.loads(json.dumps(report.as_dict())), str(report)


CUTS = {
    "detach": lambda model, x: model.neck(model.stem(x)).detach(),
    "data": lambda model, x: model.neck(model.stem(x)).data,
    "no_grad": lambda model, x: torch.no_grad()(model.neck)(model.stem(x)),
    "argmax": lambda model, x: F.one_hot(model.neck(model.stem(x)).argmax(1), 4).double(),
    "comparison": lambda model, x: (model.neck(model.stem(x)) > 0).double(),
    "zero": lambda model, x: model.neck(model.stem(x)) * 0 + x,
    "round": lambda model, x: model.neck(model.stem(x)).round() + x,
}


class Severed(Case):
    cut = None

    def model(self):
        return layers(stem=None, neck=None, middle=None, head=None)

    def loss(self, model, batch, step):
        return {"text": F.mse_loss(model.head(model.middle(CUTS[self.cut](model, batch[0]))), batch[1])}

    def plain_loss(self, model, batch, step):
        return self.loss(model, batch, step)["text"]


@pytest.mark.parametrize(
    "cut, kind",
    [
        ("detach", "detach or no_grad"),
        ("data", "detach or no_grad"),
        ("no_grad", "detach or no_grad"),
        ("argmax", "not differentiable"),
        ("comparison", "not differentiable"),
        ("zero", "exactly zero"),
        ("round", "exactly zero"),
    ],
)
def test_a_cut_is_named_with_the_modules_on_both_sides(pools, cut, kind):
    (report, text), other = pools[2].run(check, Severed(cut=cut))
    (finding,) = report["findings"]
    assert (finding["kind"], finding["term"], finding["modules"]) == (kind, "text", ["stem", "neck"])
    assert (finding["last_reached"], finding["first_not_reached"]) == ("middle", "neck")
    assert kind == "exactly zero" or "test_check.py" in finding["message"]
    assert other == (report, text)


def test_fit_warns_with_the_same_finding_and_equals_the_plain_loop(ranks):
    (warning,) = assert_same(ranks, Severed(cut="detach"))
    assert ranks.run(check, Severed(cut="detach"))[0][0]["findings"][0]["message"] in warning
    assert assert_same(ranks, Severed(cut="detach", unused_parameters="ignore")) == []
    assert "stem and neck: no gradient" in error_of(ranks, Severed(cut="detach", unused_parameters="error"))


class TwoTasks(Case):
    def model(self):
        return layers(frozen=nn.Linear(4, 4).requires_grad_(False), body=None, left=None, right=None)

    def loss(self, model, batch, step):
        hidden = model.body(model.frozen(batch[0]))
        return {"a": model.left(hidden).square().mean(), "b": Mean(model.right(hidden).square().sum(), len(hidden))}

    def plain_loss(self, model, batch, step):
        hidden = model.body(model.frozen(batch[0]))
        return model.left(hidden).square().mean() + model.right(hidden).square().sum() / len(hidden)


def test_heads_that_each_get_their_own_term_are_no_finding(ranks):
    report, text = ranks.run(check, TwoTasks())[0]
    assert {row["module"]: row["cells"] for row in report["rows"]} == {
        "frozen": ["frozen", "frozen"],
        "body": ["reached", "reached"],
        "left": ["reached", "none"],
        "right": ["none", "reached"],
    }
    assert text.endswith("No findings.")


class Orphaned(TwoTasks):
    def optimizer(self, model):
        return torch.optim.SGD([*model.body.parameters(), *model.left.parameters(), model.right.bias], lr=0.1)


def test_a_trainable_parameter_in_no_optimizer_is_named(ranks):
    (warning,) = assert_same(ranks, Orphaned())
    assert "right.weight: trainable, but in no optimizer" in warning


class RootOfZero(TwoTasks):
    def loss(self, model, batch, step):
        return super().loss(model, batch, step) | {"c": (model.right(batch[0]) * 0).sum().sqrt()}


def test_a_non_finite_gradient_is_a_finding(pools):
    (finding,) = pools[2].run(check, RootOfZero())[0][0]["findings"]
    assert (finding["kind"], finding["term"], finding["modules"]) == ("non-finite", "c", ["right"])


class StartsAtZero(Case):
    def model(self):
        model = super().model()
        nn.init.zeros_(model[2].weight)
        return model


def test_weights_that_start_at_zero_raise_no_alarm(pools):
    assert assert_same(pools[2], StartsAtZero()) == []


class ResNet(Case):
    batch_size = 2

    def build_model(self):
        return layers(backbone=torchvision.models.resnet50(num_classes=4), head=None, spare=None)

    def loss(self, model, batch, step):
        return model.head(model.backbone(torch.rand(2, 3, 40, 40))).square().mean()


def test_a_resnet_50_is_one_line(pools):
    ((report, text),) = pools[1].run(check, ResNet())
    assert [row["module"] for row in report["rows"]] == ["backbone", "head", "spare"]
    assert len(text.splitlines()) < 8


class Dropping(Normed):
    def loss(self, model, batch, step):
        return super().loss(model, (F.dropout(batch[0]) * np.random.rand() * random.random(), batch[1]), step)


def random_states():
    return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()


def check_then_fit(case):
    trainer = case.trainer()
    first, second, *_ = trainer.model.parameters()
    first.grad = torch.ones_like(first)
    weights, streams = copy.deepcopy(trainer.model.state_dict()), random_states()
    trainer.check()
    assert_close(trainer.model.state_dict(), weights, 0)
    assert random_states() == streams
    assert first.grad.eq(1).all()
    assert second.grad is None
    assert not Path(trainer.config.output_dir).exists()
    trainer.fit()
    return trainer.model.state_dict()


@pytest.mark.parametrize("kind", [Dropping, Streamed])
def test_checking_leaves_no_trace(ranks, kind):
    assert_close(ranks.run(check_then_fit, kind())[-1], ranks.run(fit, kind())[-1][0], 0)


def fit_with_dropout_both_ways():
    case = Dropping()
    trainer, streams = case.trainer(), torch.get_rng_state()
    others = np.random.get_state(), random.getstate()
    trainer.fit()
    model, batches = case.build_model(), list(case.loader())
    optimizer = case.optimizer(model)
    scheduler = case.scheduler(optimizer)
    torch.set_rng_state(streams)
    np.random.set_state(others[0])
    random.setstate(others[1])
    for step in range(case.steps):
        optimizer.zero_grad()
        case.loss(model, batches[step % len(batches)], step).backward()
        optimizer.step()
        scheduler.step()
    return trainer.model.state_dict(), model.state_dict()


def test_the_dry_run_in_fit_uses_up_no_random_numbers(pools):
    assert_close(*pools[1].run(fit_with_dropout_both_ways)[0])
