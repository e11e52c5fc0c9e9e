"""Choosing the checkpoint to go on from, also where only some machines can see it."""

from pathlib import Path

from safedist._checkpoint import format
from safedist._checkpoint.folder import newest_whole
from safedist._checkpoint.format import Checkpoint, list_checkpoints
from safedist._checkpoint.sources import in_memory
from safedist._runtime import world
from safedist._runtime.communication import broadcast_object, gather_objects, on_every_rank
from safedist._runtime.notices import warn
from safedist._wording import listing
from safedist.errors import SafedistError


def find_checkpoint(run: Path, resume: str | Path | None, *, lazily: bool) -> Checkpoint | None:
    """One rank on each machine looks, and the one that has the newest whole checkpoint sends it to all."""
    is_scout = world.local_rank() == 0 or world.rank() == 0
    found, damage = on_every_rank(
        "looking for checkpoints", lambda: _look(run, resume, lazily) if is_scout else (None, [])
    )
    reports = gather_objects("the checkpoints found", (found.step if found else -1, damage))
    steps = [step for step, _ in reports]
    problems = "\n".join(dict.fromkeys(line for _, lines in reports for line in lines))
    if max(steps) >= 0:
        if problems:
            warn(f"{problems}\nResuming from the checkpoint of step {max(steps)} instead.")
        if lazily:
            return _open_everywhere(found.folder if found and found.step == max(steps) else None)
        source = steps.index(max(steps))
        return broadcast_object(
            "the checkpoint", in_memory(found) if found and world.rank() == source else None, source
        )
    if problems:
        raise SafedistError(
            f"there is no whole checkpoint to resume from.\n{problems}\n"
            "Restore one from a backup, or start afresh in another output_dir."
        )
    if resume not in (None, "auto"):
        raise SafedistError(f"there is no checkpoint at {resume}. Give a folder such as RUN/checkpoints/step-00000120.")
    return None


def _open_everywhere(found: Path | None) -> Checkpoint:
    """Each rank will read its own share."""
    folders = [folder for folder in gather_objects("the checkpoint's folder", found) if folder]

    def open_own() -> Checkpoint:
        for folder in filter(Path.is_dir, folders):
            return format.read(folder, lazily=True, is_checked=True)
        raise SafedistError(
            f"rank {world.rank()} cannot see {folders[0]}. With shard, every rank reads the checkpoint."
        )

    return on_every_rank("opening the checkpoint", open_own)


def _look(run: Path, resume: str | Path | None, lazily: bool) -> tuple[Checkpoint | None, list[str]]:
    path = None if resume in (None, "auto") else Path(resume or "").expanduser()
    is_own = path is not None and (not path.exists() or path.resolve().is_relative_to(run.resolve()))
    if not is_own:
        _refuse_used_folder(run, may_resume=resume == "auto")
    if resume == "auto":
        return newest_whole(run, lazily=lazily)
    if path is None or not path.is_dir():
        return None, []
    return (
        newest_whole(path, lazily=lazily) if (path / "checkpoints").is_dir() else (format.read(path, lazily=lazily), [])
    )


def _refuse_used_folder(run: Path, *, may_resume: bool) -> None:
    if list_checkpoints(run / "checkpoints"):
        if may_resume:
            return
        raise SafedistError(
            f"{run} already holds the checkpoints of a run.\n"
            "To go on with it, use resume='auto' (--resume auto). Otherwise choose another output_dir."
        )
    # A run makes the folder of its checkpoints first. One that died before it saved has only a log, and may restart.
    logs = [] if (run / "checkpoints").is_dir() else ["metrics.jsonl", "metrics.json"]
    if found := [name for name in (format.WEIGHTS, format.AVERAGE, format.TRAINED, *logs) if (run / name).exists()]:
        raise SafedistError(
            f"{run} holds {listing(found)}, which a new run would overwrite, and no checkpoint to resume from.\n"
            "Choose another output_dir, or move the files away. To start from old weights, set init_from."
        )
