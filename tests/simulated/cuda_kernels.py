"""What torch has for CUDA and not for the CPU: autocast's casts, for a few layers, and SyncBatchNorm's kernels."""

from functools import partial

import torch
from torch.utils._pytree import tree_map_only

_AUTOCAST = "AutocastPrivateUse1"


def _lowered(op, *args, **kwargs):
    def lower(tensor):
        is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(torch.get_autocast_dtype(tensor.device.type)) if is_eligible else tensor

    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, _AUTOCAST))):
        return op(*tree_map_only(torch.Tensor, lower, args), **kwargs)


def _others(x):
    return [0, *range(2, x.ndim)]


def _along(x, *vectors):
    return [vector.view(-1, *[1] * (x.ndim - 2)) for vector in vectors]


def batch_norm_stats(x, eps):
    return x.mean(_others(x)), (x.var(_others(x), correction=0) + eps).rsqrt()


def batch_norm_gather_stats_with_counts(x, means, invstds, running_mean, running_var, momentum, eps, counts):
    total = counts.sum()
    mean = counts @ means / total
    variance = counts @ (invstds**-2 - eps + (means - mean).square()) / total
    running_mean.lerp_(mean, momentum)
    running_var.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(x, weight, bias, mean, invstd, eps):
    weight, bias, mean, invstd = _along(x, weight, bias, mean, invstd)
    return (x - mean) * invstd * weight + bias


def batch_norm_backward_reduce(dy, x, mean, invstd, weight, *wanted):
    products = (dy * (x - _along(x, mean)[0])).sum(_others(x))
    return dy.sum(_others(x)), products, products * invstd, dy.sum(_others(x))


def batch_norm_backward_elemt(dy, x, mean, invstd, weight, sums, products, counts):
    mean, invstd, weight, sums, products = _along(x, mean, invstd, weight, sums, products)
    return (dy - (sums + (x - mean) * invstd.square() * products) / counts.sum()) * invstd * weight


def register(aten, others, as_one_operator):
    others.fallback(torch.library.fallthrough_kernel, _AUTOCAST)
    for name in ("linear", "conv2d", "matmul"):
        aten.impl(name, partial(_lowered, getattr(torch.ops.aten, name).default), _AUTOCAST)
    forward = batch_norm_stats, batch_norm_gather_stats_with_counts, batch_norm_elemt
    for kernel in (*forward, batch_norm_backward_reduce, batch_norm_backward_elemt):
        aten.impl(kernel.__name__, partial(as_one_operator, kernel), "PrivateUse1")
