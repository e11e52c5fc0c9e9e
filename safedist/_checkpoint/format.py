"""A checkpoint on disk: a folder that appears whole or not at all.

manifest.json       the format, the step, the monitored key with its score, and each file's size and SHA-256
model.safetensors   the bare model's tensors
state.pt            the run's other parts by name, in types that `torch.load(weights_only=True)` accepts

Where much of the model is frozen, trained.safetensors takes the place of model.safetensors, and the manifest names a
file beside the folder that holds the rest. Under `shard`, the ranks' shard-*.safetensors take the place of either,
and hold the optimizers' state too.

Its name is step-N, or early-N if it was taken before that step's evaluation and hooks.
"""

import json
import os
import pickle
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, NonNegativeInt, PositiveInt, ValidationError
from safetensors import SafetensorError
from torch import Tensor

from safedist._checkpoint import migrations
from safedist._checkpoint.tensor_files import FileFacts, describe, digest_of, flush, load_tensors, write_weights
from safedist._runtime.drafts import UNFINISHED, write_whole
from safedist.errors import SafedistError

FORMAT = 3
WEIGHTS, STATE, MANIFEST = "model.safetensors", "state.pt", "manifest.json"
TRAINED, FROZEN = "trained.safetensors", "frozen-{}.safetensors"
AVERAGE, RESCUED = "model_ema.safetensors", "rescued.safetensors"
REPLACED = ".replaced-"


class Checkpoint(NamedTuple):
    step: int
    score: float | None
    weights: dict[str, Tensor]
    state: dict[str, Any]
    folder: Path | None = None
    """That it was read from."""
    is_early: bool = False


class _Header(BaseModel):
    model_config = ConfigDict(strict=True)
    format: PositiveInt


class Manifest(_Header):
    step: NonNegativeInt
    score: FiniteFloat | None
    monitor: str | None = None
    monitor_mode: str | None = migrations.MONITOR_MODE
    files: dict[str, FileFacts]
    frozen: dict[Annotated[str, Field(pattern=r"^frozen-[0-9a-f]+\.safetensors$")], FileFacts] = {}
    sharded: bool = False


class DamagedError(SafedistError):
    """The checkpoint is not as it was written."""


def folder_name(step: int, is_early: bool = False) -> str:
    return f"{'early' if is_early else 'step'}-{step:08d}"


def list_checkpoints(parent: Path) -> list[Path]:
    """Oldest first."""
    found = [path for path in parent.glob("*-*") if re.fullmatch(r"(step|early)-\d+", path.name)]
    return sorted(found, key=lambda folder: (step_of(folder), not is_early(folder)))


def step_of(folder: Path) -> int:
    return int(folder.name.partition("-")[2])


def is_early(folder: Path) -> bool:
    return folder.name.startswith("early-")


def draft_folder(parent: Path, step: int) -> Path:
    return parent / f"{UNFINISHED}{folder_name(step)}"


def write(checkpoint: Checkpoint, parent: Path, frozen: dict[str, FileFacts]) -> None:
    """`frozen` is the file that holds the weights which the checkpoint leaves out, if there are any."""
    draft, weights = draft_folder(parent, checkpoint.step), TRAINED if frozen else WEIGHTS
    try:
        draft.mkdir(parents=True)
        write_weights(checkpoint.weights, draft / weights, checkpoint.state["classes"])
        _complete(checkpoint, draft, {weights: describe(draft / weights)}, frozen)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def write_with_shares(
    checkpoint: Checkpoint, draft: Path, files: dict[str, FileFacts], frozen: dict[str, FileFacts]
) -> None:
    """The ranks have put `files` into the draft, and on the disk."""
    draft.mkdir(parents=True, exist_ok=True)
    state = checkpoint.state | {"weights": checkpoint.weights}
    _complete(checkpoint._replace(state=state), draft, files, frozen, sharded=True)


