"""Running torchrun's agent: passing signals on to its ranks, and showing the first of their failures."""

import json
import os
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from safedist._cli.launch import worker
from safedist._cli.launch.cluster import Cluster
from safedist._runtime.notices import say
from safedist._runtime.signals import INTERRUPTED_STATUS, STOP_SIGNALS

_TICK = 0.1
_SECONDS_TO_CLOSE = 2.0
# Time for the other ranks to say where they are. torchrun would wait 30 s for one that takes SIGTERM as a request.
_SECONDS_AFTER_FAILURE = 4.0


class Rank(NamedTuple):
    number: int
    local_number: int
    process: psutil.Process


class Exit(NamedTuple):
    """The status that the launcher ends with, and what it says first."""

    status: int
    report: str = ""


class WorkerGroup:
    """One start of the ranks. torchrun makes another at each restart."""

    def __init__(self, report_folder: Path, processes: int) -> None:
        self._report_folder, self._processes = report_folder, processes
        self.ranks: dict[int, Rank] = {}
        # In the order of their exits. A signal is negative, and None is not known.
        self._exits: dict[Rank, int | None] = {}
        self._killed: set[Rank] = set()
        self._failed_at: float | None = None

    def find_ranks(self, known: set[psutil.Process]) -> bool:
        """Adopts the launcher's new children that are ranks, and adds them to `known`. Tells whether it has any."""
        if len(self.ranks) == self._processes:
            return True
        for process in set(psutil.Process().children()) - known:
            with suppress(psutil.Error, KeyError):
                if worker.__name__ in process.cmdline():
                    variables = process.environ()
                    rank = Rank(int(variables["RANK"]), int(variables["LOCAL_RANK"]), process)
                    self.ranks[rank.local_number] = rank
                    known.add(process)
                    threading.Thread(target=self._await_exit, args=(rank,), daemon=True).start()
        return bool(self.ranks)

    def _await_exit(self, rank: Rank) -> None:
        status = None
        with suppress(ChildProcessError):
            # WNOWAIT leaves the status for torchrun, which tells it only after the last rank has gone.
            if ended := os.waitid(os.P_PID, rank.process.pid, os.WEXITED | os.WNOWAIT):
                status = ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
        if status != 0:
            _kill_group(rank)
        self._exits[rank] = status

    def running(self) -> list[Rank]:
        return [rank for rank in self.ranks.values() if rank not in self._exits]

    def send(self, number: int) -> None:
        for rank in self.running():
            with suppress(psutil.Error):
                rank.process.send_signal(number)

    def kill(self) -> None:
        for rank in self.running():
            self._killed.add(rank)
            _kill_group(rank)

    def end_if_failed(self) -> None:
        has_failed = any(status not in (0, None, INTERRUPTED_STATUS) for status in list(self._exits.values()))
        if self._failed_at is None and (has_failed or any(self._report_folder.iterdir())):
            self._failed_at = time.monotonic()
        if self._failed_at is not None and time.monotonic() > self._failed_at + _SECONDS_AFTER_FAILURE:
            self.kill()

    def first_failure(self, *, interrupted: bool) -> Exit:
        """One report: a rank's own error, else a death, else an exit status, else what a bystander saw."""
        reports = self._take_reports()
        in_order = sorted(reports.values(), key=lambda report: report["time"])
        if causes := [report for report in in_order if report["is_cause"]]:
            return Exit(1, causes[0]["text"])
        bad = [(rank, status) for rank, status in self._exits.items() if status and rank not in self._killed]
        if interrupted or (bad and bad[0][1] == INTERRUPTED_STATUS and not reports):
            return Exit(INTERRUPTED_STATUS)
        # After the first exit, SIGTERM comes from torchrun.
        own = bad[:1] + [pair for pair in bad[1:] if pair[1] not in (-signal.SIGTERM, INTERRUPTED_STATUS)]
        own = [(rank, status) for rank, status in own if rank.local_number not in reports]
        if own:
            rank, status = min(own, key=lambda pair: (pair[1] != -signal.SIGKILL, pair[1] > 0))
            return _exit_of_rank(rank.number, status)
        return Exit(1, in_order[0]["text"]) if in_order else Exit(0)

    def _take_reports(self) -> dict[int, dict]:
        reports = {}
        for file in self._report_folder.iterdir():
            # A rank may have been killed while it wrote.
            with suppress(ValueError):
                reports[int(file.stem.removeprefix("rank-"))] = json.loads(file.read_text())
            file.unlink()
        return reports


