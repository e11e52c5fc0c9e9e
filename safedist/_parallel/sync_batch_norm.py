"""Giving the user's batch-norm modules the statistics of the global batch, without replacing them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from safedist._compat import BatchNorm, Inventory, check_batch_norm_input, forwards_replaced
from safedist._parallel.forward_pass import current_pass
from safedist._parallel.normalisation import Layer, global_batch_norm
from safedist._runtime import world
from safedist._runtime.communication import tag_of

# A tag travels as a float32.
_TAGS = 2**24


class GlobalBatchNorm:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._forwards: dict[nn.Module, Callable[..., Any]] = {}

    def installed(self, inventory: Inventory) -> AbstractContextManager[None]:
        modules = inventory.batch_norms
        if modules != list(self._forwards):
            names = {module: name for name, module in self._model.named_modules()}
            names |= {
                module: f"{n} of the tracked ones" for n, module in enumerate(m for m in modules if m not in names)
            }
            width = max((module.num_features for module in modules), default=0)
            layers = {own: Layer(f"batch norm {names[own]}", tag_of(names[own]) % _TAGS, width) for own in modules}
            self._forwards = {module: partial(_forward, module, module.forward, layers[module]) for module in modules}
        return forwards_replaced(self._forwards)


def _forward(module: Any, forward: Any, layer: Layer, *args: Any, **kwargs: Any) -> Any:
    own = current_pass()
    if (not module.training and module.running_mean is not None) or own.mode == "evaluation":
        return forward(*args, **kwargs)
    if torch.compiler.is_compiling() and own.route is None:
        return _eagerly(module, forward, layer, *args, **kwargs)
    if own.route is None and (world.size() == 1 or own.is_local(layer.label)):
        return forward(*args, **kwargs)
    is_plain = getattr(forward, "__func__", None) is BatchNorm.forward and module.track_running_stats
    if is_plain and module.training and module.momentum is not None and args:
        return _plain_forward(module, layer, args[0])
    # The module's own forward runs, so a subclass keeps its activation, its reshaping and its momentum rule.
    with _Interception(layer):
        return forward(*args, **kwargs)


_eagerly = torch.compiler.disable(_forward)


def _plain_forward(module: Any, layer: Layer, x: Tensor) -> Tensor:
    """What torch's own does. Intercepting that would cost the host half as much again."""
    check_batch_norm_input(module, x)
    if (batches := module.num_batches_tracked) is not None:
        batches.add_(1)
    statistics = module.running_mean, module.running_var
    return global_batch_norm(layer, x, *statistics, module.weight, module.bias, True, module.momentum, module.eps)


class _Interception(TorchFunctionMode):
    def __init__(self, layer: Layer) -> None:
        self._layer = layer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm:
            return _intercepted(self._layer, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def _intercepted(
    layer: Layer,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    arguments = input, running_mean, running_var, weight, bias, training, momentum, eps
    return global_batch_norm(layer, *arguments) if training else F.batch_norm(*arguments)
