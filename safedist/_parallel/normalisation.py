"""The arithmetic of batch norm over all ranks: one message in forward, and one in backward."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.backends import cudnn

from safedist._compat import batch_norm_backward, batch_norm_moments, lerp_all
from safedist._parallel.exchanges import sum_during_backward
from safedist._parallel.forward_pass import ForwardPass, current_pass
from safedist._runtime.communication import gather_stacked, raise_out_of_step, sum_short_vector, tag_of
from safedist.errors import SafedistError

_LEAST_PIXELS_FOR_TWO_PASSES = 64
# A message starts with the rank's count and the layer's tag.
_HEADER = 2


class Layer(NamedTuple):
    label: str
    width: int
    """The most channels of any layer. Messages all have this size, so ranks at different layers can be told so."""


class _Moments(NamedTuple):
    samples: Tensor
    """For each channel, over all ranks. It is at least one."""
    mean: Tensor
    variance: Tensor


def global_batch_norm(
    layer: Layer,
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    tape, channels = current_pass(), x.shape[1]
    dtype = torch.promote_types(x.dtype, torch.float32)
    count = 0 if current_pass().is_placeholder else x.numel() // channels
    with torch.no_grad():
        message = _message(layer, x, count, dtype)
        # A replay tells the calls of one layer apart by these, and a placeholder's message has only zeros.
        has_sent_them = count or not x.numel()
        own = message[: _HEADER + 2 * channels] if has_sent_them else torch.cat(_local_moments(x, dtype))
        total, moments = tape.once(layer.label, own, lambda: _merge(layer, message, count, channels, dtype))
        # Reading the total makes a GPU wait, and it can only be too small if this rank's count is.
        at_least = count if count > 1 else int(total)
        if at_least == 1:
            raise SafedistError(
                f"{layer.label} got one value for each channel from the whole batch, and cannot normalise it.\n"
                "Give the loader drop_last=True, or a larger batch size."
            )
        if at_least and running_mean is not None and running_var is not None:
            unbiased = moments.variance.addcdiv(moments.variance, total - 1)
            latest = [moments.mean.to(running_mean.dtype), unbiased.to(running_var.dtype)]
            lerp_all([running_mean.data, running_var.data], latest, momentum)
    weight = x.new_ones(channels, dtype=dtype) if weight is None else weight.to(dtype)
    bias = x.new_zeros(channels, dtype=dtype) if bias is None else bias.to(dtype)
    if not torch.is_grad_enabled() or not (x.requires_grad or weight.requires_grad or bias.requires_grad):
        return _normalise(x, moments, weight, bias, eps)
    return tape.link(_Normalise.apply(x, weight, bias, moments, eps, tape))


def _message(layer: Layer, x: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    """The header, the means, the variances, and padding."""
    channels = x.shape[1]
    # Filling needs no copy from the host, which would make a GPU wait. It also gives an empty part moments of zero.
    message = x.new_full((_HEADER + 2 * max(layer.width, channels),), count, dtype=torch.float64)
    if count:
        torch.cat(_local_moments(x, dtype), out=message[_HEADER : _HEADER + 2 * channels])
    if message.is_cpu:
        message[1] = tag_of(layer.label)
    return message


def _local_moments(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    if x.dtype != dtype:
        # Running statistics in float32 make the kernel return float32 for a half-precision input.
        unused_mean, unused_variance = x.new_zeros(2, x.shape[1], dtype=dtype)
        return batch_norm_moments(x, unused_mean, unused_variance, 0.0)
    if x.is_cpu and x.is_contiguous() and x.numel() >= _LEAST_PIXELS_FOR_TWO_PASSES * len(x) * x.shape[1]:
        # In this layout the CPU's kernel is not vectorised, and takes three times as long as these.
        others = [0, *range(2, x.ndim)]
        mean = x.mean(others, keepdim=True)
        return mean.flatten(), (x - mean).square_().mean(others)
    return batch_norm_moments(x, None, None, 0.0)


def _merge(layer: Layer, message: Tensor, count: int, channels: int, dtype: torch.dtype) -> tuple[Tensor, _Moments]:
    """Chan's formula in float64. Sums of squares would cancel where the mean is large beside the spread."""
    rows = gather_stacked(message, "graph")
    counts, tags, means, variances, _ = rows.T.tensor_split([1, _HEADER, _HEADER + channels, _HEADER + 2 * channels])
    # A GPU is not made to wait for this check. The tapes' checksums are compared before backward.
    if rows.is_cpu and len(set(*tags.tolist())) > 1:
        raise_out_of_step(layer.label)
    total = counts.sum()
    samples = total if count else total.clamp(min=1)
    shares, merged = counts[0] / samples, rows.new_empty(2, channels)
    gaps = means - torch.mv(means, shares, out=merged[0])[:, None]
    torch.mv(variances.addcmul_(gaps, gaps), shares, out=merged[1])
    return total, _Moments(samples, *merged.to(dtype).unbind())


