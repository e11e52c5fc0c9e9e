"""From 8-bit pictures to a network's input, on the device."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from safedist.tasks._images import IMAGENET_MEAN, IMAGENET_STD

Normalisation = Literal["backbone", "imagenet"]


class Statistics(NamedTuple):
    """Each channel's mean and standard deviation, for values from 0 to 1."""

    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD


_IMAGENET = Statistics()


def statistics_of(backbone: nn.Module) -> Statistics:
    """Those that the backbone was trained with, or ImageNet's if it does not say."""
    settings = getattr(backbone, "pretrained_cfg", None) or {}
    return Statistics(tuple(settings.get("mean", IMAGENET_MEAN)), tuple(settings.get("std", IMAGENET_STD)))


def set_statistics(model: Any, normalisation: Normalisation | None) -> None:
    if normalisation is None:
        # A subclass may have no key to choose by, and its stored runs were trained on ImageNet's.
        normalisation = "backbone" if type(model).__module__.startswith(f"{__package__}.") else "imagenet"
    model.input_statistics = statistics_of(model.backbone) if normalisation == "backbone" else _IMAGENET
    if model.input_statistics != _IMAGENET:
        # With this among the weights, those that were trained on other inputs cannot load unnoticed.
        model.register_buffer("normalisation", torch.tensor(model.input_statistics))


def normalised(model: nn.Module, images: Tensor) -> Tensor:
    """The model's input for a batch of 8-bit pictures. Floats are taken to be normalised already."""
    if images.is_floating_point():
        return images
    dtype = torch.promote_types(next(model.parameters()).dtype, torch.float32)
    return standardised(model, images.float() * (1 / 255)).to(dtype)


def standardised(model: nn.Module, images: Tensor) -> Tensor:
    """The model's input for a batch of pictures from 0 to 1."""
    means, deviations = getattr(model, "input_statistics", _IMAGENET)
    # Python's numbers reach the device without a copy, for which the host would wait.
    channels = zip(images.unbind(1), means, deviations, strict=True)
    return torch.stack([(channel - mean) / deviation for channel, mean, deviation in channels], dim=1)
