"""Choosing the checkpoint to go on from, also where only some machines can see it."""

from pathlib import Path

from safedist._checkpoint import format
from safedist._checkpoint.contents import restore_for_inference
from safedist._checkpoint.folder import best_checkpoint, newest_whole
from safedist._checkpoint.format import Checkpoint, list_checkpoints
from safedist._checkpoint.weights import load_exactly, read_weights
from safedist._runtime import world
from safedist._runtime.communication import broadcast_object, gather_objects, on_every_rank
from safedist._runtime.notices import warn
from safedist._state import RunState
from safedist.errors import SafedistError


def find_checkpoint(run: Path, resume: str | Path | None) -> Checkpoint | None:
    """One rank on each machine looks, and the one that has the newest whole checkpoint sends it to all."""
    is_scout = world.local_rank() == 0 or world.rank() == 0
    found, damage = on_every_rank("looking for checkpoints", lambda: _look(run, resume) if is_scout else (None, []))
    reports = gather_objects("the checkpoints found", (found.step if found else -1, damage))
    steps = [step for step, _ in reports]
    problems = "\n".join(dict.fromkeys(line for _, lines in reports for line in lines))
    if max(steps) >= 0:
        if problems:
            warn(f"{problems}\nResuming from the checkpoint of step {max(steps)} instead.")
        return broadcast_object("the checkpoint", found, source=steps.index(max(steps)))
    if problems:
        raise SafedistError(
            f"there is no whole checkpoint to resume from.\n{problems}\n"
            "Restore one from a backup, or start afresh in another output_dir."
        )
    if resume not in (None, "auto"):
        raise SafedistError(f"there is no checkpoint at {resume}. Give a folder such as RUN/checkpoints/step-00000120.")
    return None


def _look(run: Path, resume: str | Path | None) -> tuple[Checkpoint | None, list[str]]:
    if resume == "auto":
        return newest_whole(run)
    path = None if resume is None else Path(resume).expanduser()
    is_own = path is not None and (not path.exists() or path.resolve().is_relative_to(run.resolve()))
    if not is_own and list_checkpoints(run / "checkpoints"):
        raise SafedistError(
            f"{run} already holds the checkpoints of a run.\n"
            "To go on with it, use resume='auto' (--resume auto). Otherwise choose another output_dir."
        )
    if path is None or not path.is_dir():
        return None, []
    return newest_whole(path) if (path / "checkpoints").is_dir() else (format.read(path), [])


def load_run(state: RunState, run: Path, which: str | None) -> None:
    """For `eval` and `predict`: the last weights, those of the `best` checkpoint, or those at a path."""
    source = run if which is None else Path(which).expanduser()
    if which == "best":
        best = best_checkpoint(run, state.config.monitor_mode)
        if best is None:
            raise SafedistError(f"{run} has no best checkpoint. Train with run.monitor set, or leave --checkpoint out.")
        source = best
    checkpoint = None
    if (source / format.MANIFEST).exists():
        checkpoint = format.read(source)
    elif source.is_dir():
        checkpoint, damage = newest_whole(source)
        if damage and (source / format.WEIGHTS).is_file():
            checkpoint = None
        if damage:
            warn("\n".join([*damage, f"Using {f'step {checkpoint.step}' if checkpoint else format.WEIGHTS} instead."]))
    if checkpoint:
        restore_for_inference(state, checkpoint, str(source))
    else:
        load_exactly(state.model, read_weights(source), {}, source)
