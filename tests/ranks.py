"""Runs a function on real processes joined by gloo over loopback, under a time limit."""

import multiprocessing
import os
import pickle
import socket
import tempfile
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path

import psutil

# Forking from a process that has already imported torch saves seconds for each rank.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.preloaded"])
# The server starts with Python's own search path, from whichever folder a test is in.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def rank_environment(rank, world_size, port):
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }


def own_rank():
    """Known before the trainer joins the group."""
    return int(os.environ.get("RANK", 0))


def become_rank(environment, folder):
    import torch

    os.environ.update(environment)
    os.chdir(folder)
    torch.set_num_threads(1)
    # Else each rank's loader workers would start a server of their own, and import torch again.
    multiprocessing.set_start_method("fork", force=True)


def _serve(connection, environment, folder, prepare):
    become_rank(environment, folder)
    if prepare:
        prepare()
    while True:
        function, args, kwargs = pickle.loads(connection.recv_bytes())
        try:
            reply = pickle.dumps((True, function(*args, **kwargs)))
        except BaseException:
            reply = pickle.dumps((False, traceback.format_exc()))
        connection.send_bytes(reply)


def kill_tree(pid):
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        for process in [*parent.children(recursive=True), parent]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


class Ranks:
    """Processes that stay alive between calls, and are replaced after a failure. Each calls `prepare` first."""

    def __init__(self, world_size, prepare=None):
        self.world_size, self.prepare = world_size, prepare
        self.processes, self.connections = [], []

    def _start(self):
        port = free_port()
        self.folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        for rank in range(self.world_size):
            ours, theirs = CONTEXT.Pipe()
            environment = rank_environment(rank, self.world_size, port)
            process = CONTEXT.Process(target=_serve, args=(theirs, environment, self.folder.name, self.prepare))
            process.start()
            theirs.close()
            self.processes.append(process)
            self.connections.append(ours)

    def run(self, function, *args, time_limit=120, **kwargs):
        """Calls a module-level function on every rank, and returns the results in rank order."""
        if not self.processes:
            self._start()
        try:
            for connection in self.connections:
                connection.send_bytes(pickle.dumps((function, args, kwargs)))
            return self._collect(time.monotonic() + time_limit)
        except BaseException:
            self.close()
            raise

    def _collect(self, deadline):
        results = {}
        while waiting := [connection for connection in self.connections if connection not in results]:
            ready = wait(waiting, timeout=max(deadline - time.monotonic(), 0))
            assert ready, f"ranks {[self.connections.index(connection) for connection in waiting]} hang"
            for connection in ready:
                succeeded, results[connection] = pickle.loads(connection.recv_bytes())
                assert succeeded, f"rank {self.connections.index(connection)} failed:\n{results[connection]}"
        return [results[connection] for connection in self.connections]

    def close(self):
        for process in self.processes:
            kill_tree(process.pid)
            process.join()
        if self.processes:
            self.folder.cleanup()
        self.processes, self.connections = [], []
