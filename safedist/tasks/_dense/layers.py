"""The encoder, decoder and small blocks of the networks that predict maps."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F

from safedist import SafedistError
from safedist.tasks._backbones import create_backbone


def resize(maps: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(maps, tuple(size), mode="bilinear")


def conv_norm(
    inputs: int, outputs: int, kernel: int = 3, stride: int = 1, *, groups: int = 1, relu: bool = True
) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), *([nn.ReLU(inplace=True)] if relu else []))


def create_encoder(name: str, pretrained: bool) -> tuple[nn.Module, list[int]]:
    """A timm backbone that gives feature maps from fine to coarse, and the widths of those from stride 4 on."""
    encoder = create_backbone(name, pretrained, features_only=True)
    stages = encoder.feature_info
    if len(set(stages.reduction())) < 3 or getattr(encoder, "output_fmt", "NCHW") != "NCHW":
        raise SafedistError(
            f"model.backbone: {name} does not give a channels-first feature pyramid. "
            "Choose a convolutional model, such as resnet50 or convnext_tiny."
        )
    return encoder, [width for width, stride in zip(stages.channels(), stages.reduction(), strict=True) if stride >= 4]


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
