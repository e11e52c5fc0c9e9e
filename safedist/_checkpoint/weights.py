"""Putting saved weights into a model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from safedist._checkpoint.meta_device import MetaValues
from safedist._checkpoint.sources import open_source
from safedist._checkpoint.tensor_files import Classes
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


def classes_of(model: nn.Module) -> Classes:
    """A module with `class_names` and `class_rows` has a row for each class in each tensor that the latter names."""
    modules = ((path, own) for path, own in model.named_modules() if getattr(own, "class_rows", None))
    return {_bare(path): list(map(str, names)) for path, own in modules if (names := getattr(own, "class_names", None))}


def renamed(weights: Mapping[str, Any], model: nn.Module) -> dict[str, Any]:
    """With the model's own keys, where torch.compile or DistributedDataParallel has wrapped one of the two."""
    own = {_bare(key): key for key in model.state_dict()}
    was_wrapped = all(_bare(key).startswith("module.") and _bare(key) not in own for key in weights)
    prefix = "module." if was_wrapped else ""
    return {own.get(_bare(key).removeprefix(prefix), key): value for key, value in weights.items()}


def _bare(path: str) -> str:
    return ".".join(name for name in path.split(".") if name != "_orig_mod")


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
    weights, extras = renamed(weights, model), renamed(extras, model)
    if lines := misfits(model, weights)[1]:
        cure = "Build the model as that run did. To start a new run from the weights that fit, use init_from."
        raise SafedistError("\n".join([f"{source} belongs to another model.", *lines, cure]))
    # The model's own dict carries the modules' versions, which some of them read while loading.
    state = model.state_dict()
    state.update({**weights, **extras})
    model.load_state_dict(state)


def initialise_from(model: nn.Module, source: Path | None, meta: MetaValues) -> None:
    if weights := meta.take(initial_weights(model, source) if source else {}):
        state = model.state_dict()
        state.update(fetched(weights))
        model.load_state_dict(state)


def initial_weights(model: nn.Module, source: Path) -> dict[str, Any]:
    """What fits the model, by its own keys. Some tensors may still have to be fetched."""
    checkpoint = open_source(source)
    weights = renamed(checkpoint.weights, model)
    weights |= _rows_by_name(model, weights, checkpoint.state["classes"])
    fitting, lines = misfits(model, weights)
    # A backbone's file fills a part of the model, and a new head leaves a part of the file unused. Less is chance.
    least = min(len(weights), max(min(len(weights), len(split_state(model)[0])) / 2, 2))
    if len(fitting) < least and (lines or not fitting):
        amount = f"only {len(fitting)} of the {len(weights)} keys of {source} fit" if fitting else ""
        cure = "Check the path. To start from just these keys, save them in a file of their own."
        raise SafedistError("\n".join([f"init_from: {amount or f'no key of {source} fits'} the model.", *lines, cure]))
    if lines:
        warn("\n".join([f"init_from: some keys of {source} do not fit, and the model keeps its own values.", *lines]))
    return {key: weights[key] for key in fitting}


def _rows_by_name(model: nn.Module, weights: Mapping[str, Any], saved: Classes) -> dict[str, Tensor]:
    """Each class gets the rows of the saved one of its name. A new class keeps its own."""
    here, state, moved = classes_of(model), model.state_dict(), {}
    keys = {_bare(key): key for key in state if key in weights}
    for path, module in model.named_modules():
        old, new = saved.get(path := _bare(path)), here.get(path)
        if not old or not new or old == new:
            continue
        places = {name: place for place, name in enumerate(old)}
        common = [place for place, name in enumerate(new) if name in places]
        taken = [places[new[place]] for place in common]
        # A detector may have a block of rows for each anchor, or several adjacent rows for each class.
        for attribute, are_adjacent in (("class_rows", False), ("adjacent_class_rows", True)):
            names = (_bare(f"{path}.{name}".lstrip(".")) for name in getattr(module, attribute, ()))
            for key in (keys[name] for name in names if name in keys):
                theirs, ours = fetched(weights[key]), state[key]
                if theirs.shape == (len(ours) // len(new) * len(old), *ours.shape[1:]):
                    moved[key] = ours.to("cpu", copy=True)
                    rows = _by_class(theirs, len(old), are_adjacent)[taken]
                    _by_class(moved[key], len(new), are_adjacent)[common] = rows.to(ours.dtype)
    return moved


def _by_class(rows: Tensor, classes: int, are_adjacent: bool) -> Tensor:
    """Returns a view with the classes first."""
    return rows.unflatten(0, (classes, -1)) if are_adjacent else rows.unflatten(0, (-1, classes)).movedim(1, 0)
