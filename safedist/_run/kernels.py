"""torch's deterministic algorithms, for as long as a trainer works."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.utils.deterministic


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
    flags: list[tuple[Any, str, bool]] = [
        # Timing the algorithms may choose another in each process.
        (torch.backends.cudnn, "benchmark", False),
        (torch.backends.cudnn, "deterministic", True),
        # Filling each new tensor costs a kernel, and sound code reads none before it has written it.
        (torch.utils.deterministic, "fill_uninitialized_memory", False),
    ]
    before = [getattr(owner, name) for owner, name, _ in flags]
    torch.use_deterministic_algorithms(True)
    try:
        for owner, name, value in flags:
            setattr(owner, name, value)
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)
        for (owner, name, _), value in zip(flags, before, strict=True):
            setattr(owner, name, value)
