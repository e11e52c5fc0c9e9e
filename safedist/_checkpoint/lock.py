"""Keeping a second job out of a run folder.

The system's lock does it at once, and goes with its process. Some cluster file systems have no locks, or only locks
that other machines do not see, so the holder also rewrites the file every second, as a sign of life.
"""

import errno
import fcntl
import os
import re
import socket
import struct
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from safedist._runtime.drafts import writing_to
from safedist.errors import SafedistError

_SECONDS_TO_WAIT_FOR_LOCK, _SECONDS_BETWEEN_SIGNS, _SECONDS_UNTIL_DEAD, _PAUSE = 2.0, 1.0, 8.0, 0.1
_descriptors: set[int] = set()


@contextmanager
def locked(run: Path) -> Iterator[None]:
    """Makes the run folder and holds it."""
    path = run / ".lock"
    with writing_to(run, "output_dir"):
        run.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    _descriptors.add(descriptor)
    try:
        # After a restart, the rank that held it may need a moment to go.
        deadline = time.monotonic() + _SECONDS_TO_WAIT_FOR_LOCK
        while (has_lock := _try_lock(descriptor)) is False and time.monotonic() < deadline:
            time.sleep(_PAUSE)
        if has_lock is False or _holder_lives(path, has_lock):
            raise _in_use(path)
        with _giving_signs(descriptor) as holder:
            if has_lock is None:
                # Of two jobs that came at once, the one that wrote last goes on.
                time.sleep(_SECONDS_BETWEEN_SIGNS / 2)
                if not _read(path).startswith(holder):
                    raise _in_use(path)
            yield
    finally:
        _descriptors.discard(descriptor)
        os.close(descriptor)


def _try_lock(descriptor: int) -> bool | None:
    """Returns None if the file system has no locks."""
    try:
        # A plain POSIX lock would go when this process closed any copy of the file, as copying the folder does.
        if hasattr(fcntl, "F_OFD_SETLK"):
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0))
        else:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return False if error.errno in (errno.EACCES, errno.EAGAIN) else None
    return True


def _holder_lives(path: Path, has_lock: bool | None) -> bool:
    sign = _read(path)
    if not (holder := re.match(r"process (\d{1,9}) on (.*)\n.", sign)):
        return False
    if holder[2] == socket.gethostname() and (has_lock or not psutil.pid_exists(int(holder[1]))):
        return False
    deadline = time.monotonic() + _SECONDS_UNTIL_DEAD
    while (latest := _read(path)) == sign and time.monotonic() < deadline:
        time.sleep(_PAUSE)
    return latest not in (sign, "")


@contextmanager
def _giving_signs(descriptor: int) -> Iterator[str]:
    holder, is_over = f"process {os.getpid()} on {socket.gethostname()}\n{uuid.uuid4().hex}", threading.Event()

    def sign() -> None:
        with suppress(OSError):
            os.pwrite(descriptor, f"{holder} {time.time():.1f}\n".encode(), 0)
            # Other machines see only what has left this one.
            os.fsync(descriptor)

    def keep_signing() -> None:
        while not is_over.wait(_SECONDS_BETWEEN_SIGNS):
            sign()

    sign()
    thread = threading.Thread(target=keep_signing, name="safedist-lock", daemon=True)
    thread.start()
    try:
        yield holder
    finally:
        is_over.set()
        thread.join()
        with suppress(OSError):
            if os.pread(descriptor, len(holder), 0) == holder.encode():
                os.truncate(descriptor, 0)


def _read(path: Path) -> str:
    """It opens the file afresh, since a network file system may otherwise answer from its cache."""
    return path.read_text(errors="replace")


def _in_use(path: Path) -> SafedistError:
    holder = _read(path).partition("\n")[0]
    return SafedistError(
        f"{path.parent} is in use by another live job ({holder}).\n"
        "Wait for it to end, or give this one its own output_dir."
    )


def _close_inherited_locks() -> None:
    """A forked worker of a loader shares the lock, and may outlive its job."""
    while _descriptors:
        os.close(_descriptors.pop())


os.register_at_fork(after_in_child=_close_inherited_locks)
