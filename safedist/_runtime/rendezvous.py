"""Finding the other ranks, under torchrun or srun."""

import os
import socket
import time
import uuid
from collections import Counter
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from safedist._runtime.environment import LOOPBACK, are_all_ranks_local, use_loopback
from safedist._wording import name_ranks
from safedist.errors import SafedistError

# A short timeout_seconds is about training. Ranks may still need a while to import their libraries.
_LEAST_SECONDS_TO_JOIN = 60
# A program may leave its process group, and meet again on the same port.
_hosted: dict[int, dist.TCPStore] = {}
_SLURM_SHELL = "\nA shell from `srun --pty` is one task of several. For a single process in it, set WORLD_SIZE=1."


def meet(timeout_seconds: float) -> tuple[dist.Store, int, int]:
    """An empty store that all ranks share, this rank, and the number of ranks."""
    seconds = max(timeout_seconds, _LEAST_SECONDS_TO_JOIN)
    try:
        store, rank, size = _open_store(timedelta(seconds=seconds))
        # torchrun's store outlives a restart, and would hand out the addresses of dead ranks.
        prefix = _welcome_all(store, size, seconds) if rank == 0 else _await_welcome(store, rank)
    except (dist.DistError, ValueError) as error:
        address = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
        raise SafedistError(
            f"rank {os.environ.get('RANK')} could not meet the other ranks at {address}: {error}\n"
            "Check that every rank starts and builds the trainer, and that all machines reach that address."
        ) from None
    return dist.PrefixStore(prefix, store), rank, size


def _open_store(timeout: timedelta) -> tuple[dist.Store, int, int]:
    """Where all ranks are local, nothing of theirs listens to other machines: the ranks unpickle what they are sent."""
    env = os.environ
    if is_local := are_all_ranks_local():
        use_loopback()
    # torch's store listens on every interface, unless it is handed a socket. torchrun's agent has its own already.
    if is_local and env.get("TORCHELASTIC_USE_AGENT_STORE") != "True" and {"RANK", "MASTER_PORT"} <= env.keys():
        rank, size, port = (int(env[name]) for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
        # If the port is taken, torch shares the program's own store on it, or says what is wrong.
        with suppress(OSError):
            store = dist.TCPStore(LOOPBACK, port, timeout=timeout) if rank else host_on_loopback(port, timeout)
            return store, rank, size
    return next(dist.rendezvous("env://", timeout=timeout))


def host_on_loopback(port: int = 0, timeout: timedelta = timedelta(minutes=5)) -> dist.TCPStore:
    """Port 0 takes a free one. Others in this process that ask for the port share the store."""
    if port not in _hosted:
        listener = socket.create_server((LOOPBACK, port), backlog=socket.SOMAXCONN)
        port = listener.getsockname()[1]
        options = {"is_master": True, "multi_tenant": True, "wait_for_workers": False, "timeout": timeout}
        _hosted[port] = dist.TCPStore(LOOPBACK, port, master_listen_fd=listener.detach(), **options)  # type: ignore[arg-type]
    return _hosted[port]


def _welcome_all(store: dist.Store, size: int, seconds: float) -> str:
    prefix, deadline = uuid.uuid4().hex, time.monotonic() + seconds
    absent = list(range(1, size))
    while absent := [rank for rank in absent if not store.check([f"{prefix}/joined/{rank}"])]:
        if time.monotonic() > deadline:
            raise SafedistError(
                f"{name_ranks(absent)} did not build the trainer within {seconds:g} s of rank 0.\n"
                "Every rank must build it. If they are only slow to start, raise timeout_seconds."
                + _SLURM_SHELL
                * ("SLURM_PTY_PORT" in os.environ)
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


def refuse_shared_devices(store: dist.Store, rank: int, size: int, device: torch.device) -> None:
    """NCCL needs a GPU for each rank. Counting cannot tell: a launcher may show each rank only its own, as number 0."""
    module = torch.get_device_module(device)
    properties = module.get_device_properties(device) if hasattr(module, "get_device_properties") else None
    identity = getattr(properties, "uuid", None)
    if not identity or os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1":
        identity = f"of rank {rank}"
    # NCCL takes ranks with different host ids for ranks of different machines.
    store.set(f"device/{rank}", f"{identity} on {os.environ.get('NCCL_HOSTID') or socket.gethostname()}")
    places = [place.decode() for place in store.multi_get([f"device/{other}" for other in range(size)])]
    place, holders = Counter(places).most_common(1)[0]
    if holders > 1:
        ranks = name_ranks(other for other in range(size) if places[other] == place)
        raise SafedistError(
            f"{ranks} have the same {device.type} device, {place}. Start one rank for each, or set device to 'cpu'."
        )
