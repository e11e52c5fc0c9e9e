"""Giving the user's batch-norm modules the statistics of the global batch, without replacing them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from safedist._compat import Inventory, forwards_replaced
from safedist._parallel.forward_pass import current_pass
from safedist._parallel.normalisation import Layer, global_batch_norm
from safedist._runtime import world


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
            self._forwards = {
                module: partial(_forward, module, module.forward, Layer(f"batch norm {names[module]}", width))
                for module in modules
            }
        return forwards_replaced(self._forwards)


def _forward(module: Any, forward: Callable[..., Any], layer: Layer, *args: Any, **kwargs: Any) -> Any:
    if not module.training and module.running_mean is not None:
        return forward(*args, **kwargs)
    return _intercepted(forward, layer, args, kwargs)


@torch.compiler.disable
def _intercepted(forward: Callable[..., Any], layer: Layer, args: Any, kwargs: Any) -> Any:
    if current_pass().mode == "evaluation" or world.size() == 1:
        return forward(*args, **kwargs)
    # The module's own forward runs, so a subclass keeps its activation, its reshaping and its momentum rule.
    with _Interception(layer):
        return forward(*args, **kwargs)


class _Interception(TorchFunctionMode):
    def __init__(self, layer: Layer) -> None:
        self._layer = layer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm and kwargs["training"]:
            return global_batch_norm(self._layer, *args, **kwargs)
        return func(*args, **(kwargs or {}))
