"""Starting a job: in this process, or on ranks through torchrun."""

import atexit
import logging
import os
import pickle
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from safedist._cli.launch import worker
from safedist._cli.launch.cluster import Cluster
from safedist._cli.launch.supervisor import Agent, Supervisor
from safedist._cli.launch.worker import Job, import_quickly, perform
from safedist._runtime.environment import adopt_slurm_environment
from safedist._runtime.failures import REPORT_FOLDER_VARIABLE, exit_now
from safedist._runtime.notices import say
from safedist.errors import SafedistError

ONE_MACHINE = Cluster()
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
# LOGLEVEL is torchrun's own variable, for those who want its log.
_QUIET = "LOGLEVEL" not in os.environ


def quieten_torch() -> None:
    """Keeps c10d from printing a C++ stack for each lost connection. torch reads this when it is imported."""
    if _QUIET:
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")


def count_processes(wanted: int | None, device: object = "cpu", cluster: Cluster = ONE_MACHINE) -> int:
    """`wanted`, or one for each GPU."""
    if wanted == 1 or (wanted and device == "cpu"):
        return wanted
    if wanted is None and not cluster.has_other_machines:
        adopt_slurm_environment()
        # Another launcher has made this process a rank already.
        if {"LOCAL_RANK", "WORLD_SIZE"} <= os.environ.keys():
            return 1
    processes = wanted or max(count_devices(), 1)
    if device != "cpu" and lacks_devices(processes):
        raise SafedistError(
            f"{processes} processes need {processes} GPUs, and this machine has {count_devices()}. "
            "Lower --nproc, or set run.device=cpu."
        )
    return processes


def count_devices() -> int:
    return import_quickly("torch").accelerator.device_count()


def lacks_devices(processes: int) -> bool:
    """Whether ranks would have to share a GPU, which NCCL refuses."""
    if not processes > count_devices() > 0 or os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1":
        return False
    torch = import_quickly("torch")
    return torch.distributed.get_default_backend_for_device(torch.accelerator.current_accelerator()) == "nccl"


def _usable_cores() -> int:
    """A container sees all of its machine's cores, but gets only its quota of their time."""
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):
        quota, period = _CPU_QUOTA.read_text().split()
        return min(cores, int(quota) // int(period))
    return cores


def _share_cores(processes: int) -> None:
    """Sets the threads of each process, unless the user or an earlier call has."""
    if sys.platform == "linux":
        os.environ.setdefault("OMP_NUM_THREADS", str(max(_usable_cores() // processes, 1)))


def keep_all_threads() -> None:
    """For files that are the same on any number of ranks. With a share of the threads, sums would round otherwise."""
    _share_cores(1)
    # Threads that spin while they wait would keep the other ranks' from the cores.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def launch(job: Job, processes: int = 1, cluster: Cluster = ONE_MACHINE, *, may_run_here: bool = True) -> None:
    """Returns if every rank has finished the job, and exits if not."""
    if may_run_here and processes == 1 and not cluster.has_other_machines and not cluster.may_restart:
        perform(job)
        return
    if sys.platform != "linux":
        raise SafedistError("several processes need Linux. Use --nproc 1.")
    _share_cores(processes)
    # Else a set of names would have another order on each rank.
    os.environ["PYTHONHASHSEED"] = os.environ.get("PYTHONHASHSEED") or "0"
    if _QUIET:
        logging.disable()
    import_quickly("torch.distributed.run")
    scratch = tempfile.TemporaryDirectory(prefix="safedist-", ignore_cleanup_errors=True)
    with scratch as name, cluster.torchrun_flags() as flags:
        folder = Path(name)
        (folder / "reports").mkdir()
        (folder / "job").write_bytes(pickle.dumps(tuple(job)))
        os.environ[REPORT_FOLDER_VARIABLE] = str(folder / "reports")
        flags += [f"--nproc-per-node={processes}", f"--log-dir={folder / 'logs'}"]
        agent = Agent([*flags, "--no-python", *worker.COMMAND, str(os.getpid()), str(folder / "job")])
        if cluster.has_other_machines:
            say(f"Meeting the other machines at {cluster.address}")
        status = Supervisor(agent, folder / "reports", processes, cluster).watch()
        del os.environ[REPORT_FOLDER_VARIABLE]
        if status:
            # The agent's thread may be blocked inside torch, where the interpreter's clean-up would abort.
            atexit.register(exit_now, status)
            raise SystemExit(status)
