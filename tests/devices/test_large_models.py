"""A model that is larger than the simulated device."""

import gc
import io
from contextlib import redirect_stderr

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from tests.training.cases import Case, assert_close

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
