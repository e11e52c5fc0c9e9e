"""A backbone, a feature pyramid and one of torchvision's detectors."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models.detection.image_list import ImageList
from torchvision.ops.feature_pyramid_network import FeaturePyramidNetwork, LastLevelMaxPool, LastLevelP6P7

from safedist import SafedistError
from safedist.tasks._backbones import Backbone, feature_extractor, load_weights
from safedist.tasks._feature_maps import TRIAL_SIZE, TrialSize, feature_maps, levels_of, pyramid_adapter
from safedist.tasks._normalisation import statistics_of
from safedist.tasks.detection.candidates import candidates
from safedist.tasks.detection.heads import Fcos, Retina, TwoStage
from safedist.tasks.detection.norms import FrozenBatchNorm
from safedist.tasks.detection.targets import Targets, padded


class DetectionModel(nn.Module):
    """Takes 8-bit RGB images of one size. Gives the losses when it has targets, and otherwise the detections.

    `freeze_batch_norm` may follow `pretrained`, and is then true for a file too.
    """

    mean: Tensor
    std: Tensor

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
        trial_size: TrialSize = TRIAL_SIZE,
    ) -> None:
        super().__init__()
        if channels < 64 or channels % 32:
            raise SafedistError(f"model.channels is {channels}. Give a multiple of 32, from 64.")
        if not 1 <= head_convs <= 4:
            raise SafedistError(f"model.head_convs is {head_convs}. Give 1, 2, 3 or 4.")
        two_stage = detector == "faster_rcnn"
        usual_strides = (4, 8, 16, 32) if two_stage else (8, 16, 32)
        self.backbone = feature_extractor(backbone, pretrained, out_indices=tuple(range(-len(usual_strides), 0)))
        levels = levels_of(backbone, self.backbone, trial_size)
        load_weights(self.backbone, pretrained)
        last_at_each_stride = list({level.stride: place for place, level in enumerate(levels)}.values())
        self.adapter = pyramid_adapter(levels, last_at_each_stride[-len(usual_strides) :], usual_strides)
        widths, strides = map(list, zip(*self.adapter.levels, strict=True))

        extra = None
        if extra_levels:
            extra = LastLevelMaxPool() if two_stage else _CoarseLevels(channels, channels)
            strides = [*strides, *(strides[-1] * factor for factor in ([2] if two_stage else [2, 4]))]
        self.pyramid = FeaturePyramidNetwork(widths, channels, extra)
        self.strides, self.channels = strides, channels
        if two_stage:
            self.detector: nn.Module = TwoStage(channels, strides, num_classes)
        else:
            self.detector = (Fcos if detector == "fcos" else Retina)(channels, strides, num_classes, head_convs)

        for name, values in statistics_of(self.backbone)._asdict().items():
            self.register_buffer(name, 255 * torch.tensor(values).view(3, 1, 1), persistent=False)
        self._frozen_norms = _freeze_batch_norm(self.backbone) if freeze_batch_norm else []
        self._freeze(frozen)
        self.to(memory_format=torch.channels_last)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for norm in self._frozen_norms:
            norm.eval()
        return self

    def name_classes(self, names: Sequence[str]) -> None:
        """With their names, `init_from` gives each class the weights of its namesake."""
        detector: Any = self.detector
        detector.class_names = ["__background__", *names] if isinstance(detector, TwoStage) else list(names)

    def _freeze(self, patterns: Sequence[str]) -> None:
        for pattern in patterns:
            matched = [parameter for name, parameter in self.named_parameters() if fnmatchcase(name, pattern)]
            if not matched:
                raise SafedistError(f"model.frozen: no parameter matches {pattern!r}. Correct it, or set it to [].")
            for parameter in matched:
                parameter.requires_grad_(False)

    def features(self, images: Tensor) -> list[Tensor]:
        """The pyramid's levels, finest first."""
        _require_pixels(images)
        maps = feature_maps(self.backbone, (images.to(self.mean.dtype) - self.mean) / self.std)
        stages = {str(index): stage for index, stage in enumerate(self.adapter(maps, images.shape[-2:]))}
        return list(self.pyramid(stages).values())

    def detect(self, features: list[Tensor], size: Sequence[int], targets: Targets | None = None) -> Any:
        count, (height, width) = len(features[0]), size
        # The detectors read only the size, type and device of the images.
        images = ImageList(self.mean.new_empty(count, 0, height, width), [(height, width)] * count)
        if targets is not None:
            targets = padded(targets)
            targets = {"boxes": targets["boxes"].to(self.mean.dtype), "labels": targets["labels"]}
        return self.detector(images, features, targets)

    def forward(self, images: Tensor, targets: Targets | None = None) -> Any:
        return self.detect(self.features(images), images.shape[-2:], targets)

    def before_suppression(self, images: Tensor) -> dict[str, Tensor]:
        return candidates(self.detector, self.features(images), images.shape[-2:])


def _freeze_batch_norm(backbone: nn.Module) -> list[nn.Module]:
    """Keys stay, so weights load whether or not they were trained frozen. Gives the layers to keep in eval mode."""
    others: list[nn.Module] = []
    for name, norm in list(backbone.named_modules(remove_duplicate=False)):
        if type(norm) is nn.BatchNorm2d and norm.affine and norm.track_running_stats:
            backbone.set_submodule(name, FrozenBatchNorm(norm))
        elif isinstance(norm, nn.BatchNorm2d):
            # A subclass may do more, as timm's with an activation does.
            others.append(norm.requires_grad_(False).eval())
    return others


class _CoarseLevels(LastLevelP6P7):
    def forward(self, p: list[Tensor], c: list[Tensor], names: list[str]) -> tuple[list[Tensor], list[str]]:
        sixth = _halve(self.p6, p[-1])
        return [*p, sixth, _halve(self.p7, sixth.relu())], [*names, "p6", "p7"]


def _halve(convolution: nn.Conv2d, x: Tensor) -> Tensor:
    # On a map one pixel wide, torch's bf16 kernel for the CPU leaves garbage in the weight's gradient. A column of
    # zeros takes the padding's place, and changes no result.
    return convolution(F.pad(x, (0, 1)) if x.shape[-1] == 1 else x)


def _require_pixels(images: Tensor) -> None:
    """Floats from 0 to 1, or normalised ones, would pass for a black picture. Looking at them waits for the device."""
    if images.is_floating_point() and images.numel() and not torch.compiler.is_compiling():
        low, high = (end.item() for end in images.detach().aminmax())
        if high <= 3 and (low, high) != (0, 0):
            raise SafedistError(
                f"the detector takes pictures from 0 to 255, but was given floats from {low:.3g} to {high:.3g}.\n"
                "Give it 8-bit pictures, such as (255 * images).round().byte(). It normalises them itself."
            )
