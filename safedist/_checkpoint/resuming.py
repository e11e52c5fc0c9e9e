"""Choosing the checkpoint to go on from, also where only some machines can see it."""

import os
from pathlib import Path
from typing import Any

from safedist._checkpoint import format
from safedist._checkpoint.contents import restore_for_inference
from safedist._checkpoint.folder import best_checkpoint, newest_whole
from safedist._checkpoint.format import Checkpoint, list_checkpoints
from safedist._checkpoint.values import fetched, revive
from safedist._checkpoint.weights import load_exactly, read_weights
from safedist._run.state import RunState
from safedist._runtime import world
from safedist._runtime.activity import phase
from safedist._runtime.communication import broadcast_object, gather_objects, on_every_rank, on_rank
from safedist._runtime.notices import warn
from safedist._runtime.randomness import CPU
from safedist.errors import SafedistError


def find_checkpoint(state: RunState, resume: str | Path | None) -> Checkpoint | None:
    """One rank on each machine looks, and the one that has the newest whole checkpoint sends it to all."""
    run, lazily = Path(state.config.output_dir or ""), state.strategy.divides_state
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
            "the checkpoint", _in_memory(found) if found and world.rank() == source else None, source
        )
    if problems:
        raise SafedistError(
            f"there is no whole checkpoint to resume from.\n{problems}\n"
            "Restore one from a backup, or start afresh in another output_dir."
        )
    if resume not in (None, "auto"):
        raise SafedistError(f"there is no checkpoint at {resume}. Give a folder such as RUN/checkpoints/step-00000120.")
    return None


def _in_memory(checkpoint: Checkpoint) -> Checkpoint:
    return checkpoint._replace(weights=fetched(checkpoint.weights), state=fetched(checkpoint.state))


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
    if resume == "auto":
        return newest_whole(run, lazily=lazily)
    path = None if resume is None else Path(resume).expanduser()
    is_own = path is not None and (not path.exists() or path.resolve().is_relative_to(run.resolve()))
    if not is_own and list_checkpoints(run / "checkpoints"):
        raise SafedistError(
            f"{run} already holds the checkpoints of a run.\n"
            "To go on with it, use resume='auto' (--resume auto). Otherwise choose another output_dir."
        )
    if path is None or not path.is_dir():
        return None, []
    return (
        newest_whole(path, lazily=lazily) if (path / "checkpoints").is_dir() else (format.read(path, lazily=lazily), [])
    )


def load_run(state: RunState, run: Path, which: str | None, ema: bool) -> None:
    """For `eval`, `predict` and `export`: the last weights, those of the `best` checkpoint, or those at a path."""
    source = run if which is None else _resolve(state, run, which)
    checkpoint = _checkpoint_at(source)
    if checkpoint:
        restore_for_inference(state, checkpoint, str(source))
        average = checkpoint.state.get("ema")
    else:
        weights, average = read_weights(source), _read_average(source)
        _load_bare(state, source, weights, None, average)
    if ema:
        if not state.average or not average:
            raise SafedistError(f"{source} has no averaged weights. Train with run.ema_decay set, or leave --ema out.")
        state.average.swap()
        state.average = None


def load_weights(state: RunState, source: str | Path) -> None:
    """Rank 0 reads, since the others may not see the disk."""

    def read() -> tuple[Any, ...]:
        path = _resolve(state, Path(state.config.output_dir or ""), source)
        if checkpoint := _checkpoint_at(path):
            return path, checkpoint.weights, checkpoint.state["model"], checkpoint.state.get("ema")
        return path, read_weights(path), None, _read_average(path)

    with phase("loading weights"):
        _load_bare(state, *on_rank("the weights", read))


def _resolve(state: RunState, run: Path, source: str | Path) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise SafedistError(f"load_weights was given a {type(source).__name__}. Give 'best' or a path.")
    if source != "best":
        return Path(source).expanduser()
    if state.config.monitor is None or not (best := best_checkpoint(run, state.config.monitor_mode)):
        raise SafedistError(
            f"{run} has no best checkpoint. Train with monitor (run.monitor) set to a key of the evaluation, or take "
            "the last weights."
        )
    return best


def _checkpoint_at(source: Path) -> Checkpoint | None:
    """Without the optimizers' state, which only training needs."""
    checkpoint = _choose_checkpoint(source)
    return checkpoint and _in_memory(checkpoint._replace(state=checkpoint.state | {"optimizers": None}))


def _choose_checkpoint(source: Path) -> Checkpoint | None:
    if (source / format.MANIFEST).exists():
        return format.read(source)
    if not source.is_dir():
        return None
    checkpoint, damage = newest_whole(source)
    if damage and (source / format.WEIGHTS).is_file():
        checkpoint = None
    if damage:
        warn("\n".join([*damage, f"Using {f'step {checkpoint.step}' if checkpoint else format.WEIGHTS} instead."]))
    return checkpoint


def _read_average(source: Path) -> dict[str, Any] | None:
    file = source / format.AVERAGE
    return {"updates": 1, "tensors": read_weights(file)} if file.is_file() else None


def _load_bare(state: RunState, source: Path, weights: Any, extras: Any, average: Any) -> None:
    load_exactly(state.model, weights, revive(extras or {}, state.device), source)
    if state.average:
        state.average.load_state_dict(revive(average, CPU))