def _exit_of_rank(rank: int, status: int) -> Exit:
    if status > 0:
        return Exit(status, f"SafedistError: rank {rank} exited with status {status}.")
    name = {number.value: number.name for number in signal.Signals}.get(-status, f"signal {-status}")
    hint = {
        "SIGKILL": " If nobody sent it, the machine ran out of memory: see dmesg, and lower the batch size or workers.",
        "SIGBUS": " /dev/shm may be full: enlarge it, or use fewer loader workers.",
        "SIGSEGV": " Set PYTHONFAULTHANDLER=1 to see where.",
        "SIGABRT": " Set PYTHONFAULTHANDLER=1 to see where.",
    }.get(name, "")
    return Exit(1, f"SafedistError: rank {rank} was killed by {name}.{hint}")


def _kill_group(rank: Rank) -> None:
    # torchrun starts each rank in a process group of its own, which its loader workers share.
    with suppress(ProcessLookupError):
        os.killpg(rank.process.pid, signal.SIGKILL)


class Agent(threading.Thread):
    """torchrun. Off the main thread it installs no signal handlers, and so never hurries ranks that are saving."""

    def __init__(self, arguments: list[str]) -> None:
        from torch.distributed import run

        super().__init__(name="safedist-torchrun", daemon=True)
        self._run_agent, self._arguments = run.run, run.parse_args(arguments)
        self.error: Exception | None = None

    def run(self) -> None:
        try:
            self._run_agent(self._arguments)
        except Exception as error:
            self.error = error


class Supervisor:
    def __init__(self, agent: Agent, report_folder: Path, processes: int, cluster: Cluster) -> None:
        self._agent, self._report_folder, self._cluster = agent, report_folder, cluster
        self._processes = processes
        self._signals: list[int] = []
        self._known: set[psutil.Process] = set()

    def watch(self) -> int:
        """Runs the agent to its end, or to a signal. Gives the launcher's exit status."""
        for number in STOP_SIGNALS:
            signal.signal(number, lambda received, _: self._signals.append(received))
        self._agent.start()
        last = Exit(0)
        while ended := self._follow(WorkerGroup(self._report_folder, self._processes), is_restart=last.status != 0):
            last = ended
            if last.report:
                say(last.report)
            if self._signals:
                return last.status
            if last.status and not self._cluster.may_restart:
                # The agent tells the other machines, but would wait a minute for one that is gone.
                self._agent.join(_SECONDS_TO_CLOSE)
                return last.status
        if self._signals and (last.status or self._agent.is_alive()):
            return INTERRUPTED_STATUS
        error = self._agent.error
        if error and not (last.status and hasattr(error, "failures")):
            failure = self._exit_of_agent(error)
            say(failure.report)
            # The ranks had saved and stopped because another machine was told to. That it is gone is no failure.
            return last.status if last.status == INTERRUPTED_STATUS else failure.status
        return last.status

    def _follow(self, group: WorkerGroup, is_restart: bool) -> Exit | None:
        """Follows the next start of the ranks to its end. Gives None if there is none."""
        while not group.find_ranks(self._known):
            if self._signals or not self._agent.is_alive():
                return None
            time.sleep(_TICK / 4)
        if is_restart:
            say("The ranks are starting again.")
        passed_on = 0
        while group.running():
            time.sleep(_TICK)
            group.find_ranks(self._known)
            group.end_if_failed()
            for number in self._signals[passed_on:]:
                passed_on += 1
                self._pass_on(number, group, is_first=passed_on == 1)
        return group.first_failure(interrupted=bool(self._signals))

    def _pass_on(self, number: int, group: WorkerGroup, is_first: bool) -> None:
        if number == signal.SIGINT and not is_first:
            group.kill()
            return
        if is_first:
            say("Stopping after this step." + " Press Ctrl-C again to stop at once." * (number == signal.SIGINT))
        # A rank takes a second SIGINT as an order to die, and Slurm may have sent it the first.
        group.send(signal.SIGUSR1 if number == signal.SIGUSR1 else signal.SIGTERM)

    def _exit_of_agent(self, error: Exception) -> Exit:
        """For a failure that no rank was seen to have."""
        if failures := getattr(error, "failures", None):
            rank, failure = min(failures.items(), key=lambda item: item[1].timestamp)
            return _exit_of_rank(rank, failure.exitcode)
        cause = f"{error.__cause__ or error}".partition("\n")[0] or type(error).__name__
        if not self._cluster.has_other_machines:
            return Exit(1, f"SafedistError: torchrun could not start the ranks: {cause}")
        return Exit(
            1,
            f"SafedistError: the machines could not meet at {self._cluster.address}: {cause}\n"
            "Start the same command on every machine, and check that each can reach that address.",
        )
