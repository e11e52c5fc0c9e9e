"""Batch norm over all ranks: one message in forward, and one in backward."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safedist._compat import has_batch_norm_kernels
from safedist._parallel.batch_norm_kernels import FUSED, PLAIN, Kernels, along_channels
from safedist._parallel.exchanges import sum_during_backward
from safedist._parallel.forward_pass import ForwardPass, Route, current_pass
from safedist._parallel.transfers import add_up, gather
from safedist._runtime.communication import raise_out_of_step
from safedist.errors import SafedistError

# The count of a rank that has no values. The fused merge divides by the counts so far.
_NEXT_TO_NONE = 1e-30
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Layer(NamedTuple):
    label: str
    tag: int
    width: int
    """The most channels of any layer. Messages all have this size, so ranks at different layers can be told so."""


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
    own, channels, is_traced = current_pass(), x.shape[1], torch.compiler.is_compiling()
    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    count = x.numel() // channels if own.samples else 0
    is_fused = not is_traced and count > 1 and running_mean is not None and running_mean.dtype == dtype
    kernels = FUSED if is_fused and has_batch_norm_kernels(x.device) else PLAIN
    x = _dense(x) if kernels is FUSED else x
    values = x.detach()
    # A placeholder's values may be NaN, and zero times NaN is NaN.
    mean, invstd = kernels.statistics(values, eps) if count else x.new_ones(2, channels, dtype=dtype)
    tail = (_tail.__wrapped__ if is_traced else _tail)(layer, channels, count, dtype, x.device)
    message = torch.cat([mean, invstd, tail])
    if is_traced:
        own.labels.append(layer.label)
        rows = gather(message, own.route)
    else:
        # A replay tells the calls of one layer apart by their means, and a placeholder has sent none.
        mark = mean if count or not x.numel() else PLAIN.statistics(values, eps)[0]
        rows = own.once(layer.label, mark, lambda: _gather_checked(layer, message, own.route))
    means, invstds, counts = rows[:, :channels], rows[:, channels : 2 * channels], rows[:, -1]
    if count <= 1 and not _has_enough_values(layer, counts):
        running_mean = running_var = None
    if kernels is PLAIN and not is_traced and running_mean is not None and running_var is not None:
        # Past their version counters, since the graph of an earlier call in eval mode may have saved them.
        running_mean, running_var = running_mean.data, running_var.data
    mean, invstd = kernels.merge(values, means, invstds, running_mean, running_var, momentum, eps, counts)

    weight = torch.ones_like(mean) if weight is None else weight if weight.dtype == dtype else weight.to(dtype)
    bias = torch.zeros_like(mean) if bias is None else bias if bias.dtype == dtype else bias.to(dtype)
    if not torch.is_grad_enabled() or not (x.requires_grad or weight.requires_grad or bias.requires_grad):
        return kernels.normalise(x, weight, bias, mean, invstd, eps)
    if is_traced:
        return _TracedNormalise.apply(x, weight, bias, mean, invstd, counts, eps, own.route)
    result, token = _Normalise.apply(x, weight, bias, (mean, invstd, counts), eps, kernels, own)
    own.link(token)
    return result


@lru_cache(maxsize=1024)
def _tail(layer: Layer, channels: int, count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Padding that holds the layer's tag, and then the count. Filling needs no copy that would make a GPU wait."""
    padding = torch.full((2 * max(layer.width - channels, 0) + 1,), layer.tag, dtype=dtype, device=device)
    return torch.cat([padding, padding.new_full((1,), count or _NEXT_TO_NONE)])


def _gather_checked(layer: Layer, message: Tensor, route: Route | None) -> Tensor:
    rows = gather(message, route)
    # A GPU is not made to wait for this check. The hosts compare the passes' checksums.
    if rows.is_cpu and len(set(rows[:, -2].tolist())) > 1:
        raise_out_of_step(layer.label)
    return rows


def _has_enough_values(layer: Layer, counts: Tensor) -> bool:
    """Reading the total makes a GPU wait, and it can only be too small if this rank's count is."""
    total = round(float(counts.sum()))
    if total == 1:
        raise SafedistError(
            f"{layer.label} got one value for each channel from the whole batch, and cannot normalise it.\n"
            "Give the loader drop_last=True, or a larger batch size."
        )
    return total > 1


