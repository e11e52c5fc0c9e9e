"""One backbone and pyramid for both cameras, with a detector and a fusion decoder on their summed features."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from safedist.tasks._backbones import Backbone
from safedist.tasks._feature_maps import TRIAL_SIZE, TrialSize
from safedist.tasks.detection.candidates import candidates
from safedist.tasks.detection.model import DetectionModel
from safedist.tasks.detection.targets import Boxes, Targets

_LUMA = (0.299, 0.587, 0.114)


def brightness(pairs: Tensor, dtype: torch.dtype) -> Tensor:
    """Visible luminance and infrared, from 0 to 1, of 8-bit images with the channels red, green, blue, infrared."""
    red, green, blue, infrared = (pairs.to(dtype) / 255).unbind(dim=-3)
    return torch.stack([_LUMA[0] * red + _LUMA[1] * green + _LUMA[2] * blue, infrared], dim=-3)


class FusionDecoder(nn.Module):
    """The shared features say what is where, and the two images supply the detail that those have lost."""

    def __init__(self, feature_channels: int, channels: int) -> None:
        super().__init__()
        self.context = nn.Sequential(
            nn.Conv2d(feature_channels, 2 * channels, 3, padding=1),
            nn.GroupNorm(1, 2 * channels),
            nn.ReLU(),
            nn.Conv2d(2 * channels, channels, 1),
        )
        self.detail = nn.Conv2d(2, channels, 3, padding=1, padding_mode="replicate")
        self.mix = nn.Sequential(
            nn.ReLU(),
            nn.Conv2d(channels, channels, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(channels, 3, 1),
        )

    def forward(self, levels: list[Tensor], sources: Tensor, extent: Sequence[int] | None = None) -> Tensor:
        """The fused luminance at the size of `sources`, which cover `extent` rows and columns of the finest level."""
        context = self.context(sum((F.interpolate(level, levels[0].shape[-2:]) for level in levels[1:]), levels[0]))
        if extent is not None:
            context = context[..., : extent[0], : extent[1]]
        context = F.interpolate(context, sources.shape[-2:], mode="bilinear")
        detail = self.detail((4 * sources - 2).contiguous(memory_format=torch.channels_last))
        gates, residual = self.mix(context + detail).to(sources.dtype).split([2, 1], dim=1)
        # A share of each source and a small correction: edges stay as sharp as the sources', at any resolution.
        return (gates.sigmoid() * sources).sum(dim=1, keepdim=True) + 0.1 * residual


class FusionModel(DetectionModel):
    """Takes 8-bit images of red, green, blue and infrared. Gives the fused luminance, and the detector's output."""

    def __init__(
        self,
        num_classes: int,
        backbone: Backbone = "resnet18.a1_in1k",
        pretrained: bool | str = True,
        detector: Literal["fcos", "retinanet", "faster_rcnn"] = "fcos",
        channels: int = 256,
        head_convs: int = 4,
        extra_levels: bool = True,
        freeze_batch_norm: bool | str = False,
        frozen: Sequence[str] = (),
        decoder_channels: PositiveInt = 16,
        trial_size: TrialSize = TRIAL_SIZE,
    ) -> None:
        super().__init__(
            num_classes,
            backbone,
            pretrained,
            detector,
            channels,
            head_convs,
            extra_levels,
            freeze_batch_norm,
            (),
            trial_size,
        )
        self.decoder = FusionDecoder(channels, decoder_channels)
        self.decoder.to(memory_format=torch.channels_last)
        self._freeze(frozen)

    def features(self, images: Tensor) -> list[Tensor]:
        visible, infrared = images.split([3, 1], dim=1)
        # One pass, so that batch norm's statistics cover both cameras in training as they will in evaluation.
        both = torch.stack([visible, infrared.expand_as(visible)], dim=1).flatten(0, 1)
        return [level[0::2] + level[1::2] for level in super().features(both)]

    def forward(self, images: Tensor, targets: Targets | None = None) -> tuple[Tensor, Any]:
        features = self.features(images)
        fused = self.decoder(features, brightness(images, self.mean.dtype))
        return fused, self.detect(features, images.shape[-2:], targets)

    def before_suppression(self, images: Tensor) -> dict[str, Tensor]:
        features = self.features(images)
        fused = self.decoder(features, brightness(images, self.mean.dtype)).clamp(0, 1)
        return {"fused": fused} | candidates(self.detector, features, images.shape[-2:])

    def fuse_originals(
        self, images: Tensor, originals: Sequence[Tensor], scaled_sizes: Sequence[Sequence[int]]
    ) -> tuple[list[Tensor], list[Boxes]]:
        """Like `forward`, but fuses each original at its own size. Its copy in `images` has the scaled size."""
        features = self.features(images)
        fused = []
        for index, (original, size) in enumerate(zip(originals, scaled_sizes, strict=True)):
            levels = [level[index, None] for level in features]
            extent = [math.ceil(side / self.strides[0]) for side in size]
            fused.append(self.decoder(levels, brightness(original[None], self.mean.dtype), extent)[0, 0].clamp(0, 1))
        return fused, self.detect(features, images.shape[-2:])
