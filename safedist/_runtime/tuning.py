"""What safedist asks of Linux and glibc to make training on CPUs faster or smaller. None of it changes a result."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import psutil
import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_USERS_CHOICES = ("GLIBC_TUNABLES", "MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_")
_MOST_KEPT_BYTES = 2**30
# The most that every glibc accepts. Larger blocks still go back to the system at once.
_LARGEST_KEPT_BLOCK = 2**25
_MOST_BYTES_IN_HOLES = 2**25
_peak_when_trimmed = 0


@contextmanager
def new_threads_wait_their_turn() -> Iterator[None]:
    """Threads that start in here never push a running one off its core when they wake.

    gloo's socket thread spins on a lock that its sending thread holds. If it has taken that thread's core to do so, a
    short message waits for the scheduler's next tick.
    """
    with ExitStack() as restore:
        # A sandbox may forbid it.
        with suppress(OSError):
            if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                restore.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def keep_freed_memory() -> None:
    """Left alone, glibc returns each step's activations to the system, and the next step faults them in again."""
    is_chosen = any(name in os.environ for name in _USERS_CHOICES)
    if not is_chosen and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BLOCK)
        mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT_BYTES)


def trim_heap_at_new_peak(device: torch.device) -> None:
    """Freed weights and gradients leave holes in glibc's heap, which would soon outweigh what sharding saves.

    Memory that has gone back to the system is slow to use again, so the holes stay while they raise no peak.
    """
    global _peak_when_trimmed
    if device.type == "cpu" and _resident_bytes() > _peak_when_trimmed + _MOST_BYTES_IN_HOLES:
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
        _peak_when_trimmed = max(_peak_when_trimmed, _resident_bytes())


def _resident_bytes() -> int:
    return psutil.Process().memory_info().rss
