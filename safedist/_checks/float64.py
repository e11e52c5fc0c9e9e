"""Running a model in float64, so that two runs can differ only by a real fault."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from safedist._compat import is_sharded
from safedist._data.walking import map_tensors
from safedist._step.program import Program

_NARROW = (torch.float32, torch.float16, torch.bfloat16)
_TAKE_TENSORS_AS_THEY_ARE = ("__get__", "__set__", "view", "numpy", "__array__", "grad", "backward", "requires_grad_")


def widened(value: Any) -> Any:
    return map_tensors(lambda tensor: tensor.double() if tensor.dtype in _NARROW else tensor, value)


def in_float64(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def run(batch: Any) -> Any:
        with float64_by_default(), _ExactMode():
            return function(batch)

    return run


@contextmanager
def float64_by_default() -> Iterator[None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


class _ExactMode(TorchFunctionMode):
    """Reaches what `model.double()` cannot: `.float()`, and float32 constants."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name in ("float", "half", "bfloat16"):
            return args[0].double()
        if name in _TAKE_TENSORS_AS_THEY_ARE:
            return func(*args, **kwargs)
        # The target of an in-place operation must stay the tensor that it is.
        kept = int(name == "__setitem__" or (name.endswith("_") and not name.endswith("__")))
        args = (*args[:kept], *map(_widen_argument, args[kept:]))
        return func(*args, **{key: value if key == "out" else _widen_argument(value) for key, value in kwargs.items()})


def _widen_argument(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return torch.float64 if value in _NARROW else value
    if type(value) in (list, tuple):
        return type(value)(map(_widen_argument, value))
    return value.double() if isinstance(value, Tensor) and value.dtype in _NARROW else value


@contextmanager
def weights_in_float64(program: Program) -> Iterator[None]:
    """It works on copies, since a cast would replace the accumulators of the user's parameters."""
    slots = [
        (module, name, tensor)
        for _, module in program.named_modules()
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        if tensor.is_floating_point() and tensor.dtype != torch.float64 and not is_sharded(tensor)
    ]
    copies: dict[Tensor, Tensor] = {}
    try:
        for module, name, tensor in slots:
            if tensor not in copies:
                wide = tensor.detach().double()
                copies[tensor] = nn.Parameter(wide, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else wide
            setattr(module, name, copies[tensor])
        with program.strategy.gathering_in_float64():
            yield
    finally:
        for module, name, tensor in slots:
            setattr(module, name, tensor)
