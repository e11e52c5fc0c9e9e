"""Warnings: one for the job rather than one for each rank, and kept for the run's report."""

import warnings
from collections import deque

from safedist._runtime.activity import now
from safedist._wording import printable
from safedist.errors import SafedistWarning

unreported: deque[str] = deque(maxlen=200)


def warn(message: str) -> None:
    if now.rank == 0:
        unreported.append(printable(message))
        warnings.warn(printable(message), SafedistWarning, stacklevel=2)
