"""torch's deterministic algorithms, for as long as a trainer works."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.utils.deterministic

from safedist._runtime.saved_state import attributes_set


def fix_cublas_workspace() -> None:
    """cuBLAS reads this once, before its first product."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    """The program's own settings come back afterwards."""
    was_on, only_warned = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    torch.use_deterministic_algorithms(True)
    try:
        with (
            # Timing the algorithms may choose another in each process.
            attributes_set(torch.backends.cudnn, benchmark=False, deterministic=True),
            # Filling each new tensor costs a kernel, and sound code reads none before it has written it.
            attributes_set(torch.utils.deterministic, fill_uninitialized_memory=False),
        ):
            yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)
