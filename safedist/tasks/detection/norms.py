"""Norm layers that leave channels-last maps in their layout and their precision.

On a GPU, torch's group norm and the backward pass of its batch norm in eval mode both change the layout, and the next
convolution changes it back. On the CPU they do not, and are used as they are.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class FrozenBatchNorm(nn.Module):
    """Takes over a batch norm's tensors under their names, and never changes them."""

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        self.eps = norm.eps
        for name, parameter in norm.requires_grad_(False).named_parameters():
            self.register_parameter(name, parameter)
        for name, buffer in norm.named_buffers():
            self.register_buffer(name, buffer)

    def forward(self, maps: Tensor) -> Tensor:
        if maps.is_cpu:
            return F.batch_norm(maps, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        return self.in_layout(maps)

    def in_layout(self, maps: Tensor) -> Tensor:
        scale = self.weight * (self.running_var + self.eps).rsqrt()
        return _scaled(maps, scale, self.bias - self.running_mean * scale)


class ChannelsLastGroupNorm(nn.GroupNorm):
    def forward(self, maps: Tensor) -> Tensor:
        return super().forward(maps) if maps.is_cpu else self.in_layout(maps)

    def in_layout(self, maps: Tensor) -> Tensor:
        groups = self.num_groups, self.num_channels // self.num_groups
        mean, squares = (moment.unflatten(1, groups).mean(2, keepdim=True) for moment in _Moments.apply(maps))
        scale = self.weight.view(groups) * ((squares - mean.square()).clamp(min=0) + self.eps).rsqrt()
        return _scaled(maps, scale.flatten(1), (self.bias.view(groups) - mean * scale).flatten(1))


class _Moments(torch.autograd.Function):
    """Each channel's mean and mean square in full precision. Autograd's own backward would widen the whole map."""

    @staticmethod
    def forward(ctx: Any, maps: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(maps)
        wide, count = torch.promote_types(maps.dtype, torch.float32), maps.shape[2] * maps.shape[3]
        return maps.mean((2, 3), dtype=wide), torch.linalg.vector_norm(maps, dim=(2, 3), dtype=wide).square() / count

    @staticmethod
    def backward(ctx: Any, of_mean: Tensor, of_squares: Tensor) -> Tensor:
        (maps,) = ctx.saved_tensors
        count = maps.shape[2] * maps.shape[3]
        return _scaled(maps, 2 * of_squares / count, of_mean / count)


def _scaled(maps: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """`scale` and `shift` have a value for each channel, and perhaps for each image."""
    scale, shift = (values.to(maps.dtype)[..., None, None, :] for values in (scale, shift))
    return torch.addcmul(shift, maps.permute(0, 2, 3, 1), scale).permute(0, 3, 1, 2)
