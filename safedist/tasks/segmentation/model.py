"""A timm encoder with a decoder and one auxiliary head."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from safedist.tasks._dense.layers import Decoder, conv_norm, create_encoder


def class_head(inputs: int, hidden: int, num_classes: int) -> nn.Sequential:
    return nn.Sequential(conv_norm(inputs, hidden), nn.Dropout(0.1), nn.Conv2d(hidden, num_classes, 1))


class SegmentationModel(nn.Module):
    """Gives logits at stride 4 under `out`, and in training also at stride 16 under `aux`."""

    def __init__(
        self, num_classes: int, backbone: str = "resnet18.a1_in1k", pretrained: bool = True, channels: PositiveInt = 64
    ) -> None:
        super().__init__()
        self.backbone, widths = create_encoder(backbone, pretrained)
        self.decoder = Decoder(widths, channels)
        self.head = nn.Conv2d(channels, num_classes, 1)
        self.aux = class_head(widths[-2], channels, num_classes)
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        features = self.backbone(images.contiguous(memory_format=torch.channels_last))
        logits = {"out": self.head(self.decoder(features))}
        if self.training:
            logits["aux"] = self.aux(features[-2])
        return logits