def _complete(
    checkpoint: Checkpoint, draft: Path, files: dict[str, FileFacts], frozen: dict[str, FileFacts], **more: Any
) -> None:
    # Through a Python file, a full disk is an OSError that says so.
    with (draft / STATE).open("wb") as file:
        torch.save(checkpoint.state, file)
    files = files | {STATE: describe(draft / STATE)}
    monitor = {name: checkpoint.state["settings"][name] for name in ("monitor", "monitor_mode")}
    manifest = {"format": FORMAT, "step": checkpoint.step, "score": checkpoint.score, **monitor, "files": files} | more
    manifest |= {"frozen": frozen} if frozen else {}
    (draft / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
    for path in (draft / STATE, draft / MANIFEST, draft):
        flush(path)
    final = draft.with_name(folder_name(checkpoint.step, checkpoint.is_early))
    replaced = draft.with_name(f"{REPLACED}{final.name}")
    if final.exists():
        final.rename(replaced)
    draft.rename(final)
    flush(draft.parent)
    shutil.rmtree(replaced, ignore_errors=True)


def set_score(folder: Path, score: float) -> None:
    manifest = json.loads((folder / MANIFEST).read_text()) | {"score": score}
    write_whole(folder / MANIFEST, json.dumps(manifest, indent=2) + "\n")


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


def read(folder: Path, *, lazily: bool = False, is_checked: bool = False) -> Checkpoint:
    """Tensors that ranks wrote for themselves must be `fetched`. With `lazily`, the others are views of their file."""
    manifest = read_manifest(folder)
    own = [] if manifest.sharded else [folder / (TRAINED if manifest.frozen else WEIGHTS)]
    for file in () if is_checked else dict.fromkeys([*(path.name for path in own), STATE, *manifest.files]):
        if Path(file).name != file or not _is_as_written(folder / file, manifest.files.get(file)):
            raise DamagedError(f"{folder} is damaged: {file} is missing, truncated or changed.")
    try:
        state = torch.load(folder / STATE, map_location="cpu", weights_only=True, mmap=lazily)
    except pickle.UnpicklingError as error:
        raise SafedistError(f"{folder / STATE} holds objects that are not safe to load: {error}") from None
    if (migrations.format_of(state), state["progress"]["step"]) != (manifest.format, manifest.step):
        raise DamagedError(f"{folder} is damaged: {MANIFEST} gives another format or step than {STATE} has.")
    state = migrations.migrated(state)
    weights: dict[str, Tensor] = {}
    for tensors in (*(read_frozen(folder, name, manifest) for name in manifest.frozen), *map(load_tensors, own)):
        weights |= tensors
    if manifest.sharded:
        # torch.distributed.checkpoint takes a second to import.
        from safedist._checkpoint.shares import with_stored_tensors

        state = with_stored_tensors(state, folder, lambda fault: DamagedError(f"{folder} is damaged: {fault}."))
        weights |= state.pop("weights")
    return Checkpoint(manifest.step, manifest.score, weights, state, folder)


def read_frozen(folder: Path, name: str, manifest: Manifest) -> dict[str, Tensor]:
    """The file may hold other tensors too, and these do not count."""
    # A checkpoint that has been set aside lies one folder deeper, and a copy of the link to the best one higher.
    homes = folder, *folder.resolve().parents[:2], folder.parent / "checkpoints"
    places, facts = [home / name for home in homes if os.path.isfile(home / name)], manifest.frozen[name]
    for path in places:
        if migrations.describes_frozen_file(manifest.format) and _is_as_written(path, facts):
            return load_tensors(path)
        with suppress(SafetensorError):
            tensors = {key: value for key, value in load_tensors(path).items() if key in facts}
            if {key: digest_of(value) for key, value in tensors.items()} == facts:
                return tensors
    if places:
        raise DamagedError(f"{folder} is damaged: its frozen weights, {places[0]}, are truncated or changed.")
    raise DamagedError(
        f"{folder} lacks its frozen weights, {name}. Copy that file from the run's checkpoints folder into this one."
    )


def _is_as_written(path: Path, facts: FileFacts | None) -> bool:
    return os.path.isfile(path) and describe(path) == facts
