"""The encoder, decoder and small blocks of the networks that predict maps."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from safedist.tasks._backbones import Backbone, feature_extractor, load_weights
from safedist.tasks._feature_maps import TrialSize, levels_of, pyramid_adapter


def resize(maps: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(maps, tuple(size), mode="bilinear")


def resize_by_products(maps: Tensor, size: Sequence[int]) -> Tensor:
    """As `resize`, by two matrix products, whose backward pass is many times faster on a GPU."""
    rows, columns = (_blending(old, new, maps) for old, new in zip(maps.shape[-2:], size, strict=True))
    widened = maps.contiguous() @ columns.T
    # `rows @ widened` would be computed transposed, and then copied at the full size.
    return torch.bmm(rows.expand(maps.shape[0] * maps.shape[1], -1, -1), widened.flatten(0, 1)).view(
        *maps.shape[:2], *size
    )


def _blending(old: int, new: int, like: Tensor) -> Tensor:
    """The share of each old pixel in each new one."""
    dtype = torch.promote_types(like.dtype, torch.float32)
    places = (torch.arange(new, dtype=dtype, device=like.device) + 0.5) * (old / new) - 0.5
    distances = places.clamp(0, old - 1)[:, None] - torch.arange(old, dtype=dtype, device=like.device)
    return (1 - distances.abs()).clamp(min=0).to(like.dtype)


def conv_norm(
    inputs: int, outputs: int, kernel: int = 3, stride: int = 1, *, groups: int = 1, relu: bool = True
) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), *([nn.ReLU(inplace=True)] if relu else []))


def create_encoder(backbone: Backbone, pretrained: bool | str, trial_size: TrialSize) -> tuple[nn.Module, Any]:
    """The backbone, and the adapter that gives its maps from stride 4 on."""
    encoder = feature_extractor(backbone, pretrained)
    levels = levels_of(backbone, encoder, trial_size)
    load_weights(encoder, pretrained)
    places = [place for place, level in enumerate(levels) if level.stride >= 4]
    return encoder, pyramid_adapter(levels, places, (4, 8, 16, 32))


class Decoder(nn.Module):
    """Merges the encoder's features from coarse to fine, starting from a summary of the whole image."""

    def __init__(self, widths: Sequence[int], channels: int) -> None:
        super().__init__()
        self.context = nn.Conv2d(widths[-1], channels, 1)
        self.lateral = nn.ModuleList(conv_norm(width, channels, 1) for width in reversed(widths))
        self.merge = nn.ModuleList(conv_norm(channels, channels) for _ in widths)

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        merged = self.context(features[-1].mean((2, 3), keepdim=True))
        for feature, lateral, merge in zip(reversed(features), self.lateral, self.merge, strict=False):
            merged = merge(lateral(feature) + resize(merged, feature.shape[-2:]))
        return merged
