import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from tests.cli.harness import project, start
from tests.ranks import Ranks

__all__ = ["project", "start"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pools_of_ranks(prepare=None):
    by_size = {world_size: Ranks(world_size, prepare) for world_size in (1, 2, 3, 4)}
    yield by_size
    for pool in by_size.values():
        pool.close()


@pytest.fixture(scope="session")
def pools():
    """`pools[n].run(function, *args)` calls the function on n ranks, for n from 1 to 4."""
    yield from pools_of_ranks()


@pytest.fixture(scope="module")
def command_pools():
    """As `pools`, for `tests.commands`."""
    yield from pools_of_ranks()


def install_simulated_device():
    from tests.simulated.backend import install

    install()


@pytest.fixture(scope="session")
def simulated_pools():
    """As `pools`, and each rank has the accelerator of `tests.simulated`."""
    pytest.importorskip("torch", minversion="2.14", reason="the simulated device needs a recent torch")
    if torch.accelerator.is_available():
        pytest.skip("a process can have only one accelerator, and this machine has a real one")
    yield from pools_of_ranks(install_simulated_device)


@pytest.fixture(params=[2, 3], ids=["2-ranks", "3-ranks"])
def ranks(request, pools):
    return pools[request.param]


@pytest.fixture(scope="session")
def real_data():
    """`real_data(name)` is the folder of a real data set under $SAFEDIST_DATA."""

    def find(name):
        root = os.environ.get("SAFEDIST_DATA")
        if not root or not (Path(root) / name).is_dir():
            pytest.skip(f"set SAFEDIST_DATA to a folder that holds {name}")
        return (Path(root) / name).resolve()

    return find


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
