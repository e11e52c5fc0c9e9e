"""A backbone, pooling and a batch-norm neck, with a classifier over the training identities."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from safedist.tasks._backbones import Backbone
from safedist.tasks._feature_maps import TRIAL_SIZE, TrialSize, feature_maps, levels_of
from safedist.tasks._normalisation import Normalisation, normalised, set_statistics
from safedist.tasks._precision import at_least_float32
from safedist.tasks.reid.backbone import build_backbone


class Features(NamedTuple):
    pooled: Tensor
    embedding: Tensor


class GeneralizedMean(nn.Module):
    """Pooling between the mean and the maximum, by a learnt power."""

    def __init__(self) -> None:
        super().__init__()
        self.power = nn.Parameter(torch.tensor([3.0]))

    def forward(self, features: Tensor) -> Tensor:
        powers = at_least_float32(features).clamp(min=1e-6).pow(self.power)
        return powers.mean((2, 3), keepdim=True).pow(1 / self.power)


class LinearClassifier(nn.Module):
    def __init__(self, channels: int, num_identities: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(0.01 * torch.randn(num_identities, channels))

    def forward(self, embedding: Tensor, identities: Tensor) -> Tensor:
        return F.linear(embedding, self.weight)


class CircleClassifier(LinearClassifier):
    """The logits of circle loss (Sun et al. 2020): each cosine is weighted by its distance from its optimum."""

    scale, margin = 64.0, 0.35

    def forward(self, embedding: Tensor, identities: Tensor) -> Tensor:
        cosine = at_least_float32(F.linear(F.normalize(embedding), F.normalize(self.weight)))
        own = (1 + self.margin - cosine.detach()).relu() * (cosine - (1 - self.margin))
        other = (cosine.detach() + self.margin).relu() * (cosine - self.margin)
        is_own = identities[:, None] == torch.arange(len(self.weight), device=identities.device)
        return self.scale * torch.where(is_own, own, other)


class ReidModel(nn.Module):
    """Maps 8-bit or normalised images to their features before the neck (`pooled`) and after it (`embedding`).

    `pretrained` is true for timm's weights, or the path of a file with the backbone's.
    """

    def __init__(
        self,
        num_identities: int,
        backbone: Backbone = "resnet50",
        pretrained: bool | str = True,
        last_stride: Literal[1, 2] = 1,
        ibn: bool = False,
        non_local: bool = False,
        pooling: Literal["average", "gem"] = "average",
        classifier: Literal["linear", "circle"] = "linear",
        normalisation: Normalisation | None = None,
        trial_size: TrialSize = TRIAL_SIZE,
    ) -> None:
        super().__init__()
        self.backbone = build_backbone(backbone, pretrained, last_stride, ibn, non_local)
        set_statistics(self, normalisation)
        channels = levels_of(backbone, self.backbone, trial_size)[-1].width
        self.pool = GeneralizedMean() if pooling == "gem" else nn.AdaptiveAvgPool2d(1)
        self.neck = nn.BatchNorm1d(channels)
        self.neck.bias.requires_grad_(False)
        self.classifier = (CircleClassifier if classifier == "circle" else LinearClassifier)(channels, num_identities)
        self.backbone.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Features:
        feature_map = feature_maps(self.backbone, normalised(self, images))[-1]
        pooled = self.pool(feature_map).flatten(1)
        return Features(pooled, self.neck(pooled))
