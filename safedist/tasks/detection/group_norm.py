"""Group norm that leaves channels-last maps in their layout."""

import torch
from torch import Tensor, nn


class ChannelsLastGroupNorm(nn.GroupNorm):
    """On a GPU, torch's copies its input to float32 and to the other layout, and the next layer copies it back."""

    def forward(self, maps: Tensor) -> Tensor:
        return super().forward(maps) if maps.is_cpu else self.in_layout(maps)

    def in_layout(self, maps: Tensor) -> Tensor:
        pixels = maps.permute(0, 2, 3, 1)
        # Only the statistics are in full precision, and the reductions widen their input as they read it.
        wide, count = torch.promote_types(maps.dtype, torch.float32), maps.shape[2] * maps.shape[3]
        by_group = len(maps), 1, 1, self.num_groups, self.num_channels // self.num_groups
        mean = pixels.sum((1, 2), dtype=wide).view(by_group).mean(-1, keepdim=True) / count
        squares = torch.linalg.vector_norm(pixels, dim=(1, 2), dtype=wide).square()
        variance = squares.view(by_group).mean(-1, keepdim=True) / count - mean.square()
        scale = self.weight.view(by_group[3:]) * (variance.clamp(min=0) + self.eps).rsqrt()
        shift = self.bias.view(by_group[3:]) - mean * scale
        return torch.addcmul(shift.flatten(3).to(maps.dtype), pixels, scale.flatten(3).to(maps.dtype)).permute(
            0, 3, 1, 2
        )
