"""Finding the other ranks, under torchrun or srun."""

import os
import subprocess
import time
import uuid
from datetime import timedelta

import torch.distributed as dist

from safedist._wording import name_ranks
from safedist.errors import SafedistError

# A short timeout_seconds is about training. Ranks may still need a while to import their libraries.
_LEAST_SECONDS_TO_JOIN = 60


def adopt_slurm_environment() -> None:
    """Gives the tasks of `srun` the variables that torchrun would set."""
    env = os.environ
    # A batch script has SLURM_NTASKS too, but is only one process.
    in_step = "SLURM_STEP_ID" in env or "MASTER_ADDR" in env
    tasks = int(env.get("SLURM_STEP_NUM_TASKS", env.get("SLURM_NTASKS", 1)))
    if "WORLD_SIZE" in env or "SLURM_PROCID" not in env or not in_step or tasks == 1:
        return
    env.update(WORLD_SIZE=str(tasks), RANK=env["SLURM_PROCID"], LOCAL_RANK=env.get("SLURM_LOCALID", "0"))
    job_and_step = int(env.get("SLURM_JOB_ID", 0)) * 16 + int(env.get("SLURM_STEP_ID", 0))
    env.setdefault("MASTER_PORT", str(20000 + job_and_step % 10000))
    if "MASTER_ADDR" in env:
        return
    if env.get("SLURM_STEP_NUM_NODES", "1") == "1":
        env["MASTER_ADDR"] = "127.0.0.1"
        env.setdefault("GLOO_SOCKET_IFNAME", "lo")
    else:
        command = ["scontrol", "show", "hostnames", env["SLURM_STEP_NODELIST"]]
        env["MASTER_ADDR"] = subprocess.check_output(command, text=True).split()[0]


def meet(timeout_seconds: float) -> tuple[dist.Store, int, int]:
    """An empty store that all ranks share, this rank, and the number of ranks."""
    seconds = max(timeout_seconds, _LEAST_SECONDS_TO_JOIN)
    try:
        store, rank, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=seconds)))
        # torchrun's store outlives a restart, and would hand out the addresses of dead ranks.
        prefix = _welcome_all(store, size, seconds) if rank == 0 else _await_welcome(store, rank)
    except (dist.DistError, ValueError) as error:
        address = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
        raise SafedistError(
            f"rank {os.environ.get('RANK')} could not meet the other ranks at {address}: {error}\n"
            "Check that every rank starts and builds the trainer, and that all machines reach that address."
        ) from None
    return dist.PrefixStore(prefix, store), rank, size


def _welcome_all(store: dist.Store, size: int, seconds: float) -> str:
    prefix, deadline = uuid.uuid4().hex, time.monotonic() + seconds
    absent = list(range(1, size))
    while absent := [rank for rank in absent if not store.check([f"{prefix}/joined/{rank}"])]:
        if time.monotonic() > deadline:
            raise SafedistError(
                f"{name_ranks(absent)} did not build the trainer within {seconds:g} s of rank 0.\n"
                "Every rank must build it. If they are only slow to start, raise timeout_seconds."
            )
        for rank in absent:
            if store.check([f"safedist/hello/{rank}"]):
                store.set(f"safedist/welcome/{store.get(f'safedist/hello/{rank}').decode()}", prefix)
        time.sleep(0.01)
    return prefix


def _await_welcome(store: dist.Store, rank: int) -> str:
    token = uuid.uuid4().hex
    store.set(f"safedist/hello/{rank}", token)
    prefix = store.get(f"safedist/welcome/{token}").decode()
    store.set(f"{prefix}/joined/{rank}", "")
    return prefix
