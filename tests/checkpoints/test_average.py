"""The moving average, in any dtype and with any buffers."""

import sys

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from safedist._run.average import MovingAverage
from tests.training.cases import Case, assert_close


class Masked(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.gate = nn.Parameter(torch.tensor([0.0, -torch.inf]))
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(5))
        self.register_buffer("table", torch.rand(64))
        self.register_buffer("position_ids", torch.arange(2**24 - 256, 2**24 + 256))
        self.register_buffer("order", torch.arange(4))
        self.register_buffer("lowest", torch.tensor(torch.inf))


@pytest.mark.parametrize("decay", [0.9, 0.999, 0.9999])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_constants_stay_and_indices_are_not_blended(decay, dtype):
    model = Masked().to(dtype)
    average = MovingAverage(model, decay)
    for step in range(6):
        average.update()
        model.order = model.order.roll(1)
        model.lowest.fill_(2 if step else torch.inf)
    average.update()
    torch.testing.assert_close(average.model.state_dict(), model.state_dict(), rtol=0, atol=0)


class Halved(Case):
    steps, dtype = 12, torch.bfloat16

    def build_model(self):
        return super().build_model().to(self.dtype)

    def loss(self, model, batch, step):
        return (model(batch[0].to(self.dtype)).float() - batch[1]).square().mean()


def follow_in_float64(case):
    trainer, seen = case.trainer(), []
    trainer.after_step(lambda: seen.append({k: v.clone().double() for k, v in trainer.model.state_dict().items()}))
    trainer.fit("auto")
    return seen


@pytest.mark.parametrize("dtype, shard", [(torch.bfloat16, "none"), (torch.float16, "none"), (torch.bfloat16, "model")])
def test_16_bit_weights_are_averaged_in_float32_also_across_a_resume(pools, tmp_path, dtype, shard):
    settings, seen = {"output_dir": tmp_path, "ema_decay": 0.99, "dtype": dtype, "shard": shard}, []
    for steps in (5, 12):
        seen += pools[2].run(follow_in_float64, Halved(steps=steps, **settings))[0]
    exact = seen[0]
    for weights in seen[1:]:
        exact = {key: 0.99 * exact[key] + 0.01 * weights[key] for key in exact}
    assert_close(load_file(tmp_path / "model_ema.safetensors"), {key: own.to(dtype) for key, own in exact.items()}, 0)


def test_an_update_that_was_not_applied_leaves_the_average_as_it_was():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    average = MovingAverage(model, 0.5)
    average.update()
    first = {name: value.clone() for name, value in model.state_dict().items()}
    for value in model.state_dict().values():
        value += 2
    average.update(torch.tensor(False))
    assert_close(average.model.state_dict(), first, 0)
    average.update(torch.tensor(True))
    assert_close(average.model.state_dict(), {name: value + 1 for name, value in first.items()}, 1e-6)


def test_an_update_makes_no_call_for_each_layer():
    def calls_for(layers):
        average, calls = MovingAverage(nn.Sequential(*(nn.BatchNorm1d(2) for _ in range(layers))), 0.5), []
        average.update()
        average.update()
        sys.setprofile(lambda frame, event, _: event in ("call", "c_call") and calls.append(event))
        try:
            average.update(torch.tensor(True))
        finally:
            sys.setprofile(None)
        return len(calls)

    assert calls_for(2) == calls_for(50) < 100
