"""Weights that drift apart, and a loss that stays non-finite."""

from collections import UserDict

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from tests.training.cases import Case, error_of, fit, layers


class Edited(Case):
    def scheduler(self, optimizer):
        return None

    def before_step(self, model, step):
        if step == 3 and dist.get_rank() == 1:
            with torch.no_grad():
                model[2].bias[1] += 1e-6


@pytest.mark.parametrize("steps, noticed", [(6, 6), (500, 100)])
def test_drift_is_named_within_100_steps_and_at_the_end(ranks, steps, noticed):
    message = error_of(ranks, Edited(steps=steps))
    assert f"the weights at step {noticed}: they have drifted apart" in message
    assert "2.bias: fingerprint" in message
    assert "on rank 1" in message


class Diverging(Case):
    samples, steps, fault, bad_steps = 21, 20, None, range(2, 20)

    def model(self):
        return layers(stem=None, norm=nn.BatchNorm1d(4), head=None, depth=None)

    def loss(self, model, batch, step):
        is_bad = step in self.bad_steps and dist.get_rank() == 1
        hidden = model.norm(model.stem(batch[0] / (0 if is_bad and self.fault == "input" else 1)))
        depth = model.depth(hidden).square().mean()
        if is_bad and self.fault != "input":
            depth = (-depth).log() if self.fault == "loss" else (depth * 0).sqrt()
        return {"boxes": model.head(hidden).square().mean(), "depth": depth}


@pytest.mark.parametrize(
    "fault, words",
    [
        ("loss", "rank 1: the term depth is nan"),
        ("gradient", "rank 1: the term depth is finite, but its gradient is not, first in depth"),
        ("input", "rank 1: the first module with a non-finite output is stem"),
    ],
)
def test_divergence_names_the_term_the_rank_and_the_module(ranks, fault, words):
    message = error_of(ranks, Diverging(fault=fault, max_skipped_steps=4))
    assert message.startswith("4 updates in a row were skipped")
    assert words in message
    assert fault == "input" or "boxes" not in message


def test_skips_that_are_not_in_a_row_do_not_end_the_run(pools):
    state, _ = pools[2].run(fit, Diverging(fault="loss", max_skipped_steps=3, bad_steps=(2, 3, 5, 6, 8, 9)))[0]
    assert state["norm.num_batches_tracked"] == 20 - 6


class BadBatches(Case):
    kind = dict

    def loader(self):
        return DataLoader(self.dataset(), 7, collate_fn=lambda samples: self.kind(x=samples[0][0][None] / 0))

    def loss(self, model, batch, step):
        return model(batch["x"]).mean()


@pytest.mark.parametrize("kind", [dict, UserDict])
def test_a_batch_that_is_not_finite_is_named_in_any_mapping(pools, kind):
    assert "the batch itself holds NaN or infinity" in error_of(pools[2], BadBatches(kind=kind, max_skipped_steps=2))
