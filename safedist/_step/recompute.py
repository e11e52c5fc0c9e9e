"""Recomputing the activations of some modules in backward, with no change to their code."""

import random
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from safedist._compat import Inventory, copy_all, forwards_replaced
from safedist._runtime.holdings import Holdings, reachable


def recomputing(modules: Sequence[nn.Module]) -> AbstractContextManager[None]:
    return forwards_replaced({module: partial(_checkpointed, module, module.forward) for module in modules})


@torch.compiler.disable
def _checkpointed(module: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    replay = _Replay(module, (args, kwargs))
    return checkpoint(
        partial(forward, **kwargs), *args, use_reentrant=False, context_fn=lambda: (nullcontext(), replay)
    )


class _Replay:
    """Shows a replay what the first pass found, and drops what it changes: statistics must move once.

    torch does this for its own random streams. An argument may change too, as a cache of keys and values does.
    """

    def __init__(self, module: nn.Module, arguments: Any) -> None:
        self._slots = [(owner, name) for owner, name, _ in Inventory(module).buffers]
        self._buffers = _copies([owner[name] for owner, name in self._slots])
        self._arguments = [
            value for value in reachable(arguments, _is_not_module) if not isinstance(value, torch.Tensor)
        ]
        self._first = Holdings(self._arguments), np.random.get_state(), random.getstate()

    def __enter__(self) -> None:
        present = [owner[name] for owner, name in self._slots]
        self._later = present, (Holdings(self._arguments), np.random.get_state(), random.getstate())
        self._put(_copies(self._buffers), self._first)

    def __exit__(self, *_: Any) -> None:
        self._put(*self._later)
        del self._later

    def _put(self, buffers: list[torch.Tensor], rest: Any) -> None:
        for (owner, name), buffer in zip(self._slots, buffers, strict=True):
            owner[name] = buffer
        holdings, numpy_state, python_state = rest
        holdings.restore()
        np.random.set_state(numpy_state)
        random.setstate(python_state)


def _is_not_module(value: Any) -> bool:
    return not isinstance(value, nn.Module)


@torch.no_grad()
def _copies(buffers: list[torch.Tensor]) -> list[torch.Tensor]:
    if not buffers or any(buffer.layout != torch.strided for buffer in buffers):
        return [buffer.clone() for buffer in buffers]
    copies = [torch.empty_like(buffer) for buffer in buffers]
    copy_all(copies, buffers)
    return copies
