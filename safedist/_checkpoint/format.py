"""A checkpoint on disk: a folder that appears whole or not at all.

manifest.json       the format, the step, the monitored score, and each file's size and SHA-256
model.safetensors   the bare model's tensors
state.pt            the run's other parts by name, in types that `torch.load(weights_only=True)` accepts
"""

import hashlib
import json
import os
import pickle
import re
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from safedist._drafts import UNFINISHED, draft_of
from safedist.errors import SafedistError

FORMAT = 2
WEIGHTS, STATE, MANIFEST = "model.safetensors", "state.pt", "manifest.json"
REPLACED = ".replaced-"


class Checkpoint(NamedTuple):
    step: int
    score: float | None
    weights: dict[str, Tensor]
    state: dict[str, Any]


class DamagedError(SafedistError):
    """The checkpoint is not as it was written."""


def folder_name(step: int) -> str:
    return f"step-{step:08d}"


def list_checkpoints(parent: Path) -> list[Path]:
    """Oldest first."""
    found = [path for path in parent.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=step_of)


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))


def write(checkpoint: Checkpoint, parent: Path) -> None:
    name = folder_name(checkpoint.step)
    draft, final, replaced = parent / f"{UNFINISHED}{name}", parent / name, parent / f"{REPLACED}{name}"
    try:
        draft.mkdir(parents=True)
        _save_tensors(checkpoint.weights, draft / WEIGHTS)
        # Through a Python file, a full disk is an OSError that says so.
        with (draft / STATE).open("wb") as file:
            torch.save(checkpoint.state, file)
        files = {file: _describe(draft / file) for file in (WEIGHTS, STATE)}
        manifest = {"format": FORMAT, "step": checkpoint.step, "score": checkpoint.score, "files": files}
        (draft / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
        for path in (*draft.iterdir(), draft):
            _flush(path)
        if final.exists():
            final.rename(replaced)
        draft.rename(final)
        _flush(parent)
        shutil.rmtree(replaced, ignore_errors=True)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def write_weights(weights: dict[str, Tensor], path: Path) -> None:
    with draft_of(path) as draft:
        _save_tensors(weights, draft)
        _flush(draft)


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format"] > FORMAT:
            raise SafedistError(
                f"{folder} has checkpoint format {manifest['format']}, which is newer than this safedist's {FORMAT}.\n"
                "Upgrade safedist to open it."
            )
        return {key: manifest[key] for key in ("format", "step", "score", "files")}
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        raise DamagedError(f"{folder} is damaged: {MANIFEST} is missing or unreadable.") from None
    except OSError as error:
        raise SafedistError(f"cannot read {folder / MANIFEST}: {error.strerror}.") from None


def read(folder: Path) -> Checkpoint:
    manifest = read_manifest(folder)
    for file in (WEIGHTS, STATE):
        if not (folder / file).is_file() or _describe(folder / file) != manifest["files"].get(file):
            raise DamagedError(f"{folder} is damaged: {file} is missing, truncated or changed.")
    try:
        state = torch.load(folder / STATE, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise SafedistError(f"{folder / STATE} holds objects that are not safe to load: {error}") from None
    state = _from_format_1(state) if manifest["format"] == 1 else state
    return Checkpoint(manifest["step"], manifest["score"], load_file(folder / WEIGHTS), state)


def _from_format_1(old: dict[str, Any]) -> dict[str, Any]:
    for _, history in old["plans"]:
        history["has_idle_parameters"] = history.pop("find_unused_parameters")
        history["terms"] = [[group, name, "mean" if is_mean else "scalar"] for group, name, is_mean in history["terms"]]
    optimizers = {name: old[name] for name in ("optimizers", "schedulers", "updated_this_epoch")}
    kept = {name: old[name] for name in ("identity", "progress", "own", "ranks")}
    return kept | {"model": old["model_extras"], "histories": old["plans"], "optimizers": optimizers}


def _save_tensors(weights: dict[str, Tensor], path: Path) -> None:
    save_file(weights, path, metadata={"format": "pt"})
    # safetensors leaves a file that only its owner can read.
    path.chmod(path.parent.stat().st_mode & 0o666)


def _describe(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return {"bytes": path.stat().st_size, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
