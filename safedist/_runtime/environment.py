"""The variables that must be set before the ranks meet. The launcher needs them too, so nothing here imports torch."""

import os
import re
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

LOOPBACK = "127.0.0.1"


def adopt_slurm_environment() -> None:
    """Gives the tasks of `srun` the variables that torchrun would set."""
    env = os.environ
    # A batch script has SLURM_NTASKS and SLURM_PROCID too, but is only one process.
    in_step = "SLURM_STEP_ID" in env or ("MASTER_ADDR" in env and env.get("ENVIRONMENT") != "BATCH")
    tasks = int(env.get("SLURM_STEP_NUM_TASKS", env.get("SLURM_NTASKS", 1)))
    if "WORLD_SIZE" in env or "SLURM_PROCID" not in env or not in_step or tasks == 1:
        return
    env.update(WORLD_SIZE=str(tasks), RANK=env["SLURM_PROCID"], LOCAL_RANK=env.get("SLURM_LOCALID", "0"))
    job_and_step = int(env.get("SLURM_JOB_ID", 0)) * 16 + int(env.get("SLURM_STEP_ID", 0))
    env.setdefault("MASTER_PORT", str(20000 + job_and_step % 10000))
    if "MASTER_ADDR" in env:
        return
    if env.get("SLURM_STEP_NUM_NODES", "1") == "1":
        env["MASTER_ADDR"] = LOOPBACK
        use_loopback()
    else:
        env["MASTER_ADDR"] = _first_host(env["SLURM_STEP_NODELIST"])


def _first_host(nodes: str) -> str:
    try:
        return subprocess.check_output(["scontrol", "show", "hostnames", nodes], text=True).split()[0]
    except (OSError, subprocess.CalledProcessError):
        # A container seldom has a working scontrol.
        return re.sub(r"\[(\d+)[^]]*\]", r"\1", nodes).partition(",")[0]


def are_all_ranks_local() -> bool:
    env = os.environ
    if "LOCAL_WORLD_SIZE" in env:
        return env["LOCAL_WORLD_SIZE"] == env.get("WORLD_SIZE")
    # Inside a step, this must be the job of all its tasks, and not one that a task has started.
    if "SLURM_STEP_NUM_NODES" in env and env.get("SLURM_STEP_NUM_TASKS") == env.get("WORLD_SIZE"):
        return env["SLURM_STEP_NUM_NODES"] == "1"
    return env.get("MASTER_ADDR") in ("localhost", LOOPBACK, "::1")


def has_other_machines() -> bool:
    return os.environ.get("WORLD_SIZE", "1") != "1" and not are_all_ranks_local()


def use_loopback() -> None:
    name = socket.if_indextoname(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")


def use_interface(name: str) -> None:
    """Has gloo and NCCL use one network interface, unless the user or the machine's administrator has chosen."""
    chosen = os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
    # The variable would override these files.
    for file in (os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), "/etc/nccl.conf"):
        with suppress(OSError):
            if re.search(rb"^NCCL_SOCKET_IFNAME=", Path(file).read_bytes(), re.MULTILINE):
                return
    # Without the =, NCCL takes eth1 to mean eth10 too.
    os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={chosen}")
