"""What safedist does to make training on CPUs faster or smaller. None of it changes a result."""

import ctypes
import mmap
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import psutil
import torch
from torch.optim import Adam, AdamW, Optimizer

from safedist._compat import global_step_hooks, step_hooks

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
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt") and not any(name in os.environ for name in _USERS_CHOICES):
        libc.mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT_BYTES)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BLOCK)
        _ask_for_huge_pages(libc)


def _ask_for_huge_pages(libc: Any) -> None:
    """For the room into which the heap will grow. None of it is touched, so it takes no memory yet."""
    size = _LARGEST_KEPT_BLOCK // 2
    libc.malloc.restype = ctypes.c_void_p
    blocks = [libc.malloc(size) for _ in range(3 * _MOST_KEPT_BYTES // 4 // size)]
    for block in filter(None, blocks):
        libc.madvise(ctypes.c_void_p(block & -mmap.PAGESIZE), ctypes.c_size_t(size + mmap.PAGESIZE), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(block))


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


@contextmanager
def in_memory_order(optimizer: Optimizer) -> Iterator[None]:
    """Fused Adam on the CPU transposes each channels-last gradient for nothing. In here, they all look contiguous."""
    hooks = [hook for table in (*step_hooks(optimizer), *global_step_hooks()) for hook in table.values()]
    is_watched = any(not getattr(hook, "__module__", "").startswith("safedist.") for hook in hooks)
    groups = optimizer.param_groups if type(optimizer) in (Adam, AdamW) and not is_watched else []
    tensors = []
    for weight in (weight for group in groups if group.get("fused") for weight in group["params"]):
        if weight.is_cpu and weight.ndim == 4 and weight.grad is not None and optimizer.state.get(weight):
            own = [weight, weight.grad, *(value for name, value in optimizer.state[weight].items() if name != "step")]
            if all(isinstance(t, torch.Tensor) and t.is_contiguous(memory_format=torch.channels_last) for t in own):
                tensors += [(tensor, tensor.data) for tensor in own]
    try:
        for tensor, values in tensors:
            tensor.data = values.permute(0, 2, 3, 1)
        yield
    finally:
        for tensor, values in tensors:
            tensor.data = values
