"""BiSeNetV2 (Yu et al. 2021): a wide, shallow branch for detail beside a narrow, deep one for meaning."""

from typing import Literal

import torch
from torch import Tensor, nn

from safedist.tasks._backbones import load_weights
from safedist.tasks._dense.layers import conv_norm, resize
from safedist.tasks._normalisation import normalised
from safedist.tasks.segmentation.model import class_head


def _stage(block: type[nn.Module], inputs: int, outputs: int, depth: int) -> nn.Sequential:
    """`depth` blocks, of which the first halves the resolution."""
    return nn.Sequential(block(inputs, outputs, 2), *(block(outputs, outputs, 1) for _ in range(depth - 1)))


def _separable(inputs: int, outputs: int, stride: int) -> nn.Sequential:
    depthwise = conv_norm(inputs, inputs, stride=stride, groups=inputs, relu=False)
    return nn.Sequential(depthwise, conv_norm(inputs, outputs, 1, relu=False))


class _Plain(nn.Sequential):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__(*conv_norm(inputs, outputs, stride=stride))


class _Stem(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = conv_norm(3, width, stride=2)
        self.learnt = nn.Sequential(conv_norm(width, width // 2, 1), conv_norm(width // 2, width, stride=2))
        self.pooled = nn.MaxPool2d(3, 2, 1)
        self.merge = conv_norm(2 * width, width)

    def forward(self, images: Tensor) -> Tensor:
        features = self.first(images)
        return self.merge(torch.cat([self.learnt(features), self.pooled(features)], dim=1))


class _GatherAndExpand(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        wide = 6 * inputs
        self.gather = conv_norm(inputs, inputs)
        self.expand = conv_norm(inputs, wide, stride=stride, groups=inputs, relu=False)
        self.project = conv_norm(wide, outputs, 1, relu=False) if stride == 1 else _separable(wide, outputs, 1)
        self.shortcut = nn.Identity() if stride == 1 else _separable(inputs, outputs, stride)

    def forward(self, features: Tensor) -> Tensor:
        return (self.project(self.expand(self.gather(features))) + self.shortcut(features)).relu()


class _ContextEmbedding(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.summary = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.BatchNorm2d(width), conv_norm(width, width, 1))
        self.merge = nn.Conv2d(width, width, 3, padding=1)

    def forward(self, features: Tensor) -> Tensor:
        return self.merge(features + self.summary(features))


class _GuidedAggregation(nn.Module):
    """The semantic branch gates the detail branch at both of their resolutions."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.fine_detail, self.coarse_gate = (
            nn.Sequential(conv_norm(width, width, groups=width, relu=False), nn.Conv2d(width, width, 1, bias=False))
            for _ in range(2)
        )
        self.coarse_detail = nn.Sequential(conv_norm(width, width, stride=2, relu=False), nn.AvgPool2d(3, 2, 1))
        self.fine_gate = conv_norm(width, width, relu=False)
        self.merge = conv_norm(width, width, relu=False)

    def forward(self, detail: Tensor, semantic: Tensor) -> Tensor:
        size = detail.shape[-2:]
        fine = self.fine_detail(detail) * resize(self.fine_gate(semantic), size).sigmoid()
        coarse = self.coarse_detail(detail) * self.coarse_gate(semantic).sigmoid()
        return self.merge(fine + resize(coarse, size))


class BiSeNetV2(nn.Module):
    """Gives logits at stride 8 under `out`, and in training also those of four auxiliary heads.

    `pretrained` may name a file with the weights of the two branches, such as another run's.
    """

    class_rows = tuple(
        f"{head}.2.{kind}" for head in ("head", "aux2", "aux3", "aux4", "aux5") for kind in ("weight", "bias")
    )

    def __init__(self, num_classes: int, pretrained: Literal[False] | str = False) -> None:
        super().__init__()
        self.detail = nn.Sequential(_stage(_Plain, 3, 64, 2), _stage(_Plain, 64, 64, 3), _stage(_Plain, 64, 128, 3))
        self.semantic = nn.ModuleList(
            [
                _Stem(16),
                _stage(_GatherAndExpand, 16, 32, 2),
                _stage(_GatherAndExpand, 32, 64, 2),
                _stage(_GatherAndExpand, 64, 128, 4),
            ]
        )
        load_weights(self, pretrained, keys="model._target_")
        self.context = _ContextEmbedding(128)
        self.aggregation = _GuidedAggregation(128)
        self.head = class_head(128, 1024, num_classes)
        # Named for the paper's stages, after which they sit.
        self.aux2, self.aux3, self.aux4, self.aux5 = (
            class_head(width, 128, num_classes) for width in (16, 32, 64, 128)
        )
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        features = images = normalised(self, images).contiguous(memory_format=torch.channels_last)
        auxiliary = {}
        for number, stage in enumerate(self.semantic, start=2):
            features = stage(features)
            if self.training:
                auxiliary[f"aux{number}"] = self.get_submodule(f"aux{number}")(features)
        return {"out": self.head(self.aggregation(self.detail(images), self.context(features))), **auxiliary}
