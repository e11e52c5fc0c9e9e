"""A checkpoint on disk: a folder that appears whole or not at all.

manifest.json       the format, the step, the monitored score, and each file's size and SHA-256
model.safetensors   the bare model's tensors
state.pt            the run's other parts by name, in types that `torch.load(weights_only=True)` accepts

Where much of the model is frozen, trained.safetensors takes the place of model.safetensors, and the manifest names a
file beside the folder that holds the rest. Under `shard`, the ranks' shard-*.safetensors take its place, and hold the
optimizers' state too.
"""

import hashlib
import json
import os
import pickle
import re
import shutil
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, NonNegativeInt, PositiveInt, ValidationError
from safetensors import deserialize, safe_open
from safetensors.torch import load_file, save, save_file
from torch import Tensor

from safedist._checkpoint.migrations import from_format_1
from safedist._runtime.communication import bytes_of
from safedist._runtime.drafts import UNFINISHED, draft_of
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
    folder: Path | None = None
    """That it was read from."""


class _Header(BaseModel):
    model_config = ConfigDict(strict=True)
    format: PositiveInt


class Manifest(_Header):
    step: NonNegativeInt
    score: FiniteFloat | None
    files: dict[str, FileFacts]
    frozen: dict[Annotated[str, Field(pattern=r"^frozen-[0-9a-f]+\.safetensors$")], FileFacts] = {}
    sharded: bool = False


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


def draft_folder(parent: Path, step: int) -> Path:
    return parent / f"{UNFINISHED}{folder_name(step)}"


def write(checkpoint: Checkpoint, parent: Path, frozen: dict[str, FileFacts]) -> None:
    """`frozen` is the file that holds the weights which the checkpoint leaves out, if there are any."""
    draft, weights = draft_folder(parent, checkpoint.step), TRAINED if frozen else WEIGHTS
    try:
        draft.mkdir(parents=True)
        _save_tensors(checkpoint.weights, draft / weights)
        _flush(draft / weights)
        _complete(checkpoint, draft, {weights: describe(draft / weights)}, {"frozen": frozen} if frozen else {})
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def write_with_shares(checkpoint: Checkpoint, draft: Path, files: dict[str, FileFacts]) -> None:
    """The ranks have put `files` into the draft, and on the disk."""
    draft.mkdir(parents=True, exist_ok=True)
    state = checkpoint.state | {"weights": checkpoint.weights}
    _complete(checkpoint._replace(state=state), draft, files, {"sharded": True})


def _complete(checkpoint: Checkpoint, draft: Path, files: dict[str, FileFacts], more: dict[str, Any]) -> None:
    # Through a Python file, a full disk is an OSError that says so.
    with (draft / STATE).open("wb") as file:
        torch.save(checkpoint.state, file)
    files = files | {STATE: describe(draft / STATE)}
    manifest = {"format": FORMAT, "step": checkpoint.step, "score": checkpoint.score, "files": files} | more
    (draft / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
    for path in (draft / STATE, draft / MANIFEST, draft):
        _flush(path)
    final = draft.with_name(folder_name(checkpoint.step))
    replaced = draft.with_name(f"{REPLACED}{final.name}")
    if final.exists():
        final.rename(replaced)
    draft.rename(final)
    _flush(draft.parent)
    shutil.rmtree(replaced, ignore_errors=True)


def write_frozen(weights: dict[str, Tensor], parent: Path) -> dict[str, FileFacts]:
    """The file is named by its content, so it never takes the place of one that an older checkpoint needs."""
    draft = parent / f"{UNFINISHED}frozen"
    try:
        draft.mkdir(parents=True)
        _save_tensors(weights, draft / WEIGHTS)
        _flush(draft / WEIGHTS)
        facts = describe(draft / WEIGHTS)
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


def in_file_order(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """With the widest types first, every tensor in a file is aligned."""
    return dict(sorted(weights.items(), key=lambda entry: -entry[1].element_size()))


def stream_weights(weights: dict[str, Tensor], wholes: Iterator[Tensor], path: Path) -> None:
    """As `write_weights`, from values that come one at a time. safetensors' own writer needs them all at once."""
    header: dict[str, Any] = {"__metadata__": _metadata(paired := _paired(weights))}
    end = 0
    for name, value in weights.items():
        dtype, shape = (
            (value.dtype.to_real(), [*value.shape, 2]) if name in paired else (value.dtype, list(value.shape))
        )
        start, end = end, end + value.numel() * value.element_size()
        header[name] = {"dtype": _name_in_a_file(dtype), "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with draft_of(path) as draft:
        with draft.open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for whole in wholes:
                file.write(bytes_of(whole.detach().cpu()).numpy().data)
        _flush(draft)


@cache
def _name_in_a_file(dtype: torch.dtype) -> str:
    ((_, facts),) = deserialize(save({"": torch.zeros(1, dtype=dtype, device="cpu")}))
    return facts["dtype"]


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
    own = [] if manifest.sharded else [TRAINED if manifest.frozen else WEIGHTS]
    for file in () if is_checked else dict.fromkeys([*own, STATE, *manifest.files]):
        if Path(file).name != file or not is_as_written(folder / file, manifest.files.get(file)):
            raise DamagedError(f"{folder} is damaged: {file} is missing, truncated or changed.")
    paths = [
        *(_find_frozen(folder, name, facts) for name, facts in manifest.frozen.items()),
        *(folder / name for name in own),
    ]
    try:
        state = torch.load(folder / STATE, map_location="cpu", weights_only=True, mmap=lazily)
    except pickle.UnpicklingError as error:
        raise SafedistError(f"{folder / STATE} holds objects that are not safe to load: {error}") from None
    if ("plans" in state) != (manifest.format == 1) or state["progress"]["step"] != manifest.step:
        raise DamagedError(f"{folder} is damaged: {MANIFEST} gives another format or step than {STATE} has.")
    state = from_format_1(state) if manifest.format == 1 else state
    weights = {name: value for path in paths for name, value in load_tensors(path).items()}
    if manifest.sharded:
        # torch.distributed.checkpoint takes a second to import.
        from safedist._checkpoint.shares import with_stored_tensors

        state = with_stored_tensors(state, folder, lambda fault: DamagedError(f"{folder} is damaged: {fault}."))
        weights = state.pop("weights")
    return Checkpoint(manifest.step, manifest.score, weights, state, folder)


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
    return os.path.isfile(path) and describe(path) == facts


def _paired(weights: dict[str, Tensor]) -> list[str]:
    """safetensors has no type for wide or narrow complex numbers, so those become pairs, which the metadata lists."""
    return [name for name, value in weights.items() if value.is_complex() and value.dtype != torch.complex64]


def _metadata(paired: list[str]) -> dict[str, str]:
    return {"format": "pt"} | ({_COMPLEX: json.dumps(paired)} if paired else {})


def _save_tensors(weights: dict[str, Tensor], path: Path) -> None:
    paired = _paired(weights)
    save_file(weights | {name: torch.view_as_real(weights[name]) for name in paired}, path, metadata=_metadata(paired))
    # safetensors leaves a file that only its owner can read.
    path.chmod(path.parent.stat().st_mode & 0o666)


def load_tensors(path: Path) -> dict[str, Tensor]:
    with safe_open(path, "pt") as file:
        paired = json.loads((file.metadata() or {}).get(_COMPLEX, "[]"))
    weights = load_file(path)
    # The file aligns tensors to 8 bytes, and torch's kernels crash on a complex128 that is not aligned to 16.
    return weights | {name: torch.view_as_complex(weights[name].clone()) for name in paired}


def describe(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return {"bytes": path.stat().st_size, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
