"""The demo's model with few channels, so that its checkpoint is small, and in float64, so that CPUs agree on it."""

import timm
import torch

from safedist.tasks.reid import ReidModel
from safedist.tasks.reid.model import LinearClassifier


class Narrow(ReidModel):
    def __init__(self, num_identities: int):
        super().__init__(num_identities, "test_resnet", pretrained=False, last_stride=2)
        sizes = {"channels": (2, 2, 2, 4), "stem_width": 2}
        self.backbone = timm.create_model("test_resnet", features_only=True, out_indices=(-1,), **sizes)
        self.backbone.to(memory_format=torch.channels_last)
        self.neck, self.classifier = torch.nn.BatchNorm1d(4), LinearClassifier(4, num_identities)
        self.double()

    def forward(self, images):
        return super().forward(images.double())
