"""The processes of the other ranks on this machine."""

import json
import os
import socket
from contextlib import suppress
from pathlib import Path

import psutil
import torch.distributed as dist


class Neighbours:
    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self._store, self._rank = store, rank
        self._keys = [f"process/{number}" for number in range(size)]
        self._processes: dict[int, psutil.Process] | None = None
        store.set(self._keys[rank], json.dumps([_pid_namespace(), os.getpid()]))

    def processes(self) -> dict[int, psutil.Process]:
        """By rank. Empty until every rank has said where it is."""
        if self._processes is None and self._store.check(self._keys):
            self._processes, own_namespace = {}, _pid_namespace()
            for rank, (namespace, pid) in enumerate(map(json.loads, self._store.multi_get(self._keys))):
                if rank != self._rank and namespace == own_namespace:
                    with suppress(psutil.Error):
                        self._processes[rank] = psutil.Process(pid)
        return self._processes or {}

    def dead(self) -> list[int]:
        return [rank for rank, process in self.processes().items() if not _is_alive(process)]


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _pid_namespace() -> str:
    """Equal for two ranks only if a process id means the same to both."""
    link = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()} {psutil.boot_time():.0f} {os.readlink(link) if link.is_symlink() else ''}"
