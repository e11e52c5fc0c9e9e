"""The simulated accelerator computes what the CPU does, and refuses what CUDA and NCCL would."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.ranks import own_rank
from tests.simulated import device


@pytest.fixture(scope="module")
def own_pools(simulated_pools):
    """These tests join the group by hand, so no trainer may have used their ranks, or use them later."""
    for pool in simulated_pools.values():
        pool.close()
    yield simulated_pools
    for pool in simulated_pools.values():
        pool.close()


def accelerator_and_backend():
    found = torch.accelerator.current_accelerator()
    return found.type, dist.get_default_backend_for_device(found)


def test_torch_finds_the_device_and_its_back_end(own_pools):
    assert own_pools[1].run(accelerator_and_backend) == [("sim", "simccl")]


def trained(where, in_parallel=False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(12, 1)).double()
    images = torch.randn(6, 2, 3, 3, dtype=torch.float64).to(where)
    network = model = copy.deepcopy(model.to(where))
    if in_parallel:
        join()
        network, images = nn.parallel.DistributedDataParallel(model), images[own_rank() :: 2]
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(3):
        optimizer.zero_grad()
        network(images).square().mean().backward()
        optimizer.step()
    assert {parameter.device.type for parameter in model.parameters()} == {where}
    return [parameter.detach().cpu() for parameter in model.parameters()]


def join():
    if not dist.is_initialized():
        dist.init_process_group("cpu:gloo,sim:simccl")


@pytest.mark.parametrize("world_size", [1, 2])
def test_training_gives_the_weights_of_the_cpu(own_pools, world_size):
    for weights in own_pools[world_size].run(trained, "sim", world_size > 1):
        torch.testing.assert_close(weights, trained("cpu"), rtol=0, atol=1e-9)


def mix_devices():
    torch.ones(2, device="sim") + torch.ones(2)


def fuse_unlike_strides():
    weight = nn.Parameter(torch.ones(2, 2, 2, 2, device="sim").to(memory_format=torch.channels_last))
    weight.grad = torch.ones(2, 2, 2, 2, device="sim")
    torch.optim.Adam([weight], fused=True).step()


def run_out_of_memory():
    device.memory.limit = device.memory.live + 4000
    try:
        torch.empty(1000, device="sim")
        torch.empty(1001, device="sim")
    finally:
        device.memory.limit = None


def reduce_with_gaps():
    join()
    dist.all_reduce(torch.ones(4, device="sim")[::2])


def reduce_unequal_sizes():
    join()
    dist.all_reduce(torch.ones(1 + own_rank(), device="sim"))


def reduce_in_unlike_order():
    join()
    groups = [dist.new_group(backend="simccl") for _ in range(2)]
    dist.all_reduce(torch.ones(1, device="sim"), group=groups[own_rank()])


def refusal(action):
    with pytest.raises((RuntimeError, ValueError)) as caught:
        action()
    return str(caught.value)


@pytest.mark.parametrize(
    "action, words",
    [
        (mix_devices, "Expected all tensors to be on the same device"),
        (fuse_unlike_strides, "same sizes and strides"),
        (run_out_of_memory, "out of memory: 4004 bytes wanted"),
        (reduce_with_gaps, "must be contiguous"),
        (reduce_unequal_sizes, "ranks disagree on their collective"),
        (reduce_in_unlike_order, "ranks disagree on their collective"),
    ],
)
def test_what_a_gpu_would_not_survive_is_refused(own_pools, action, words):
    for message in own_pools[2].run(refusal, action, time_limit=60):
        assert words in message


def counted():
    join()
    values = torch.ones(3, device="sim")
    with device.counting() as counts:
        dist.all_reduce(values)
        total = values.sum().item()
    return total, list(counts.waits), counts.operators["sum"], dict(counts.collectives)


def test_waits_operators_and_collectives_are_counted(own_pools):
    for total, (wait,), sums, collectives in own_pools[2].run(counted):
        assert (total, sums, collectives) == (6, 1, {"all_reduce": 1})
        assert wait.startswith(__file__) and wait.endswith("(item)")
