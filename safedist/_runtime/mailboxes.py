"""Gathering short messages through shared memory, between CPU ranks of one machine.

Global batch norm sends one in each layer. gloo would hand it through two threads and the kernel on every rank, while
all cores wait.
"""

import ctypes
import os
import platform
import time
from collections.abc import Sequence
from typing import Any

import psutil
from torch import Tensor

from safedist._runtime.failures import PeerLostError
from safedist._runtime.watchdog import is_alive

# Only this processor promises that other cores see writes in the order in which they were made.
WORK_HERE = platform.machine() == "x86_64"
MOST_BYTES = 2**16
SECONDS_AWAKE = 0.01
_LONGEST_NAP = 0.005


class Box(ctypes.Structure):
    """It holds two messages, since a rank may post its next while another still reads its last."""

    _fields_ = (
        ("posted", ctypes.c_int64),
        ("sizes", ctypes.c_int64 * 2),
        ("messages", ctypes.c_byte * MOST_BYTES * 2),
    )


class Mailboxes:
    """It is also the work of its latest gather, for the watchdog. No operator runs, so no rehearsal undoes a post."""

    def __init__(self, boxes: Sequence[Box], pids: Sequence[int], rank: int) -> None:
        self._boxes, self._own = boxes, boxes[rank]
        self._processes = [psutil.Process(pid) for pid in pids]

    def post(self, own: Tensor, **_: Any) -> "Mailboxes":
        """`own` is contiguous."""
        side = (self._own.posted + 1) % 2
        ctypes.memmove(self._own.messages[side], own.data_ptr(), own.nbytes)
        self._own.sizes[side] = own.nbytes
        self._own.posted += 1
        return self

    def is_completed(self) -> bool:
        return not any(box.posted < self._own.posted for box in self._boxes)

    def wait(self) -> None:
        started = time.perf_counter()
        while not self.is_completed():
            if (waited := time.perf_counter() - started) < SECONDS_AWAKE:
                os.sched_yield()
            elif all(map(is_alive, self._processes)):
                time.sleep(min(waited / 50, _LONGEST_NAP))
            elif not self.is_completed():
                raise PeerLostError

    def read(self, stacked: Tensor) -> bool:
        """False on every rank, if their messages differ in size."""
        side, size = self._own.posted % 2, stacked.nbytes // len(self._boxes)
        for rank, box in enumerate(self._boxes):
            ctypes.memmove(stacked.data_ptr() + rank * size, box.messages[side], size)
        return all(box.sizes[side] == size for box in self._boxes)
