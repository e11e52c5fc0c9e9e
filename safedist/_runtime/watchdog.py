"""Ends a job whose ranks wait on each other, and says where each one is.

It talks through the rendezvous store, never a process group, so it works while the main thread is stuck in one.
"""

import json
import os
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import NoReturn

import psutil
import torch.distributed as dist

from safedist._compat import all_groups, operations_entered
from safedist._runtime import failures, notices
from safedist._runtime.activity import now
from safedist._runtime.deadlocks import DeadlockFinder
from safedist._wording import name_ranks, table_by_ranks

_TICK = 0.25
_SECONDS_TO_ANSWER = 2.0
_SECONDS_TO_EXIT = 2.0
_SECONDS_WITHOUT_STORE = 7.0
_TORCH_DISTRIBUTED = f"{Path(dist.__file__).parent}/"
_SILENT = "did not answer: dead, stopped, cut off, or inside a call that holds the GIL"
_CURE = (
    "Every rank must reach the same collectives in the same order: barrier, all_reduce, all_gather, all_sum, "
    "evaluate, and batch norm in train mode."
)
_IF_SLOW = "If a rank is only slow, raise timeout_seconds."
_IF_DRAWN = (
    "A branch that is drawn at random, as in LayerDrop, must be the same on every rank: draw it from a generator "
    "seeded with the step. For batch norm, batch_norm='local' also helps."
)


