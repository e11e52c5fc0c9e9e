"""Which device and back end a rank takes, on an accelerator that torch has not heard of before."""

import os
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from safedist import SafedistError
from safedist._runtime import world
from tests.ranks import Ranks, own_rank


def add_accelerator(uuid):
    """One that shows this process a single device. Its back end is gloo under another name."""
    from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

    module = _DummyBackendModule()
    module.get_device_properties = lambda device: SimpleNamespace(uuid=uuid)
    _setup_privateuseone_for_python_backend("toy", module)
    dist.Backend.register_backend("toyccl", dist.ProcessGroupGloo, devices=["toy"])


def join(uuids, variables):
    add_accelerator(uuids[own_rank()])
    os.environ.update(variables[own_rank()])
    device = world.choose_device("auto")
    try:
        world.join(device, timeout_seconds=60)
    except SafedistError as error:
        return str(error)
    groups = [world.own_group("gradients", device), world.own_group("control", torch.device("cpu"))]
    return str(device), *map(dist.get_backend, groups)


def joined(uuids, variables=({}, {})):
    if not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("this torch cannot add an accelerator from Python")
    with closing(Ranks(2)) as ranks:
        return ranks.run(join, uuids, variables)


@pytest.mark.parametrize(
    ("uuids", "variables"),
    [
        ("ab", [{"LOCAL_RANK": "0"}] * 2),
        ("ab", [{}, {}]),
        ("aa", [{"NCCL_HOSTID": "first"}, {"NCCL_HOSTID": "second"}]),
    ],
    ids=["torchrun --virtual-local-rank", "srun --gpus-per-task", "one device, by NCCL's leave"],
)
def test_rank_that_sees_one_device_takes_it_with_its_back_end(uuids, variables):
    assert joined(uuids, variables) == [("toy:0", "toyccl", "gloo")] * 2


def test_ranks_that_would_share_a_device_are_all_told():
    assert all(report.startswith("ranks 0 and 1 have the same toy device, a on ") for report in joined("aa"))


@pytest.mark.parametrize(
    ("present", "wanted", "message"),
    [
        (None, "cuda", "device is 'cuda', but torch finds no GPU"),
        (torch.device("xpu"), "cuda", "torch's accelerator is 'xpu'"),
        (torch.device("cuda"), "cuda:1", "Give no number"),
    ],
)
def test_device_that_is_not_there_is_named(monkeypatch, present, wanted, message):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: present)
    with pytest.raises(SafedistError, match=message):
        world.choose_device(wanted)
