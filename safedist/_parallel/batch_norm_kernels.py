"""Batch norm's arithmetic, in the five steps and with the arguments of CUDA's own kernels.

The CPU and torch.compile use the plain version. The tests hold the fused one against it.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from safedist._compat import batch_norm_backward, batch_norm_moments

_LEAST_PIXELS_FOR_TWO_PASSES = 64


class Kernels(NamedTuple):
    statistics: Callable[..., tuple[Tensor, Tensor]]
    merge: Callable[..., tuple[Tensor, Tensor]]
    normalise: Callable[..., Tensor]
    gradient_sums: Callable[..., tuple[Tensor, ...]]
    input_gradient: Callable[..., Tensor]


def _statistics(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """This rank's mean, and one over its standard deviation."""
    dtype, others = torch.promote_types(x.dtype, torch.float32), [0, *range(2, x.ndim)]
    if torch.compiler.is_compiling():
        variance, mean = torch.var_mean(x.to(dtype), others, correction=0)
    elif x.dtype == dtype and x.is_contiguous() and x.numel() >= _LEAST_PIXELS_FOR_TWO_PASSES * len(x) * x.shape[1]:
        # In this layout the CPU's kernel is not vectorised, and takes three times as long as these.
        mean = x.mean(others)
        variance = (x - along_channels(mean, x)).square_().mean(others)
    else:
        # Running statistics in float32 make the kernel return float32 for a half-precision input.
        unused_mean, unused_variance = x.new_zeros(2, x.shape[1], dtype=dtype)
        mean, variance = batch_norm_moments(x, unused_mean, unused_variance, 0.0)
    return mean, (variance + eps).rsqrt()


def _merge(
    x: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    """Chan's formula in float64. Sums of squares would cancel where the mean is large beside the spread."""
    total = counts.sum(dtype=torch.float64)
    shares = (counts / total)[:, None]
    mean = (shares * means).sum(0)
    variance = (shares * (invstds.double().square().reciprocal() - eps + (means - mean).square())).sum(0).clamp(min=0)
    if running_mean is not None and running_var is not None:
        running_mean.lerp_(mean.to(running_mean.dtype), momentum)
        running_var.lerp_((variance * (total / (total - 1))).to(running_var.dtype), momentum)
    return mean.to(means.dtype), (variance + eps).rsqrt().to(means.dtype)


def _normalise(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, invstd: Tensor, eps: float) -> Tensor:
    # With a variance of one this is (x - mean) * gain + bias, in one pass over the input.
    return torch.batch_norm(x, weight * invstd, bias, mean, torch.full_like(mean, 0.5), False, 0.0, 0.5, False)


def _gradient_sums(
    dy: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor, *wanted: bool
) -> tuple[Tensor, ...]:
    """Those of dy and of dy * (x - mean) on this rank, and the gradients of the weight and the bias."""
    _, of_weight, of_bias = batch_norm_backward(dy, x, weight, None, None, mean, invstd, True, 1.0, [False, True, True])
    return of_bias, of_weight / invstd, of_weight, of_bias


def _input_gradient(
    dy: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor, sums: Tensor, products: Tensor, counts: Tensor
) -> Tensor:
    """dx = gain * (dy - mean(dy) - normalised x * mean(dy * normalised x)), in two passes over the input."""
    gain = weight * invstd
    factor = gain / -counts.sum().clamp(min=1)
    # A compiled graph keeps the middle value in a register, where half precision would only round it.
    wide = x.to(gain.dtype) if torch.compiler.is_compiling() else x
    dx = _normalise(wide, factor * products * invstd, factor * sums, mean, invstd, 0.0)
    return dx.addcmul_(dy, along_channels(gain, x)).to(x.dtype)


def along_channels(vector: Tensor, x: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (x.ndim - 2))


PLAIN = Kernels(_statistics, _merge, _normalise, _gradient_sums, _input_gradient)
FUSED = Kernels(
    torch.batch_norm_stats,
    torch.batch_norm_gather_stats_with_counts,
    torch.batch_norm_elemt,
    torch.batch_norm_backward_reduce,
    torch.batch_norm_backward_elemt,
)
