"""A timm encoder and a decoder that gives metres."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from safedist.tasks._dense.layers import Decoder, create_encoder
from safedist.tasks._precision import at_least_float32


class DepthModel(nn.Module):
    """Maps normalised images to depth in metres, of shape (batch, 1, height / 4, width / 4)."""

    def __init__(
        self,
        backbone: str = "resnet18.a1_in1k",
        pretrained: bool = True,
        channels: PositiveInt = 64,
        max_depth: float = 10.0,
    ) -> None:
        super().__init__()
        self.max_depth = max_depth
        self.backbone, widths = create_encoder(backbone, pretrained)
        self.decoder = Decoder(widths, channels)
        head = nn.Conv2d(channels, 1, 3, padding=1)
        # Scenes lie mostly in the near part of a sensor's range, so start at about a quarter of it.
        head.bias = nn.Parameter(torch.tensor([-1.0]))
        self.head = head
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        features = self.backbone(images.contiguous(memory_format=torch.channels_last))
        return self.max_depth * at_least_float32(self.head(self.decoder(features))).sigmoid()
