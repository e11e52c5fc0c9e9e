"""What training has changed in a model that its `state_dict` does not hold."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from safedist._compat import buffers_of
from safedist._runtime.fingerprints import fingerprint

_NUMBERS = (bool, int, float)
_Key = tuple[str, str, str]
"""The kind of thing, its module's name, and its own."""


class ModelChanges:
    """Frozen layers, modes, numbers such as a dropout rate, and tensors that are not saved with the weights.

    A change comes back only where the program still has the value that the run began with.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._start: dict[_Key, Any] | None = None

    def begin(self) -> dict[_Key, Any]:
        if self._start is None:
            self._start = {key: mark for key, mark, _ in self._survey()}
        return self._start

    def state_dict(self) -> list[Any]:
        start, found = self.begin(), list(self._survey())
        changed = [(key, value) for key, mark, value in found if mark != start.get(key)]
        # A count or a flag may describe a cache that is not saved.
        caching = {key[1] for key, _ in changed if key[0] == "object" or (key[0] == "tensor" and key not in start)}
        return [
            (key, start.get(key), value)
            for key, value in changed
            if key[0] == "buffer"
            or (key in start and key[0] != "object" and not (key[0] == "count" and key[1] in caching))
        ]

    def load_state_dict(self, state: list[Any] | None) -> None:
        start, modules = self.begin(), dict(self._model.named_modules())
        for key, began_with, value in state or ():
            kind, path, name = key
            if path not in modules or start.get(key) != began_with:
                continue
            module = modules[path]
            if kind == "trained":
                module.get_parameter(name).requires_grad_(value)
            elif kind in ("buffer", "tensor") and _is_like(getattr(module, name, None), value):
                getattr(module, name).detach().copy_(value)
            elif kind == "buffer" and name not in buffers_of(module)[0]:
                module.register_buffer(name, value, persistent=False)
            else:
                setattr(module, name, value)

    def _survey(self) -> Iterator[tuple[_Key, Any, Any]]:
        """Each thing, with a mark that changes when it does, and its value."""
        for path, module in self._model.named_modules():
            yield ("number", path, "training"), module.training, module.training
            for name, parameter in module.named_parameters(recurse=False):
                yield ("trained", path, name), parameter.requires_grad, parameter.requires_grad
            buffers, unsaved = buffers_of(module)
            for name, buffer in buffers.items():
                if buffer is not None and not is_lazy(buffer):
                    # The weights hold a saved buffer's values, but fit only a buffer of their shape.
                    yield ("buffer", path, name), _mark(buffer, by_value=name in unsaved), buffer
            for name, value in vars(module).items():
                if type(value) in _NUMBERS and name != "training":
                    yield ("number" if type(value) is float else "count", path, name), value, value
                elif isinstance(value, Tensor) and not value.requires_grad:
                    yield ("tensor", path, name), _mark(value, by_value=True), value
                elif name not in ("training", "forward"):
                    yield ("object", path, name), id(value), None


def _mark(tensor: Tensor, by_value: bool) -> str:
    return f"{list(tensor.shape)} {fingerprint(tensor) if by_value and not tensor.is_meta else ''}"


def _is_like(present: Any, value: Tensor) -> bool:
    is_dense = isinstance(present, Tensor) and present.layout == torch.strided and present.is_contiguous()
    return is_dense and (present.shape, present.dtype) == (value.shape, value.dtype)
