"""The whole batch on the simulated accelerator, and on CUDA where there is a GPU."""

import json
from functools import partial

import pytest
from torch import nn

from tests.devices.conftest import accelerator
from tests.diagnosis.programs import with_layer
from tests.training.cases import assert_close
from tests.whole.programs import mixing, plain_loop, train

__all__ = ["accelerator"]


@pytest.mark.parametrize("name", ["batch norm", "inside forward", "mixup in collate_fn", "mixup in train_step"])
def test_it_is_exact_on_an_accelerator(accelerator, name):
    for state, warnings, _ in accelerator.run(partial(train, device=accelerator.name), mixing, name):
        assert_close(state, plain_loop(mixing()[name]()))
        assert warnings == []


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.recurrent = nn.LSTM(2, 2, num_layers=2, dropout=0.3, batch_first=True)

    def forward(self, x):
        return self.recurrent(x.view(-1, 2, 2))[0].flatten(1)


def recurrent():
    return {"": with_layer(Recurrent)}


def test_an_lstm_with_dropout_is_checked_on_cudnn(accelerator, tmp_path):
    if accelerator.name != "cuda":
        pytest.skip("only CUDA has cuDNN")
    assert accelerator.run(partial(train, device="cuda", output_dir=tmp_path), recurrent, "")[0][1:] == ([], None)
    assert json.loads((tmp_path / "split_check.json").read_text()) == {"findings": [], "cannot_tell": []}
