"""Building timm backbones."""

from typing import Any

import timm
from torch import nn

from safedist import SafedistError


def create_backbone(name: str, pretrained: bool, **options: Any) -> nn.Module:
    if not timm.is_model(name):
        raise SafedistError(f"model.backbone: timm has no model {name!r}. timm.list_models() gives the names.")
    try:
        return timm.create_model(name, pretrained=pretrained, **options)
    except OSError as error:
        raise SafedistError(
            f"cannot fetch the weights of {name}: {error}\n"
            "Fill the Hugging Face cache on a machine with a network, or set model.pretrained=false."
        ) from None
