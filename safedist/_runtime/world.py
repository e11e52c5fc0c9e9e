"""This process's place among the ranks, and the groups that it has made."""

import atexit
import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist

from safedist._compat import default_store
from safedist._runtime.activity import now
from safedist._runtime.environment import adopt_slurm_environment, are_all_ranks_local, use_loopback
from safedist._runtime.failures import report_uncaught_errors
from safedist._runtime.lifetime import exit_with_parent
from safedist._runtime.rendezvous import meet, refuse_shared_devices
from safedist._runtime.watchdog import Watchdog
from safedist.errors import SafedistError

Purpose = Literal["control", "hosts", "checkpoints", "graph", "gradients"]
"""The first three are for CPU tensors. "hosts" has the step's roll call, and "checkpoints" serves another thread."""
# The watchdog ends a hang on our groups, with a report. The back end must not get there first.
_NEVER = timedelta(days=7)


class _World:
    """What lives as long as the default group does."""

    def __init__(self) -> None:
        self.default_group = dist.group.WORLD
        self.groups: dict[Hashable, Any] = {}
        self.watchdog: Watchdog | None = None
        self.timeout_seconds = 600.0

    def close(self) -> None:
        if self.watchdog:
            self.watchdog.stop()
        self.groups.clear()
        now.collectives_entered.clear()
        now.on_device = None


_world: _World | None = None
_is_pretending = False


def _current() -> _World:
    global _world
    if _world is None or _world.default_group is not dist.group.WORLD:
        if _world:
            _world.close()
        _world = _World()
    return _world


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() and not _is_pretending else 0


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() and not _is_pretending else 1


def is_pretending() -> bool:
    return _is_pretending


@contextmanager
def pretending_to_be_alone(is_pretending: bool = True) -> Iterator[None]:
    """In here this rank is the one process that the job must equal."""
    global _is_pretending
    outer, _is_pretending = _is_pretending, is_pretending
    try:
        yield
    finally:
        _is_pretending = outer


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", rank()))


def choose_device(wanted: str) -> torch.device:
    """`wanted` is "auto", "cpu" or the name of torch's accelerator."""
    adopt_slurm_environment()
    accelerator = None if wanted == "cpu" else torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None and wanted in ("auto", "cpu"):
        return torch.device("cpu")
    if accelerator is None or wanted not in ("auto", accelerator.type):
        found = f"torch's accelerator is {accelerator.type!r}" if accelerator else "torch finds no GPU"
        cure = "Give no number: each rank picks its own" if ":" in wanted else "Check the name and the driver"
        raise SafedistError(f"device is {wanted!r}, but {found}. {cure}, or set device to 'auto' or 'cpu'.")
    if _is_pretending:
        # This is no rank, and the program has chosen.
        return torch.device(accelerator.type, torch.accelerator.current_device_index())
    # srun and torchrun can show each rank only its own device, and ranks that joined over gloo may share one.
    devices = torch.accelerator.device_count()
    if devices > 1:
        torch.accelerator.set_device_index(local_rank() % devices)
    return torch.device(accelerator.type, local_rank() % devices)


def join(device: torch.device, timeout_seconds: float) -> None:
    """Joins the default group, unless the program already has, and starts watching for hangs."""
    if _is_pretending:
        return
    if dist.is_initialized() and are_all_ranks_local():
        # For the groups that are made below. `meet` does this for a default group of ours.
        use_loopback()
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        now.rank = int(os.environ.get("RANK", 0))
        store, own_rank, ranks = meet(timeout_seconds)
        backend = dist.get_default_backend_for_device(device)
        if backend != "gloo":
            refuse_shared_devices(store, own_rank, ranks, device)
            backend = f"cpu:gloo,{device.type}:{backend}"
        dist.init_process_group(
            backend, store=store, rank=own_rank, world_size=ranks, timeout=_outlast(timeout_seconds)
        )
        atexit.register(_leave)
    now.rank = rank()
    report_uncaught_errors()
    if "TORCHELASTIC_RUN_ID" in os.environ:
        exit_with_parent(os.getppid())
    world = _current()
    world.timeout_seconds = timeout_seconds
    if size() > 1:
        if world.watchdog is None:
            world.watchdog = Watchdog(default_store(), rank(), size())
            atexit.register(world.watchdog.stop)
        world.watchdog.timeout_seconds = timeout_seconds
        # Making a group is itself a collective, so it happens here, where all ranks are.
        own_group("control", torch.device("cpu"))
        own_group("hosts", torch.device("cpu"))
        own_group("graph", device)
        own_group("gradients", device)


def _outlast(timeout_seconds: float) -> timedelta:
    return timedelta(seconds=max(timeout_seconds + 60, 1800))


def _leave() -> None:
    _current().close()
    if dist.is_initialized():
        with suppress(RuntimeError):
            dist.destroy_process_group()


def own_group(purpose: Purpose, device: torch.device) -> dist.ProcessGroup:
    """One of safedist's groups. The default group is left to the user."""
    groups = _current().groups
    # Two communicators on one device can deadlock, even if every host launches their collectives in one order.
    if device.type != "cpu":
        purpose = "gradients"
    if (purpose, device.type) not in groups:
        backend, joined = dist.get_default_backend_for_device(device), dist.get_backend_config()
        # A program that joined over another back end may have ranks that share a device.
        if device.type == "cpu" or (f"{device.type}:" in joined and backend not in joined):
            backend = "gloo"
        # The watchdog follows only the main thread.
        timeout = _outlast(_current().timeout_seconds) if purpose == "checkpoints" else _NEVER
        groups[purpose, device.type] = dist.new_group(backend=backend, timeout=timeout)
    return groups[purpose, device.type]


def once(name: str, make: Callable[[], Any]) -> Any:
    """Something that the ranks make together, and keep for as long as their groups."""
    groups = _current().groups
    if name not in groups:
        groups[name] = make()
    return groups[name]


def users_group(ranks: tuple[int, ...]) -> dist.ProcessGroup:
    if not dist.is_initialized():
        join(choose_device("auto"), _current().timeout_seconds)
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    if not ranks or not all(0 <= member < size() for member in ranks):
        raise SafedistError(f"process_group was given ranks {list(ranks)}. Give ranks from 0 to {size() - 1}.")
    world = _current()
    if ranks not in world.groups:
        world.groups[ranks] = dist.new_group(list(ranks), timeout=_outlast(world.timeout_seconds))
    return world.groups[ranks]
