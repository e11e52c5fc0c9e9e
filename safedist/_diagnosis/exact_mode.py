"""Running a model in float64 and without dropout, so that two runs can differ only by a real fault."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from safedist._compat import tree_map_only

_NARROW = (torch.float32, torch.float16, torch.bfloat16)
_DROPOUT_RATES = ("p", "drop_prob", "dropout")
_TAKE_TENSORS_AS_THEY_ARE = ("__get__", "__set__", "view", "numpy", "__array__")


def widen(value: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.double() if tensor.dtype in _NARROW else tensor, value)


def switch_dropout_off(model: nn.Module) -> None:
    for module in model.modules():
        kinds = " ".join(kind.__name__ for kind in type(module).__mro__)
        if any(word in kinds for word in ("Drop", "StochasticDepth", "MultiheadAttention", "RNNBase")):
            for name in _DROPOUT_RATES:
                if isinstance(vars(module).get(name), float):
                    setattr(module, name, 0.0)


@contextmanager
def float64_by_default() -> Iterator[None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


class ExactMode(TorchFunctionMode):
    """Reaches what `model.double()` cannot: `.float()`, float32 constants, and dropout called as a function."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name in ("float", "half", "bfloat16"):
            return args[0].double()
        if name in _TAKE_TENSORS_AS_THEY_ARE:
            return func(*args, **kwargs)
        if "dropout" in name and "p" in kwargs:
            kwargs["p"] = 0.0
        elif name == "scaled_dot_product_attention":
            args = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args
            kwargs.pop("dropout_p", None)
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
