"""Words for the user on stderr. A warning comes once for the job, and is kept for the run's report."""

import sys
import warnings
from collections import deque
from contextlib import suppress

from safedist._runtime.activity import now
from safedist._wording import printable
from safedist.errors import SafedistWarning

unreported: deque[str] = deque(maxlen=200)


def say(text: str) -> None:
    # A closed terminal or a full disk behind stderr must not end the training.
    with suppress(OSError):
        print(printable(text), file=sys.stderr, flush=True)


def warn(message: str) -> None:
    if now.rank == 0:
        warnings.warn(_keep(message), SafedistWarning, stacklevel=2)


def show_warning(message: str) -> None:
    """On any rank or thread, and past Python's filters."""
    say(f"SafedistWarning: {_keep(message)}")


def _keep(message: str) -> str:
    if (text := printable(message)) not in unreported:
        unreported.append(text)
    return text
