"""Training jobs that take turns step by step, so that each meets the same machine at nearly the same moment."""

import multiprocessing
import os
import random
import re
import socket
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", "torchvision", "safedist.trainer"])


class Turn:
    """A job calls this once in each step. It reports the time since the last call, and waits to go on."""

    def __init__(self, connection: Any) -> None:
        self._connection, self._started = connection, time.perf_counter()

    def __call__(self) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.report(time.perf_counter() - self._started)
        self._started = time.perf_counter()

    def __deepcopy__(self, _: Any) -> "Turn":
        """The checks copy a dataset, and a copy of the connection would close it."""
        return self

    def report(self, value: Any) -> None:
        self._connection.send(value)
        self._connection.recv()


def _serve(job: Callable[[Turn], None], connection: Any, environment: dict[str, str], folder: str) -> None:
    os.environ.update(environment)
    os.chdir(folder)
    os.dup2(os.open(f"rank-{environment['RANK']}.log", os.O_WRONLY | os.O_CREAT), 2)
    torch.set_num_threads(1)
    job(Turn(connection))


class Job:
    """Real ranks over loopback, with one thread each."""

    def __init__(self, job: Callable[[Turn], None], ranks: int) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._processes, self._connections = [], []
        for rank in range(ranks):
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "GROUP_RANK": 0}
            place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
            ours, theirs = _CONTEXT.Pipe()
            environment = {name: str(value) for name, value in place.items()}
            self._processes.append(_CONTEXT.Process(target=_serve, args=(job, theirs, environment, self._folder.name)))
            self._processes[-1].start()
            self._connections.append(ours)
            theirs.close()

    def receive(self) -> list[Any]:
        try:
            return [connection.recv() for connection in self._connections]
        except (EOFError, ConnectionError):
            with open(f"{self._folder.name}/rank-0.log") as log:
                raise SystemExit(f"a job failed:\n{log.read()}") from None

    def step(self) -> float:
        for connection in self._connections:
            connection.send(None)
        return max(self.receive())

    def warnings(self) -> str:
        lines = Path(self._folder.name, "rank-0.log").read_text().splitlines()
        return " ".join(line.partition("SafedistWarning")[2] for line in lines if "SafedistWarning: " in line)

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()
        self._folder.cleanup()


def report_of(job: Callable[[Turn], None], ranks: int) -> Any:
    """What rank 0 reports first."""
    with closing(Job(job, ranks)) as running:
        return running.receive()[0]


def take_turns(
    contenders: dict[str, Callable[[Turn], None]], ranks: int, steps: int, warm_up: int = 8
) -> dict[str, list[float]]:
    """The seconds of each step, on the slowest rank."""
    jobs: dict[str, Job] = {}
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    shuffler = random.Random(0)
    try:
        # One after the other, or a job's connections could take the port that the next has chosen.
        for name, job in contenders.items():
            jobs[name] = Job(job, ranks)
            jobs[name].receive()
        for _ in range(warm_up + steps):
            # In a fixed order, the first and the last would follow themselves, and find their caches warm.
            for name in shuffler.sample(list(jobs), len(jobs)):
                seconds[name].append(jobs[name].step())
    finally:
        for job in jobs.values():
            job.close()
    return {name: values[warm_up:] for name, values in seconds.items()}


def megabytes(field: str) -> float:
    """Of this process: "VmRSS" now, or "VmHWM" at its peak."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def with_spread(values: list[float], form: str) -> str:
    low, median, high = statistics.quantiles(values, n=4)
    return f"{median:{form}} ({low:{form}} to {high:{form}})"
