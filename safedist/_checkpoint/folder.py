"""A run folder: finding its checkpoints, and which of them stay."""

import os
import shutil
import time
import uuid
from contextlib import suppress
from pathlib import Path

from safedist._checkpoint import format
from safedist._checkpoint.format import Checkpoint, DamagedError, list_checkpoints, step_of
from safedist._runtime.drafts import UNFINISHED, draft_of
from safedist.config import TrainerConfig

BEST = "best"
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
            shutil.rmtree(leftover, ignore_errors=True) if leftover.is_dir() else leftover.unlink()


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
            _set_aside(folder, run)


def _set_aside(folder: Path, run: Path) -> None:
    (aside := run / "checkpoints/set-aside").mkdir(exist_ok=True)
    folder.rename(aside / f"{folder.name}-{uuid.uuid4().hex[:4]}")


def best_checkpoint(run: Path, config: TrainerConfig) -> Path | None:
    """By the config's monitor, or else by the one that the run had last."""
    best = _best_by_monitor(run, config)
    return best.get(config.monitor) if config.monitor else next(reversed(best.values()), None)


def _best_by_monitor(run: Path, config: TrainerConfig) -> dict[str | None, Path]:
    """A run may have changed its monitor, and unlike scores are never compared. The latest monitor comes last."""
    scores: dict[str | None, dict[Path, float]] = {}
    modes = {}
    for folder in list_checkpoints(run / "checkpoints"):
        with suppress(DamagedError):
            if (manifest := format.read_manifest(folder)).score is not None:
                key = manifest.monitor or config.monitor
                scores[key] = scores.pop(key, {}) | {folder: manifest.score}
                modes[key] = (key == config.monitor and config.monitor_mode) or manifest.monitor_mode
    return {key: (min if modes[key] == "min" else max)(own, key=own.__getitem__) for key, own in scores.items()}


def link_best(run: Path, config: TrainerConfig) -> None:
    link, best = run / BEST, best_checkpoint(run, config)
    # Some file systems have no links. "best" finds the checkpoint without one.
    with suppress(OSError):
        if not link.is_symlink() and (link / format.MANIFEST).exists():
            # Copying a run folder may turn the link into a folder.
            _set_aside(link, run)
        if best and (link.is_symlink() or not link.exists()):
            with draft_of(link) as draft:
                draft.unlink(missing_ok=True)
                draft.symlink_to(best.relative_to(run))
        elif link.is_symlink():
            link.unlink()


def prune(run: Path, config: TrainerConfig) -> None:
    """Keeps the newest and the best. An early checkpoint has done its work once any other follows it."""
    folders = list_checkpoints(run / "checkpoints")
    regular = [folder for folder in folders if not format.is_early(folder)]
    kept = {*regular[-config.keep_checkpoints :], *folders[-1:], *_best_by_monitor(run, config).values()}
    link_best(run, config)
    for folder in (folder for folder in folders if folder not in kept):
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
