"""An encoder and a decoder that gives metres."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from safedist.tasks._backbones import Backbone
from safedist.tasks._dense.layers import Decoder, create_encoder
from safedist.tasks._feature_maps import TRIAL_SIZE, TrialSize, feature_maps
from safedist.tasks._normalisation import Normalisation, normalised, set_statistics
from safedist.tasks._precision import at_least_float32


class DepthModel(nn.Module):
    """Maps 8-bit or normalised images to depth in metres, of shape (batch, 1, height / 4, width / 4)."""

    def __init__(
        self,
        backbone: Backbone = "resnet18.a1_in1k",
        pretrained: bool | str = True,
        channels: PositiveInt = 64,
        max_depth: float = 10.0,
        normalisation: Normalisation | None = None,
        trial_size: TrialSize = TRIAL_SIZE,
    ) -> None:
        super().__init__()
        self.max_depth = max_depth
        self.backbone, self.adapter = create_encoder(backbone, pretrained, trial_size)
        set_statistics(self, normalisation)
        self.decoder = Decoder([level.width for level in self.adapter.levels], channels)
        head = nn.Conv2d(channels, 1, 3, padding=1)
        # Scenes lie mostly in the near part of a sensor's range, so start at about a quarter of it.
        head.bias = nn.Parameter(torch.tensor([-1.0]))
        self.head = head
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        features = self.adapter(feature_maps(self.backbone, normalised(self, images)), images.shape[-2:])
        return self.max_depth * at_least_float32(self.head(self.decoder(features))).sigmoid()
