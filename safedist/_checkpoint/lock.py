"""Keeping a second job out of a run folder."""

import errno
import fcntl
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safedist.errors import SafedistError

_SECONDS_TO_WAIT_FOR_LOCK = 2.0


@contextmanager
def locked(run: Path) -> Iterator[None]:
    """Makes the run folder and holds it. The system frees the lock when the process ends, however it does."""
    try:
        run.mkdir(parents=True, exist_ok=True)
        file = (run / ".lock").open("a+")
    except OSError as error:
        raise SafedistError(f"cannot write to {run}: {error.strerror}. Set output_dir to another folder.") from None
    with file:
        # After a restart, the rank that held it may need a moment to go.
        deadline = time.monotonic() + _SECONDS_TO_WAIT_FOR_LOCK
        while not _try_lock(file.fileno()):
            if time.monotonic() > deadline:
                file.seek(0)
                raise SafedistError(
                    f"{run} is in use by another live job ({file.read().strip()}).\n"
                    "Wait for it to end, or give this one its own output_dir."
                )
            time.sleep(0.1)
        with suppress(OSError):
            file.truncate(0)
            os.write(file.fileno(), f"process {os.getpid()} on {socket.gethostname()}\n".encode())
        yield


def _try_lock(descriptor: int) -> bool:
    try:
        # Not flock, which forked loader workers would inherit and hold on to.
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # Some cluster file systems have no locks at all, and must not keep a job from running.
        return error.errno not in (errno.EACCES, errno.EAGAIN)
    return True
