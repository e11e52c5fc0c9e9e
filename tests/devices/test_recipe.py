"""A shipped recipe on the simulated device, through the command."""

import json

import pytest

from tests.commands import command, succeed
from tests.ranks import Ranks
from tests.run_folder import log_of
from tests.tasks.tiny_recipes import write_data


@pytest.fixture
def two_ranks(simulated_pools):
    """The command keeps its signal handlers, so it has ranks of its own."""
    ranks = Ranks(2, simulated_pools[2].prepare)
    yield ranks
    ranks.close()


def losses(run):
    return [line["loss"] for line in log_of(run) if "loss" in line]


def test_a_recipe_trains_as_on_the_cpu_and_resumes_to_the_same_bytes(two_ranks, tmp_path):
    data, cpu, unbroken, stopped = (tmp_path / name for name in ("data", "cpu", "unbroken", "stopped"))
    launch = ["launch", "reid/small", f"data.root={data}", *write_data("reid/small", data), "data.workers=0"]
    launch += ["run.max_steps=3", "run.log_every=1", "run.precision=fp32"]

    scores = succeed(two_ranks, *launch, "run.device=sim", "run.split_check=error", f"run.output_dir={unbroken}")
    # The check is slow on this device, and changes no result.
    launch += ["run.split_check='off'"]
    expected = succeed(two_ranks, *launch, "run.device=cpu", f"run.output_dir={cpu}")
    assert losses(unbroken) == pytest.approx(losses(cpu), rel=1e-4)
    assert json.loads(scores) == pytest.approx(json.loads(expected), rel=1e-4)

    assert command(two_ranks, *launch, f"run.output_dir={stopped}", stop_after=1).status == 143
    assert succeed(two_ranks, *launch, f"run.output_dir={stopped}", "--resume", "auto") == scores
    assert (stopped / "model.safetensors").read_bytes() == (unbroken / "model.safetensors").read_bytes()
