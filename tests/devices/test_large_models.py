"""Sharded models on an accelerator, and one that is larger than the simulated device."""

import gc
import io
import time
from contextlib import redirect_stderr

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import DataLoader

from safedist._runtime.activity import now
from tests.training.blocks import Stacked
from tests.training.cases import Case, assert_close, rows

WIDTH, DEPTH = 96, 24
WEIGHTS = 8 * DEPTH * WIDTH * WIDTH


class Deep(Case):
    steps, samples = 2, 14

    def model(self):
        blocks = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)) for _ in range(DEPTH))
        return nn.Sequential(nn.Linear(4, WIDTH), nn.Sequential(*blocks), nn.Linear(WIDTH, 4))

    def optimizer(self, model):
        return torch.optim.SGD(model.parameters(), lr=0.01)


def fit_within(case, room):
    """What the run says, and the notes of its error if the memory runs out."""
    from tests.simulated.device import memory

    gc.collect()
    memory.limit = memory.live + room
    try:
        with redirect_stderr(said := io.StringIO()):
            case.trainer().fit("auto")
    except torch.OutOfMemoryError as error:
        return " ".join(error.__notes__)
    finally:
        memory.limit = None
    return said.getvalue()


def test_it_trains_saves_and_resumes_and_is_never_whole_on_a_device(simulated_pools, tmp_path):
    room, settings = int(0.98 * WEIGHTS), {"device": "sim", "output_dir": tmp_path}
    assert "shard='model'" in simulated_pools[3].run(fit_within, Deep(**settings), room)[0]
    for steps in (1, 2):
        said = simulated_pools[3].run(fit_within, Deep(shard="model", steps=steps, **settings), room)[0]
        # Rank 0 has a third of the rows of each layer, and two of the last one's four.
        own = 8 * (DEPTH * (WIDTH + 3) * WIDTH // 3 + 5 * WIDTH // 3 + 2 * (WIDTH + 1))
        assert f"each rank holds {own / 1000:.1f} kB of the 1.8 MB of weights" in said
    assert_close(load_file(tmp_path / "model.safetensors"), Deep().expected())


class Scored(Stacked):
    """It starts on the meta device, where it has `init_from`."""

    def build_model(self):
        with torch.device("meta" if "init_from" in self.settings else "cpu"):
            return super().build_model()


def fit_and_collect(case):
    """Rank 1 has no sample of the last batch."""
    trainer = case.trainer()
    trainer.fit()
    loader = DataLoader(rows(7), 3)
    outputs = trainer.collect(lambda batch: trainer.model(batch[0], batch[2]), loader)
    # The watchdog must learn that the device has caught up, or it would take a long pause for a hang.
    deadline = time.monotonic() + 10
    while now.on_device and not now.on_device.is_done():
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return outputs


@pytest.mark.parametrize(
    "settings", [{"gathers": True, "micro_batch_size": 3}, {"recompute": "Block", "ema_decay": 0.5}]
)
def test_a_sharded_model_from_the_meta_device_equals_the_plain_loop(accelerator, tmp_path, settings):
    model, file = Stacked().build_model(), tmp_path / "start.safetensors"
    save_file({name: value.clone() for name, value in model.state_dict().items()}, file)
    where = {"device": accelerator.name, "output_dir": tmp_path / "run", "init_from": file, "checkpoint_every": 2}
    outputs = accelerator.run(fit_and_collect, Scored(shard="model", steps=4, **where, **settings))[1]
    model.load_state_dict(expected := Stacked(steps=4, **settings).expected())
    assert_close(load_file(tmp_path / "run/model.safetensors"), expected)
    torch.testing.assert_close(outputs, model(*rows(7).tensors[::2]), rtol=0, atol=1e-9)


class DeepWithAdam(Deep):
    def optimizer(self, model):
        return torch.optim.Adam(model.parameters())


class Wide(Case):
    steps, samples, batch_size = 1, 20_000, 20_000


@pytest.mark.parametrize(("case", "room", "is_advised"), [(DeepWithAdam, 3 * WEIGHTS, True), (Wide, 2 * 10**6, False)])
def test_sharding_is_advised_only_where_the_weights_are_the_cause(simulated_pools, tmp_path, case, room, is_advised):
    (report,) = simulated_pools[1].run(fit_within, case(device="sim", output_dir=tmp_path), room)
    assert "micro_batch_size" in report
    assert ("run on several devices, and set shard='optimizer'" in report) == is_advised
