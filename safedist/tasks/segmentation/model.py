"""An encoder with a decoder and one auxiliary head."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from safedist.tasks._backbones import Backbone
from safedist.tasks._dense.layers import Decoder, conv_norm, create_encoder
from safedist.tasks._feature_maps import TRIAL_SIZE, TrialSize, feature_maps
from safedist.tasks._normalisation import Normalisation, normalised, set_statistics


def class_head(inputs: int, hidden: int, num_classes: int) -> nn.Sequential:
    return nn.Sequential(conv_norm(inputs, hidden), nn.Dropout(0.1), nn.Conv2d(hidden, num_classes, 1))


class SegmentationModel(nn.Module):
    """Maps 8-bit or normalised images to logits: at stride 4 under `out`, and in training also at 16 under `aux`."""

    class_rows = ("head.weight", "head.bias", "aux.2.weight", "aux.2.bias")

    def __init__(
        self,
        num_classes: int,
        backbone: Backbone = "resnet18.a1_in1k",
        pretrained: bool | str = True,
        channels: PositiveInt = 64,
        normalisation: Normalisation | None = None,
        trial_size: TrialSize = TRIAL_SIZE,
    ) -> None:
        super().__init__()
        self.backbone, self.adapter = create_encoder(backbone, pretrained, trial_size)
        set_statistics(self, normalisation)
        widths = [level.width for level in self.adapter.levels]
        self.decoder = Decoder(widths, channels)
        self.head = nn.Conv2d(channels, num_classes, 1)
        self.aux = class_head(widths[-2], channels, num_classes)
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        features = self.adapter(feature_maps(self.backbone, normalised(self, images)), images.shape[-2:])
        logits = {"out": self.head(self.decoder(features))}
        if self.training:
            logits["aux"] = self.aux(features[-2])
        return logits
