"""Building a backbone from a timm name or a module, and giving it weights."""

import pickle
import re
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import timm
from safetensors import SafetensorError
from timm.models import load_state_dict, model_entrypoint
from torch import nn

from safedist import SafedistError

Backbone = str | nn.Module

_ANY_PATCHES = {"dynamic_img_size": True, "dynamic_img_pad": True}
# By the file of timm that defines them: what lets these models take pictures of any size.
_FOR_ANY_SIZE: dict[str, dict[str, Any]] = {
    "vision_transformer": _ANY_PATCHES,
    "deit": _ANY_PATCHES,
    "eva": _ANY_PATCHES,
    "swin_transformer": {"strict_img_size": False},
    "swin_transformer_v2": {"strict_img_size": False},
}
_WRAPPERS = re.compile(r"^((module|_orig_mod|backbone|model)\.)+")


def feature_extractor(backbone: Backbone, pretrained: bool | str, **options: Any) -> Any:
    """timm's model without its classifier, or the user's module as it is. `load_weights` reads a file."""
    if isinstance(backbone, nn.Module):
        return backbone
    if not isinstance(backbone, str):
        raise SafedistError(
            f"model.backbone is a {type(backbone).__name__}. Give a timm name, or a _target_ that builds a module."
        )
    return create_backbone(backbone, pretrained is True, features_only=True, **options)


def create_backbone(name: str, pretrained: bool, **options: Any) -> Any:
    """A module whose attributes, such as `feature_info`, depend on the model and are unknown to type checkers."""
    # timm.is_model ignores the tag of the weights, after the dot.
    names = {*timm.list_models(), *timm.list_models(include_tags=True)}
    if name not in names:
        nearest = get_close_matches(name, names, n=1)
        hint = f"Did you mean {nearest[0]!r}?" if nearest else "timm.list_models() gives the names."
        raise SafedistError(f"model.backbone: timm has no model {name!r}. {hint}")
    if pretrained and not timm.is_model_pretrained(name):
        raise SafedistError(f"model.backbone: timm has no weights for {name}. Set model.pretrained=false.")
    family = model_entrypoint(name).__module__.rpartition(".")[2]
    try:
        return timm.create_model(name, pretrained=pretrained, **_FOR_ANY_SIZE.get(family, {}), **options)
    except OSError as error:
        raise SafedistError(
            f"cannot fetch the weights of {name}: {error}\n"
            "Fill the Hugging Face cache on a machine with a network, or set model.pretrained=false."
        ) from None


def load_weights(backbone: nn.Module, pretrained: bool | str, keys: str = "model.backbone") -> None:
    """Reads `pretrained` if it names a file. `keys` are the settings that decide which weights fit."""
    if isinstance(pretrained, bool):
        return
    path = Path(pretrained).expanduser()
    if not path.is_file():
        raise SafedistError(f"model.pretrained: there is no file {path}. Give true, false or a file of weights.")
    try:
        stored = load_state_dict(str(path), use_ema=False, weights_only=True)
    except (OSError, EOFError, RuntimeError, LookupError, AttributeError, pickle.UnpicklingError, SafetensorError):
        raise SafedistError(
            f"model.pretrained: {path} is not a state dict saved by safetensors or torch.save. Fetch or save it again."
        ) from None
    own = backbone.state_dict()
    by_plain_key = {_plain(key): value for key, value in stored.items()}
    weights: dict[str, Any] = {key: stored.get(key, by_plain_key.get(_plain(key))) for key in own}
    fitting = {key: value for key, value in weights.items() if getattr(value, "shape", None) == own[key].shape}
    if unfit := [key for key, value in own.items() if key not in fitting and value.is_floating_point()]:
        found = list(weights[unfit[0]].shape) if hasattr(weights[unfit[0]], "shape") else "none"
        raise SafedistError(
            f"model.pretrained: {path} has nothing that fits {len(unfit)} of the backbone's tensors, such as "
            f"{unfit[0]}: expected {list(own[unfit[0]].shape)}, found {found}. Set {keys} to suit the file."
        )
    backbone.load_state_dict(fitting, strict=False)


def _plain(key: str) -> str:
    """timm's feature extractors put a model under `model`, or rename `stages.0` to `stages_0`."""
    return _WRAPPERS.sub("", key).replace("_", ".")
