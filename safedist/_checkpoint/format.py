"""A checkpoint on disk: a folder that appears whole or not at all.

manifest.json       the format, the step, the monitored score, and each file's size and SHA-256
model.safetensors   the bare model's tensors
state.pt            the run's other parts by name, in types that `torch.load(weights_only=True)` accepts

Where much of the model is frozen, trained.safetensors takes the place of model.safetensors, and the manifest names a
file beside the folder that holds the rest.
"""

import hashlib
import json
import os
import pickle
import re
import shutil
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, NonNegativeInt, PositiveInt, ValidationError
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from safedist._checkpoint.migrations import from_format_1
from safedist._drafts import UNFINISHED, draft_of
from safedist.errors import SafedistError

FORMAT = 2
WEIGHTS, STATE, MANIFEST = "model.safetensors", "state.pt", "manifest.json"
TRAINED, FROZEN = "trained.safetensors", "frozen-{}.safetensors"
AVERAGE = "model_ema.safetensors"
REPLACED = ".replaced-"
_COMPLEX = "safedist.complex"
FileFacts = dict[str, int | str]


class Checkpoint(NamedTuple):
    step: int
    score: float | None
    weights: dict[str, Tensor]
    state: dict[str, Any]


class _Header(BaseModel):
    model_config = ConfigDict(strict=True)
    format: PositiveInt


class Manifest(_Header):
    step: NonNegativeInt
    score: FiniteFloat | None
    files: dict[str, FileFacts]
    frozen: dict[Annotated[str, Field(pattern=r"^frozen-[0-9a-f]+\.safetensors$")], FileFacts] = {}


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


def write(checkpoint: Checkpoint, parent: Path, frozen: dict[str, FileFacts]) -> None:
    """`frozen` is the file that holds the weights which the checkpoint leaves out, if there are any."""
    name, weights = folder_name(checkpoint.step), TRAINED if frozen else WEIGHTS
    draft, final, replaced = parent / f"{UNFINISHED}{name}", parent / name, parent / f"{REPLACED}{name}"
    try:
        draft.mkdir(parents=True)
        _save_tensors(checkpoint.weights, draft / weights)
        # Through a Python file, a full disk is an OSError that says so.
        with (draft / STATE).open("wb") as file:
            torch.save(checkpoint.state, file)
        files = {file: _describe(draft / file) for file in (weights, STATE)}
        manifest = {"format": FORMAT, "step": checkpoint.step, "score": checkpoint.score, "files": files}
        manifest |= {"frozen": frozen} if frozen else {}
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


def write_frozen(weights: dict[str, Tensor], parent: Path) -> dict[str, FileFacts]:
    """The file is named by its content, so it never takes the place of one that an older checkpoint needs."""
    draft = parent / f"{UNFINISHED}frozen"
    try:
        draft.mkdir(parents=True)
        _save_tensors(weights, draft / WEIGHTS)
        _flush(draft / WEIGHTS)
        facts = _describe(draft / WEIGHTS)
        name = FROZEN.format(facts["sha256"][:16])
        (draft / WEIGHTS).replace(parent / name)
        _flush(parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return {name: facts}


def write_weights(weights: dict[str, Tensor], path: Path) -> None:
    with draft_of(path) as draft:
        _save_tensors(weights, draft)
        _flush(draft)


def read_manifest(folder: Path) -> Manifest:
    try:
        text = (folder / MANIFEST).read_bytes()
        if (found := _Header.model_validate_json(text).format) > FORMAT:
            raise SafedistError(
                f"{folder} has checkpoint format {found}, which is newer than this safedist's {FORMAT}.\n"
                "Upgrade safedist to open it."
            )
        return Manifest.model_validate_json(text)
    except ValidationError as error:
        place = ".".join(map(str, error.errors()[0]["loc"][:1]))
        fault = f"has no valid {place}" if place else "is unreadable"
        raise DamagedError(f"{folder} is damaged: {MANIFEST} {fault}.") from None
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise DamagedError(f"{folder} is damaged: {MANIFEST} is missing.") from None
    except OSError as error:
        raise SafedistError(f"cannot read {folder / MANIFEST}: {error.strerror}.") from None


def read(folder: Path) -> Checkpoint:
    manifest = read_manifest(folder)
    own = TRAINED if manifest.frozen else WEIGHTS
    for file in dict.fromkeys([own, STATE, *manifest.files]):
        if Path(file).name != file or not is_as_written(folder / file, manifest.files.get(file)):
            raise DamagedError(f"{folder} is damaged: {file} is missing, truncated or changed.")
    paths = [*(_find_frozen(folder, name, facts) for name, facts in manifest.frozen.items()), folder / own]
    try:
        state = torch.load(folder / STATE, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise SafedistError(f"{folder / STATE} holds objects that are not safe to load: {error}") from None
    if ("plans" in state) != (manifest.format == 1) or state["progress"]["step"] != manifest.step:
        raise DamagedError(f"{folder} is damaged: {MANIFEST} gives another format or step than {STATE} has.")
    state = from_format_1(state) if manifest.format == 1 else state
    weights = {name: value for path in paths for name, value in load_tensors(path).items()}
    return Checkpoint(manifest.step, manifest.score, weights, state)


def _find_frozen(folder: Path, name: str, facts: FileFacts) -> Path:
    # A checkpoint that has been set aside lies one folder deeper.
    places = [home / name for home in (folder, *folder.resolve().parents[:2]) if os.path.isfile(home / name)]
    for path in places:
        if is_as_written(path, facts):
            return path
    if places:
        raise DamagedError(f"{folder} is damaged: its frozen weights, {places[0]}, are truncated or changed.")
    raise DamagedError(
        f"{folder} lacks its frozen weights, {name}. Copy that file from the run's checkpoints folder into this one."
    )


def is_as_written(path: Path, facts: FileFacts | None) -> bool:
    return os.path.isfile(path) and _describe(path) == facts


def _save_tensors(weights: dict[str, Tensor], path: Path) -> None:
    """safetensors has no type for wide or narrow complex numbers, so those become pairs, which the metadata lists."""
    paired = [name for name, value in weights.items() if value.is_complex() and value.dtype != torch.complex64]
    metadata = {"format": "pt"} | ({_COMPLEX: json.dumps(paired)} if paired else {})
    save_file(weights | {name: torch.view_as_real(weights[name]) for name in paired}, path, metadata=metadata)
    # safetensors leaves a file that only its owner can read.
    path.chmod(path.parent.stat().st_mode & 0o666)


def load_tensors(path: Path) -> dict[str, Tensor]:
    with safe_open(path, "pt") as file:
        paired = json.loads((file.metadata() or {}).get(_COMPLEX, "[]"))
    weights = load_file(path)
    # The file aligns tensors to 8 bytes, and torch's kernels crash on a complex128 that is not aligned to 16.
    return weights | {name: torch.view_as_complex(weights[name].clone()) for name in paired}


def _describe(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return {"bytes": path.stat().st_size, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
