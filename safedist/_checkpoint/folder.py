"""A run folder: keeping other jobs out, finding its checkpoints, and which of them stay."""

import errno
import fcntl
import os
import shutil
import socket
import struct
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from safedist._checkpoint import format
from safedist._checkpoint.format import Checkpoint, DamagedError, list_checkpoints, step_of
from safedist._runtime.drafts import UNFINISHED
from safedist.errors import SafedistError

_DELETED = ".deleting-"
_lock_files: set[IO[str]] = set()
_SECONDS_TO_WAIT_FOR_LOCK = 2.0


def new_run_folder() -> Path:
    return Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}")


def tidy(run: Path) -> None:
    """Clears up after a job that was killed while it wrote. The caller holds the lock."""
    parent = run / "checkpoints"
    for old in parent.glob(f"{format.REPLACED}*"):
        if not (home := parent / old.name.removeprefix(format.REPLACED)).exists():
            old.rename(home)
    for prefix in (UNFINISHED, format.REPLACED, _DELETED):
        for leftover in parent.glob(f"{prefix}*"):
            shutil.rmtree(leftover, ignore_errors=True)


def newest_whole(run: Path, *, lazily: bool = False) -> tuple[Checkpoint | None, list[str]]:
    """The newest checkpoint that can be read, and what is wrong with each newer one."""
    damage: list[str] = []
    for folder in reversed(list_checkpoints(run / "checkpoints")):
        try:
            return format.read(folder, lazily=lazily), damage
        except DamagedError as error:
            damage.append(str(error))
    return None, damage


def set_aside_after(run: Path, step: int) -> None:
    """Later checkpoints belong to a future that the resumed run replaces. They are kept, under another name."""
    for folder in list_checkpoints(run / "checkpoints"):
        if step_of(folder) > step:
            aside = folder.parent / "set-aside"
            aside.mkdir(exist_ok=True)
            folder.rename(aside / f"{folder.name}-{uuid.uuid4().hex[:4]}")


def best_checkpoint(run: Path, mode: str) -> Path | None:
    scores = {}
    for folder in list_checkpoints(run / "checkpoints"):
        with suppress(DamagedError):
            if (score := format.read_manifest(folder).score) is not None:
                scores[folder] = score if mode == "max" else -score
    return max(scores, key=scores.__getitem__, default=None)


def prune(run: Path, keep: int, mode: str) -> None:
    best = best_checkpoint(run, mode)
    for folder in list_checkpoints(run / "checkpoints")[:-keep]:
        if folder != best:
            # A kill halfway through deleting must not leave something that looks like a checkpoint.
            shutil.rmtree(folder.rename(folder.with_name(_DELETED + folder.name)), ignore_errors=True)
    _prune_frozen(run / "checkpoints")


def _prune_frozen(parent: Path) -> None:
    """Checkpoints that were set aside, or that the user has renamed to keep them, need theirs too."""
    if files := list(parent.glob(format.FROZEN.format("*"))):
        # As text, so that a manifest which can still be mended keeps its file.
        manifests = b"".join(path.read_bytes() for path in parent.rglob(format.MANIFEST) if path.is_file())
        for file in files:
            if os.fsencode(file.name) not in manifests:
                file.unlink()


@contextmanager
def locked(run: Path) -> Iterator[None]:
    """Makes the run folder and holds it. The system frees the lock when the process ends, however it does."""
    try:
        run.mkdir(parents=True, exist_ok=True)
        file = (run / ".lock").open("a+")
    except OSError as error:
        raise SafedistError(f"cannot write to {run}: {error.strerror}. Set output_dir to another folder.") from None
    with file, _holding(file):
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


@contextmanager
def _holding(file: IO[str]) -> Iterator[None]:
    _lock_files.add(file)
    try:
        yield
    finally:
        _lock_files.discard(file)


def _close_inherited_locks() -> None:
    """A forked worker of a loader shares the lock, and may outlive its job."""
    while _lock_files:
        _lock_files.pop().close()


os.register_at_fork(after_in_child=_close_inherited_locks)


def _try_lock(descriptor: int) -> bool:
    try:
        # A plain POSIX lock would go when this process closed any copy of the file, as copying the folder does.
        if hasattr(fcntl, "F_OFD_SETLK"):
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0))
        else:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # Some cluster file systems have no locks at all, and must not keep a job from running.
        return error.errno not in (errno.EACCES, errno.EAGAIN)
    return True
