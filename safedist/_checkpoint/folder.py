"""The checkpoints of one run: choosing one to resume from, and which of them stay."""

import shutil
import time
import uuid
from contextlib import suppress
from pathlib import Path

from safedist._checkpoint import format
from safedist._checkpoint.format import Checkpoint, DamagedError, list_checkpoints, step_of
from safedist._drafts import UNFINISHED

_DELETED = ".deleting-"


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


def newest_whole(run: Path) -> tuple[Checkpoint | None, list[str]]:
    """The newest checkpoint that can be read, and what is wrong with each newer one."""
    damage: list[str] = []
    for folder in reversed(list_checkpoints(run / "checkpoints")):
        try:
            return format.read(folder), damage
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
            if (score := format.read_manifest(folder)["score"]) is not None:
                scores[folder] = score if mode == "max" else -score
    return max(scores, key=scores.__getitem__, default=None)


def prune(run: Path, keep: int, mode: str) -> None:
    best = best_checkpoint(run, mode)
    for folder in list_checkpoints(run / "checkpoints")[:-keep]:
        if folder != best:
            # A kill halfway through deleting must not leave something that looks like a checkpoint.
            shutil.rmtree(folder.rename(folder.with_name(_DELETED + folder.name)), ignore_errors=True)
