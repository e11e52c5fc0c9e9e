"""What safedist asks of the host's allocator. It changes no result."""

import ctypes
import mmap
import os

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_USERS_CHOICES = ("GLIBC_TUNABLES", "MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_")
_MOST_KEPT_BYTES = 2**30
# The most that every glibc accepts. Larger blocks still go back to the system at once.
_LARGEST_KEPT_BLOCK = 2**25
_MOST_BYTES_IN_HOLES = 2**26
_peak_when_trimmed = 0


def keep_freed_memory() -> None:
    """Left alone, glibc returns each step's activations to the system, and the next step faults them in again."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt") and not any(name in os.environ for name in _USERS_CHOICES):
        libc.mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT_BYTES)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BLOCK)
        # The room into which the heap will grow gets huge pages. None of it is touched, so it takes no memory yet.
        libc.sbrk.restype = libc.malloc.restype = ctypes.c_void_p
        start = libc.sbrk(0) & -mmap.PAGESIZE
        blocks = [ctypes.c_void_p(libc.malloc(_MOST_KEPT_BYTES // 64)) for _ in range(48)]
        libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(libc.sbrk(0) - start), mmap.MADV_HUGEPAGE)
        list(map(libc.free, blocks))


def trim_heap() -> None:
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)


def trim_heap_at_new_peak() -> None:
    """Freed weights leave holes in glibc's heap, which would outweigh what sharding saves on a CPU.

    Memory that has gone back to the system is slow to use again, so the holes stay while they raise no peak.
    """
    global _peak_when_trimmed
    if psutil.Process().memory_info().rss > _peak_when_trimmed + _MOST_BYTES_IN_HOLES:
        trim_heap()
        _peak_when_trimmed = max(_peak_when_trimmed, psutil.Process().memory_info().rss)
