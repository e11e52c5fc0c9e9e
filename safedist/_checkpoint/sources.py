"""Reading weights from a run folder, a checkpoint, a safetensors file, or a state dict that torch.save wrote."""

import os
import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from safedist._checkpoint import format
from safedist._checkpoint.folder import BEST, best_checkpoint, newest_whole
from safedist._checkpoint.format import Checkpoint
from safedist._checkpoint.tensor_files import load_classes, load_tensors
from safedist._checkpoint.values import Stored, fetched
from safedist._runtime.notices import warn
from safedist.config import TrainerConfig
from safedist.errors import SafedistError


@dataclass
class _InFile(Stored):
    """The file is mapped anew for each tensor, so that what has been read takes no memory."""

    file: Path
    key: str

    def copy_to(self, target: Tensor) -> Tensor:
        with safe_open(self.file, "pt") as opened:
            return target.copy_(opened.get_tensor(self.key))


def resolve(source: str | Path, run: Path, config: TrainerConfig) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise SafedistError(f"load_weights was given a {type(source).__name__}. Give 'best' or a path.")
    if source != BEST:
        return Path(source).expanduser()
    if not (best := best_checkpoint(run, config)):
        raise SafedistError(
            f"{run} has no best checkpoint. Train with monitor (run.monitor) set to a key of the evaluation, or take "
            "the last weights."
        )
    return best


def open_source(source: Path) -> Checkpoint:
    """A run folder gives its newest weights. A bare file gives a checkpoint with no `folder` and little state.

    The optimizers' state is left out, and tensors may still have to be fetched.
    """
    if (source / format.MANIFEST).exists():
        return _without_optimizers(format.read(source, lazily=True))
    if not source.is_dir():
        return _from_file(source)
    checkpoint, damage = newest_whole(source, lazily=True)
    files = [path for name in (format.WEIGHTS, format.RESCUED) if (path := source / name).is_file()]
    if checkpoint and not (damage and (source / format.WEIGHTS).is_file()):
        chosen, name = _without_optimizers(checkpoint), f"step {checkpoint.step}"
    elif files:
        chosen, name = _from_file(files[0]), files[0].name
        if (source / format.AVERAGE).is_file():
            chosen.state["ema"] = {"updates": 1, "tensors": _from_file(source / format.AVERAGE).weights}
    elif damage:
        raise SafedistError("\n".join([f"{source} has no whole checkpoint.", *damage]))
    else:
        raise _no_weights(source)
    if damage:
        warn("\n".join([*damage, f"Using {name} instead."]))
    return chosen


def in_memory(checkpoint: Checkpoint) -> Checkpoint:
    return checkpoint._replace(weights=fetched(checkpoint.weights), state=fetched(checkpoint.state))


def _without_optimizers(checkpoint: Checkpoint) -> Checkpoint:
    return checkpoint._replace(state=checkpoint.state | {"optimizers": None})


def _from_file(file: Path) -> Checkpoint:
    if not file.is_file():
        raise _no_weights(file)
    try:
        if file.suffix == ".safetensors":
            weights, classes = load_tensors(file), load_classes(file)
        else:
            weights, classes = torch.load(file, "cpu", weights_only=True), {}
    except (OSError, EOFError, RuntimeError, LookupError, ValueError, SafetensorError, pickle.UnpicklingError) as error:
        reason = str(error).partition("\n")[0]
        raise SafedistError(f"cannot read weights from {file}: {reason}\nGive a whole file of tensors only.") from None
    if not isinstance(weights, Mapping) or not any(isinstance(value, Tensor) for value in weights.values()):
        raise SafedistError(f"{file} is not a mapping from names to tensors. Save model.state_dict() by itself.")
    tensors: dict[str, Any] = {str(key): value for key, value in weights.items() if isinstance(value, Tensor)}
    if file.suffix == ".safetensors":
        tensors |= {
            key: _InFile(own.shape, own.dtype, file, key) for key, own in tensors.items() if not own.is_complex()
        }
    return Checkpoint(0, None, tensors, {"model": {}, "classes": classes})


def _no_weights(source: Path) -> SafedistError:
    return SafedistError(f"there are no weights at {source}. Give a run folder, a checkpoint or a weights file.")