def _dense(x: Tensor) -> Tensor:
    """The fused kernels take these two layouts."""
    return x if x.is_contiguous(memory_format=_CHANNELS_LAST.get(x.ndim, torch.contiguous_format)) else x.contiguous()


def _gradients(
    dy: Tensor, x: Tensor, weight: Tensor, moments: tuple[Tensor, ...], kernels: Kernels, route: Route | None
) -> tuple[Tensor, ...]:
    mean, invstd, counts = moments
    sums, products, of_weight, of_bias = kernels.gradient_sums(dy, x, mean, invstd, weight, True, True, True)
    sums, products = add_up(torch.stack([sums, products]), route).unbind()
    return kernels.input_gradient(dy, x, mean, invstd, weight, sums, products, counts.int()), of_weight, of_bias


class _TracedNormalise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        mean: Tensor,
        invstd: Tensor,
        counts: Tensor,
        eps: float,
        route: Route,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, mean, invstd, counts)
        ctx.route = route
        return PLAIN.normalise(x, weight, bias, mean, invstd, eps)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, invstd, counts = ctx.saved_tensors
        return *_gradients(dy, x, weight, (mean, invstd, counts), PLAIN, ctx.route), None, None, None, None, None


class _Normalise(torch.autograd.Function):
    """It also serves a rank whose own loss does not reach it, and a backward that is itself differentiated."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, moments: Any, eps: float, kernels: Kernels, own: ForwardPass
    ) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight)
        ctx.rest = moments, eps, kernels, own
        return kernels.normalise(x, weight, bias, moments[0], moments[1], eps), weight.new_empty(0)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        (x, weight), (moments, eps, kernels, own) = ctx.saved_tensors, ctx.rest
        gradients: tuple[Tensor | None, ...]
        if torch.is_grad_enabled():
            gradients = _differentiable_gradients(dy, x, weight, moments[2].sum().clamp(min=1), eps, own)
        elif dy is None or own.is_placeholder or not dy.numel():
            gradients = _gradients_from_others(dy, x, weight, moments, own)
        else:
            gradients = _gradients(_dense(dy) if kernels is FUSED else dy, x, weight, moments, kernels, own.route)
        own.note_backward(is_reached=dy is not None)
        return *gradients, None, None, None, None


def _gradients_from_others(
    dy: Tensor | None, x: Tensor, weight: Tensor, moments: tuple[Tensor, ...], own: ForwardPass
) -> tuple[Tensor | None, ...]:
    """Their losses depend on this rank's input through the statistics."""
    sums = add_up(weight.new_zeros(2, len(weight)), own.route)
    if own.is_placeholder:
        return torch.zeros_like(x), None, None
    if dy is not None:
        return torch.zeros_like(x), torch.zeros_like(weight), torch.zeros_like(weight)
    # Zeros are not None: what no rank's loss reached must keep grad=None.
    if not sums.any():
        return None, None, None
    return PLAIN.input_gradient(torch.zeros_like(x), x, *moments[:2], weight, *sums, moments[2]), None, None


def _differentiable_gradients(
    dy: Tensor | None, x: Tensor, weight: Tensor, total: Tensor, eps: float, own: ForwardPass
) -> tuple[Tensor, Tensor, Tensor]:
    """The same in ordinary operations, for gradient penalties."""
    others = [0, *range(2, x.ndim)]

    def global_mean(values: Tensor) -> Tensor:
        return along_channels(sum_during_backward(values.sum(others), own) / total, x)

    centred = x.to(weight.dtype) - global_mean(x.to(weight.dtype))
    invstd = (global_mean(centred.square()) + eps).rsqrt()
    normalised = centred * invstd
    dy = torch.zeros_like(centred) if dy is None else dy.to(weight.dtype)
    dx = along_channels(weight, x) * invstd * (dy - global_mean(dy) - normalised * global_mean(dy * normalised))
    return dx.to(x.dtype), (dy * normalised).sum(others), dy.sum(others)
