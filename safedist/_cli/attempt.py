"""The ranks that torchrun has started on this machine, and which of their failures came first."""

import json
import os
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from safedist._runtime.signals import INTERRUPTED_STATUS

WORKER_MODULE = "safedist._cli.worker"
# Time for the other ranks to say where they are. torchrun would wait 30 s for one that takes SIGTERM as a request.
_SECONDS_AFTER_FAILURE = 4.0


class Rank(NamedTuple):
    number: int
    local_number: int
    process: psutil.Process


class Outcome(NamedTuple):
    status: int
    report: str = ""


class Attempt:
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
                if WORKER_MODULE in process.cmdline():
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

    @property
    def is_over(self) -> bool:
        return not self._running()

    def _running(self) -> list[Rank]:
        return [rank for rank in self.ranks.values() if rank not in self._exits]

    def send(self, number: int) -> None:
        for rank in self._running():
            with suppress(psutil.Error):
                rank.process.send_signal(number)

    def kill(self) -> None:
        for rank in self._running():
            self._killed.add(rank)
            _kill_group(rank)

    def end_if_failed(self) -> None:
        has_failed = any(status not in (0, None, INTERRUPTED_STATUS) for status in list(self._exits.values()))
        if self._failed_at is None and (has_failed or any(self._report_folder.iterdir())):
            self._failed_at = time.monotonic()
        if self._failed_at is not None and time.monotonic() > self._failed_at + _SECONDS_AFTER_FAILURE:
            self.kill()

    def outcome(self, *, interrupted: bool) -> Outcome:
        """One report: a rank's own error, else a death, else an exit status, else what a bystander saw."""
        reports = self._take_reports()
        in_order = sorted(reports.values(), key=lambda report: report["time"])
        if causes := [report for report in in_order if report["is_cause"]]:
            return Outcome(1, causes[0]["text"])
        bad = [(rank, status) for rank, status in self._exits.items() if status and rank not in self._killed]
        if interrupted or (bad and bad[0][1] == INTERRUPTED_STATUS and not reports):
            return Outcome(INTERRUPTED_STATUS)
        # After the first exit, SIGTERM comes from torchrun.
        own = bad[:1] + [
            (rank, status) for rank, status in bad[1:] if status not in (-signal.SIGTERM, INTERRUPTED_STATUS)
        ]
        own = [(rank, status) for rank, status in own if rank.local_number not in reports]
        if own:
            rank, status = min(own, key=lambda exit: (exit[1] != -signal.SIGKILL, exit[1] > 0))
            return outcome_of_exit(rank.number, status)
        return Outcome(1, in_order[0]["text"]) if in_order else Outcome(0)

    def _take_reports(self) -> dict[int, dict]:
        reports = {}
        for file in self._report_folder.iterdir():
            # A rank may have been killed while it wrote.
            with suppress(ValueError):
                reports[int(file.stem.removeprefix("rank-"))] = json.loads(file.read_text())
            file.unlink()
        return reports


def outcome_of_exit(rank: int, status: int) -> Outcome:
    if status > 0:
        return Outcome(status, f"SafedistError: rank {rank} exited with status {status}.")
    name = {number.value: number.name for number in signal.Signals}.get(-status, f"signal {-status}")
    hint = {
        "SIGKILL": " If nobody sent it, the machine ran out of memory: see dmesg, and lower the batch size or workers.",
        "SIGBUS": " /dev/shm may be full: enlarge it, or use fewer loader workers.",
        "SIGSEGV": " Set PYTHONFAULTHANDLER=1 to see where.",
        "SIGABRT": " Set PYTHONFAULTHANDLER=1 to see where.",
    }.get(name, "")
    return Outcome(1, f"SafedistError: rank {rank} was killed by {name}.{hint}")


def _kill_group(rank: Rank) -> None:
    # torchrun starts each rank in a process group of its own, which its loader workers share.
    with suppress(ProcessLookupError):
        os.killpg(rank.process.pid, signal.SIGKILL)
