"""A recomputed module finds in backward the state that its forward found, or the job stops."""

import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from tests.training.cases import Case, assert_same, error_of

GAIN = 1.0


class Block(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.gain, self.calls, self.count = how, 1.0, 0, torch.zeros(())
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4) if how == "eval mode" else nn.Identity()
        self.draws = np.random.default_rng(0), torch.Generator().manual_seed(0)

    def forward(self, x):
        self.calls += 1
        self.count += 1
        if self.how == "in-place input":
            x = nn.functional.leaky_relu(x, 0.2, inplace=True)
        gains = {
            "counter": self.calls / 4,
            "tensor counter": float(self.count) / 4,
            "generator": self.draws[0].random() + float(torch.rand((), generator=self.draws[1])),
            "global": GAIN,
        }
        return (self.norm(self.linear(x * 2)) * gains.get(self.how, self.gain)).tanh()


class Net(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.stem, self.block = how, nn.Linear(4, 4), Block(how)

    def forward(self, x):
        global GAIN
        x = self.stem(x)
        self.block.gain = GAIN = 2.0
        self.block.eval()
        with self.block.linear.register_forward_hook(lambda _, args, output: output + (self.how == "hook")):
            y = self.block(x)
        self.block.train()
        self.block.gain, GAIN = 0.5 if self.how == "attribute" else 2.0, 1.0
        if self.how == "input changed later":
            x += 1
        return x + y


class Recomputed(Case):
    steps, how = 3, None

    def __init__(self, **settings):
        super().__init__(recompute=["block"], **settings)

    def model(self):
        return Net(self.how)


@pytest.mark.parametrize(
    "how", ["hook", "attribute", "eval mode", "counter", "tensor counter", "generator", "in-place input"]
)
def test_state_set_for_one_call_is_found_again(pools, how):
    assert_same(pools[2], Recomputed(how=how))


@pytest.mark.parametrize(
    "how, words", [("global", "got another result"), ("input changed later", "has since changed it in place")]
)
def test_state_that_cannot_be_restored_is_refused(pools, how, words):
    message = error_of(pools[1], Recomputed(how=how))
    assert "recompute" in message
    assert words in message


class Keeping(nn.Linear):
    def forward(self, x):
        self.unused = super().forward(x).tanh()
        return super().forward(x)


class KeepsAResult(Recomputed):
    steps = 6

    def model(self):
        return nn.ModuleDict({"block": Keeping(4, 4)})

    def loss(self, model, batch, step):
        return super().loss(model.block, batch, step)


def results_alive():
    trainer, results = KeepsAResult().trainer(), []
    trainer.model.block.register_forward_hook(lambda own, *_: results.append(weakref.ref(own.unused)))
    trainer.fit()
    gc.collect()
    return sum(result() is not None for result in results)


def test_a_result_that_a_module_keeps_does_not_keep_those_of_earlier_steps(pools):
    assert pools[1].run(results_alive) == [1]
