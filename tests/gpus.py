"""Two ranks on this machine's GPUs, also where it has only one. As a program, it prints the back end that works."""

import os
import sys
from contextlib import closing

import torch
import torch.distributed as dist

from tests.ranks import Ranks, own_rank

_SECONDS_TO_TRY = 60


def join(backend):
    if torch.cuda.device_count() < int(os.environ["WORLD_SIZE"]):
        # NCCL refuses two ranks on one GPU, unless it takes them for two machines. They then talk over loopback.
        os.environ.update(NCCL_HOSTID=f"rank-{own_rank()}", NCCL_SOCKET_IFNAME="=lo", NCCL_IB_DISABLE="1")
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.cuda.set_device(own_rank() % torch.cuda.device_count())
    dist.init_process_group("cpu:gloo,cuda:nccl" if backend == "nccl" else backend)


def _sum_over_nccl():
    join("nccl")
    dist.all_reduce(total := torch.ones(1, device="cuda"))
    assert total.item() == 2


def working_backend():
    with closing(Ranks(2)) as ranks:
        try:
            ranks.run(_sum_over_nccl, time_limit=_SECONDS_TO_TRY)
        except (AssertionError, EOFError, ConnectionError) as error:
            print(
                f"Two NCCL ranks do not work here, so gloo is used, and NCCL is not tested.\n{error}", file=sys.stderr
            )
            return "gloo"
    return "nccl"


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("torch finds no CUDA device. make test runs the same tests on a simulated one.")
    # The ranks find a function by its module's name.
    from tests import gpus

    print(gpus.working_backend())
