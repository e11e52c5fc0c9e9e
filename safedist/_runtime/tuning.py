"""The one setting of the host's allocator that the command makes. It changes no result."""

import ctypes
import os

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_USERS_CHOICES = ("GLIBC_TUNABLES", "MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_")
_MOST_KEPT_BYTES = 2**30
# The most that every glibc accepts. Larger blocks still go back to the system at once.
_LARGEST_KEPT_BLOCK = 2**25


def keep_freed_memory() -> None:
    """Left alone, glibc returns each step's activations to the system, and the next step faults them in again."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt") and not any(name in os.environ for name in _USERS_CHOICES):
        libc.mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT_BYTES)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BLOCK)
