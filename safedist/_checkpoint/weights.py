"""Putting saved weights into a model."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from safedist._checkpoint.folder import newest_whole
from safedist._checkpoint.format import MANIFEST, WEIGHTS, load_tensors, read
from safedist._checkpoint.values import fetched
from safedist._runtime.notices import warn
from safedist._wording import listing
from safedist.errors import SafedistError


def split_state(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The entries of the state dict that safetensors can hold, and the rest."""
    state = model.state_dict()
    tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
    dense = {key: value for key, value in tensors.items() if value.layout == torch.strided and not value.is_quantized}
    return dense, {key: value for key, value in state.items() if key not in dense}


def misfits(model: nn.Module, weights: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """The keys of `weights` that fit the model, and a line for each kind that does not."""
    own = split_state(model)[0]
    shared = [key for key in own if key in weights]
    fitting = dict.fromkeys(k for k in shared if nn.parameter.is_lazy(own[k]) or own[k].shape == weights[k].shape)
    kinds = {
        "another shape": [
            f"{key} (saved {list(weights[key].shape)}, here {list(own[key].shape)})"
            for key in shared
            if key not in fitting
        ],
        "not saved": [key for key in own if key not in weights],
        "not in the model": [key for key in weights if key not in own],
    }
    return list(fitting), [f"  {kind}: {listing(keys)}" for kind, keys in kinds.items() if keys]


def load_exactly(model: nn.Module, weights: Mapping[str, Tensor], extras: Mapping[str, Any], source: object) -> None:
    if lines := misfits(model, weights)[1]:
        cure = "Build the model as that run did. To start a new run from the weights that fit, use init_from."
        raise SafedistError("\n".join([f"{source} belongs to another model.", *lines, cure]))
    # The model's own dict carries the modules' versions, which some of them read while loading.
    state = model.state_dict()
    state.update({**weights, **extras})
    model.load_state_dict(state)


def initialise_from(model: nn.Module, source: Path) -> None:
    weights = read_weights(source)
    fitting, lines = misfits(model, weights)
    if not fitting:
        raise SafedistError("\n".join([f"init_from: no key of {source} fits the model.", *lines, "Check the path."]))
    if lines:
        warn("\n".join([f"init_from: some keys of {source} do not fit, and the model keeps its own values.", *lines]))
    state = model.state_dict()
    state.update({key: weights[key] for key in fitting})
    model.load_state_dict(state)


def read_weights(source: Path) -> Mapping[str, Tensor]:
    """From a run folder, a checkpoint, a safetensors file, or a state dict that torch.save wrote."""
    file = source / WEIGHTS if source.is_dir() else source
    if not file.is_file():
        if (source / MANIFEST).is_file():
            return fetched(read(source).weights)
        checkpoint, damage = newest_whole(source)
        if checkpoint:
            return fetched(checkpoint.weights)
        if damage:
            raise SafedistError("\n".join([f"{source} has no whole checkpoint.", *damage]))
        raise SafedistError(f"there are no weights at {source}. Give a run folder, a checkpoint or a weights file.")
    try:
        weights = load_tensors(file) if file.suffix == ".safetensors" else torch.load(file, "cpu", weights_only=True)
    except (OSError, EOFError, RuntimeError, LookupError, SafetensorError, pickle.UnpicklingError) as error:
        reason = str(error).partition("\n")[0]
        raise SafedistError(f"cannot read weights from {file}: {reason}\nGive a whole file of tensors only.") from None
    if not isinstance(weights, Mapping) or not any(isinstance(value, Tensor) for value in weights.values()):
        raise SafedistError(f"{file} is not a mapping from names to tensors. Save model.state_dict() by itself.")
    return {key: value for key, value in weights.items() if isinstance(value, Tensor)}
