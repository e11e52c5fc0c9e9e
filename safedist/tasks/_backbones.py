"""Building timm backbones."""

from difflib import get_close_matches
from typing import Any

import timm

from safedist import SafedistError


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
    try:
        return timm.create_model(name, pretrained=pretrained, **options)
    except OSError as error:
        raise SafedistError(
            f"cannot fetch the weights of {name}: {error}\n"
            "Fill the Hugging Face cache on a machine with a network, or set model.pretrained=false."
        ) from None
