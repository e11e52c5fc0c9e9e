"""A timm backbone, a feature pyramid and one of torchvision's detectors."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torchvision.models.detection.image_list import ImageList
from torchvision.ops.feature_pyramid_network import FeaturePyramidNetwork, LastLevelMaxPool, LastLevelP6P7

from safedist import SafedistError
from safedist.tasks._backbones import create_backbone
from safedist.tasks._images import IMAGENET_MEAN, IMAGENET_STD
from safedist.tasks.detection.candidates import candidates
from safedist.tasks.detection.heads import Boxes, Fcos, Retina, TwoStage


class DetectionModel(nn.Module):
    """Takes 8-bit RGB images of one size. Gives the losses when it has targets, and otherwise the detections."""

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        num_classes: int,
        backbone: str = "resnet18.a1_in1k",
        pretrained: bool = True,
        detector: Literal["fcos", "retinanet", "faster_rcnn"] = "fcos",
        channels: int = 256,
        head_convs: int = 4,
        extra_levels: bool = True,
        freeze_batch_norm: bool = False,
        frozen: Sequence[str] = (),
    ) -> None:
        super().__init__()
        if channels < 64 or channels % 32:
            raise SafedistError(f"model.channels is {channels}. Give a multiple of 32, from 64.")
        if not 1 <= head_convs <= 4:
            raise SafedistError(f"model.head_convs is {head_convs}. Give 1, 2, 3 or 4.")
        two_stage = detector == "faster_rcnn"
        self.backbone = create_backbone(
            backbone, pretrained, features_only=True, out_indices=tuple(range(-4 if two_stage else -3, 0))
        )
        strides = self.backbone.feature_info.reduction()
        if strides != sorted(set(strides)):
            raise SafedistError(f"model.backbone: {backbone} has one scale only. Choose one with stages, as a ResNet.")

        extra = None
        if extra_levels:
            extra = LastLevelMaxPool() if two_stage else LastLevelP6P7(channels, channels)
            strides = [*strides, *(strides[-1] * factor for factor in ([2] if two_stage else [2, 4]))]
        self.pyramid = FeaturePyramidNetwork(self.backbone.feature_info.channels(), channels, extra)
        self.strides, self.channels = strides, channels
        if two_stage:
            self.detector: nn.Module = TwoStage(channels, strides, num_classes)
        else:
            self.detector = (Fcos if detector == "fcos" else Retina)(channels, strides, num_classes, head_convs)

        settings = self.backbone.pretrained_cfg
        for name, default in (("mean", IMAGENET_MEAN), ("std", IMAGENET_STD)):
            self.register_buffer(name, 255 * torch.tensor(settings.get(name, default)).view(3, 1, 1), persistent=False)
        # They stay the same modules, so that weights load whether or not they were trained frozen.
        norms = [module for module in self.backbone.modules() if isinstance(module, nn.BatchNorm2d)]
        self._frozen_norms = [norm.requires_grad_(False).eval() for norm in norms if freeze_batch_norm]
        self._freeze(frozen)
        self.to(memory_format=torch.channels_last)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for norm in self._frozen_norms:
            norm.eval()
        return self

    def _freeze(self, patterns: Sequence[str]) -> None:
        for pattern in patterns:
            matched = [parameter for name, parameter in self.named_parameters() if fnmatchcase(name, pattern)]
            if not matched:
                raise SafedistError(f"model.frozen: no parameter matches {pattern!r}. Correct it, or set it to [].")
            for parameter in matched:
                parameter.requires_grad_(False)

    def features(self, images: Tensor) -> list[Tensor]:
        """The pyramid's levels, finest first."""
        inputs = ((images.to(self.mean.dtype) - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        stages = {str(index): stage for index, stage in enumerate(self.backbone(inputs))}
        return list(self.pyramid(stages).values())

    def detect(self, features: list[Tensor], size: Sequence[int], targets: list[Boxes] | None = None) -> Any:
        count, (height, width) = len(features[0]), size
        # The detectors read only the size, type and device of the images.
        images = ImageList(self.mean.new_empty(count, 0, height, width), [(height, width)] * count)
        if targets is not None:
            targets = [{"boxes": item["boxes"].to(self.mean.dtype), "labels": item["labels"]} for item in targets]
        return self.detector(images, features, targets)

    def forward(self, images: Tensor, targets: list[Boxes] | None = None) -> Any:
        return self.detect(self.features(images), images.shape[-2:], targets)

    def before_suppression(self, images: Tensor) -> dict[str, Tensor]:
        return candidates(self.detector, self.features(images), images.shape[-2:])