class Watchdog:
    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self.timeout_seconds = 600.0
        self._rank, self._size = rank, size
        # A connection of our own: the main thread may be blocked on the shared one.
        self._store = dist.PrefixStore("safedist/watchdog", store.clone())
        self._watched_thread = threading.get_ident()
        self._wait: tuple[int, int] | None = None
        self._waited = 0.0
        self._warned = False
        self._answered = 0
        self._first_claim: str | None = None
        self._neighbours = _Neighbours(self._store, rank, size)
        self._deadlocks = DeadlockFinder(self._store, rank, size)
        self._stopping = threading.Event()
        failures.claim_first = self._claim_first
        # The clock has a thread of its own, because a store on a lost machine blocks its callers.
        self._threads = [
            threading.Thread(target=target, name="safedist-watchdog", daemon=True)
            for target in (self._keep_time, self._keep_in_touch)
        ]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        failures.claim_first = None
        self._stopping.set()
        for thread in self._threads:
            thread.join(timeout=5)
        if self._first_claim:
            with suppress(dist.DistError):
                self._store.set(f"leaving/{self._rank}", "")
            self._outstay_the_others(2 * _SECONDS_TO_EXIT)

    def _outstay_the_others(self, seconds: float) -> None:
        """Without torchrun the store lives in rank 0, and the others still need it to learn which failure was first."""
        if self._rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            time.sleep(seconds)

    def _frame(self) -> FrameType | None:
        return sys._current_frames().get(self._watched_thread)

    def _current_wait(self) -> tuple[int, int] | None:
        """Numbers that stay the same while this rank is in one collective. Its frame would keep its tensors alive."""
        if collective := now.unfinished(is_awaited=False):
            return id(collective.work), sum(now.collectives_entered.copy().values())
        frame = self._frame()
        if now.phase and frame and frame.f_code.co_filename.startswith(_TORCH_DISTRIBUTED):
            return id(frame), sum(map(operations_entered, all_groups()))
        return None

    def _keep_time(self) -> None:
        before = time.monotonic()
        while not self._stopping.wait(_TICK):
            wait, moment = self._current_wait(), time.monotonic()
            if wait is None or wait != self._wait or now.is_compiling:
                self._wait, self._waited, self._warned = wait, 0.0, False
            else:
                # A job that was suspended as a whole has not been waiting.
                self._waited += min(moment - before, 2.0)
            before = moment
            if self._waited > self.timeout_seconds + _SECONDS_WITHOUT_STORE:
                self._end(
                    f"{self._headline()}\nThe other ranks cannot be reached. Rank {self._rank} is {self._place()}"
                )

    def _keep_in_touch(self) -> None:
        # Once the store's host has gone there is nobody to talk to, and the clock goes on alone.
        with suppress(dist.DistError):
            while not self._stopping.wait(_TICK):
                self._answer_roll_call()
                if self._store.check(["failure"]):
                    self._follow(self._store.get("failure").decode())
                elif self._waited > self.timeout_seconds:
                    self._report_hang()
                elif stuck := self._deadlocks.look(self._frame()):
                    self._report_deadlock(stuck)
                elif self._waited > self._seconds_to_warn and not self._warned:
                    self._warn()
                elif now.phase:
                    self._look_for_the_dead()

    @property
    def _seconds_to_warn(self) -> float:
        return min(self.timeout_seconds / 2, 60)

    def _headline(self) -> str:
        return f"ranks have waited on each other for more than timeout_seconds ({self.timeout_seconds:g} s)."

    def _place(self) -> str:
        state = "waiting in a collective" if self._current_wait() or self._deadlocks.is_waiting else "busy"
        return f"{now.describe()}, {state}\n{now.details(self._frame())}".rstrip()

    def _answer_roll_call(self) -> None:
        call = self._store.add("roll-calls", 0)
        if call > self._answered:
            self._store.set(f"place/{call}/{self._rank}", self._place())
            self._answered = call

    def _call_the_roll(self) -> list[str]:
        call = self._store.add("roll-calls", 1)
        self._answer_roll_call()
        keys = [f"place/{call}/{rank}" for rank in range(self._size)]
        deadline = time.monotonic() + _SECONDS_TO_ANSWER
        while not self._store.check(keys) and time.monotonic() < deadline:
            time.sleep(0.05)
        return [self._store.get(key).decode() if self._store.check([key]) else _SILENT for key in keys]

    def _warn(self) -> None:
        self._warned = True
        if self._store.add(f"warning/{time.time() // self._seconds_to_warn}", 1) == 1:
            notices.show_warning(
                f"rank {self._rank} has waited {self._waited:.0f} s for the others. The job ends after "
                f"{self.timeout_seconds:g} s.\n{table_by_ranks(self._call_the_roll())}"
            )

    def _report_hang(self) -> None:
        if self._store.add("reporters", 1) == 1:
            places = self._call_the_roll()
            self._announce(f"{self._headline()}\n{table_by_ranks(places)}\n{_CURE} {_IF_SLOW}")

    def _report_deadlock(self, ranks: set[int]) -> None:
        if self._store.add("reporters", 1) == 1:
            self._announce(
                f"{name_ranks(ranks)} wait for each other in a deadlock: each is in a collective that another has not "
                f"entered.\n{table_by_ranks(self._call_the_roll())}\n{_CURE} {_IF_DRAWN}"
            )

    def _look_for_the_dead(self) -> None:
        dead = self._neighbours.dead()
        # A rank may exit just after the trainer's last collective, while this one is on its way out too.
        if dead and not self._stopping.wait(_SECONDS_TO_EXIT) and now.phase and not self._store.check(["failure"]):
            self._announce(
                f"{name_ranks(dead)} ended without an error of its own: it was killed, perhaps for lack of memory, or "
                f"it left early. Rank {self._rank} is {self._place()}",
                is_cause=False,
            )

    def _claim_first(self, claim: str) -> str:
        with suppress(dist.DistError):
            self._first_claim = self._first_claim or self._store.compare_set("failure", "", claim).decode()
        return self._first_claim or claim

    def _announce(self, report: str, is_cause: bool = True) -> None:
        claim = f"{self._rank}\n{report}"
        if self._claim_first(claim) == claim:
            failures.deliver(report, is_cause=is_cause)
            self._leave_together()

    def _follow(self, claim: str) -> None:
        """Another thread or rank has reported a failure. This rank may be about to exit by itself."""
        self._first_claim = claim
        if not self._stopping.wait(_SECONDS_TO_EXIT / 2):
            failures.deliver(claim.partition("\n")[2], is_cause=False, is_first=False)
            self._leave_together()

    def _leave_together(self) -> NoReturn:
        self._store.set(f"leaving/{self._rank}", "")
        time.sleep(_SECONDS_TO_EXIT)
        with suppress(dist.DistError):
            for rank, process in self._neighbours.processes().items():
                # A stopped or wedged rank cannot act on SIGTERM, and torchrun would give it 30 s.
                if not self._store.check([f"leaving/{rank}"]):
                    with suppress(psutil.Error):
                        process.kill()
        self._outstay_the_others(_SECONDS_TO_EXIT)
        failures.exit_now(1)

    def _end(self, report: str) -> NoReturn:
        failures.deliver(report, is_cause=False)
        failures.exit_now(1)


class _Neighbours:
    """The processes of the other ranks on this machine."""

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