def _normalise(x: Tensor, moments: _Moments, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return torch.batch_norm(x, weight, bias, moments.mean, moments.variance, False, 0.0, eps, cudnn.enabled)


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, moments: _Moments, eps: float, tape: ForwardPass
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight)
        ctx.moments, ctx.eps, ctx.tape = moments, eps, tape
        return _normalise(x, moments, weight, bias, eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        gradients = _differentiable_gradients if torch.is_grad_enabled() else _gradients
        return *gradients(gradient, x, weight, ctx.moments, ctx.eps, ctx.tape), None, None, None


def _gradients(
    dy: Tensor | None, x: Tensor, weight: Tensor, moments: _Moments, eps: float, tape: ForwardPass
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    invstd = (moments.variance + eps).rsqrt_()
    if dy is None or current_pass().is_placeholder or not dy.numel():
        weight_gradient = bias_gradient = torch.zeros_like(weight)
    else:
        _, weight_gradient, bias_gradient = batch_norm_backward(
            dy, x, weight, None, None, moments.mean, invstd, True, eps, [False, True, True]
        )
    sums = sum_short_vector(torch.stack([weight_gradient, bias_gradient]), "graph")
    if current_pass().is_placeholder:
        return torch.zeros_like(x), None, None
    # Zeros are not None: what no rank's loss reached must keep grad=None.
    if dy is None and not sums.any():
        return None, None, None
    # dx = gain * (dy - mean(dy) - normalised x * mean(dy * normalised x)), in two passes over the input.
    gain = weight * invstd
    slope, offset = sums.mul_(gain / -moments.samples).unbind()
    dx = _normalise(x, moments, slope, offset, eps)
    if dy is None:
        return dx, None, None
    return dx.addcmul_(dy, gain.view(-1, *[1] * (x.ndim - 2))), weight_gradient, bias_gradient


def _differentiable_gradients(
    dy: Tensor | None, x: Tensor, weight: Tensor, moments: _Moments, eps: float, tape: ForwardPass
) -> tuple[Tensor, Tensor, Tensor]:
    """The same in ordinary operations, for gradient penalties."""
    others, shape = [0, *range(2, x.ndim)], (-1, *[1] * (x.ndim - 2))

    def global_mean(values: Tensor) -> Tensor:
        return (sum_during_backward(values.sum(others), tape) / moments.samples).view(shape)

    centred = x.to(weight.dtype) - global_mean(x.to(weight.dtype))
    invstd = (global_mean(centred.square()) + eps).rsqrt()
    normalised = centred * invstd
    dy = torch.zeros_like(centred) if dy is None else dy.to(weight.dtype)
    dx = weight.view(shape) * invstd * (dy - global_mean(dy) - normalised * global_mean(dy * normalised))
    return dx.to(x.dtype), (dy * normalised).sum(others), dy.sum(others)
