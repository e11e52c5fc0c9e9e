"""What training has changed in a model that its `state_dict` does not hold."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from safedist._compat import buffers_of
from safedist._runtime.fingerprints import fingerprint
from safedist._runtime.holdings import generators_among, set_state, state_of

_SCALARS = (bool, int, float, str, type(None))
_LONGEST_SETTING = 1000
_Key = tuple[str, str, str]
"""The kind of thing, its module's name, and its own."""


class ModelChanges:
    """Frozen layers, modes, settings such as a dropout rate, generators, and tensors that the weights leave out.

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
            or (key in start and key[0] != "object" and not (key[1] in caching and _may_describe_cache(key, value)))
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
            elif kind == "generator":
                set_state(getattr(module, name), value)
            elif type(value) is list and type(getattr(module, name)) is list:
                getattr(module, name)[:] = value
            elif kind == "buffer" and hasattr(module, name) and is_lazy(getattr(module, name)):
                # The weights give it its shape.
                continue
            elif kind in ("buffer", "tensor") and _is_like(getattr(module, name, None), value):
                getattr(module, name).detach().copy_(value)
            elif kind == "buffer" and name not in buffers_of(module)[0]:
                module.register_buffer(name, value, persistent=False)
            else:
                setattr(module, name, value)

    def _survey(self) -> Iterator[tuple[_Key, Any, Any]]:
        """Each thing, with a mark that changes when it does, and its value."""
        for path, module in self._model.named_modules():
            yield ("mode", path, "training"), module.training, module.training
            for name, parameter in module.named_parameters(recurse=False):
                yield ("trained", path, name), parameter.requires_grad, parameter.requires_grad
            buffers, unsaved = buffers_of(module)
            for name, buffer in buffers.items():
                if buffer is None:
                    yield ("buffer", path, name), None, None
                elif not is_lazy(buffer):
                    # The weights hold a saved buffer's values, but fit only a buffer of their shape.
                    yield ("buffer", path, name), _mark(buffer, by_value=name in unsaved), buffer
            for name, value in vars(module).items():
                if name in ("training", "forward") or (isinstance(value, Tensor) and value.requires_grad):
                    continue
                if _is_setting(value):
                    # One kind for all types, since a rate of 0 may become 0.5.
                    yield ("setting", path, name), copy.copy(value), copy.copy(value)
                elif isinstance(value, Tensor):
                    yield ("tensor", path, name), _mark(value, by_value=True), value
                elif generators_among([value]):
                    yield ("generator", path, name), fingerprint(state_of(value)), state_of(value)
                else:
                    yield ("object", path, name), id(value), None


def _is_setting(value: Any) -> bool:
    if type(value) in (list, tuple):
        return len(value) <= _LONGEST_SETTING and all(type(item) in _SCALARS for item in value)
    return type(value) in _SCALARS or isinstance(value, np.floating | np.integer)


def _may_describe_cache(key: _Key, value: Any) -> bool:
    return key[0] == "setting" and not isinstance(value, float | np.floating)


def _mark(tensor: Tensor, by_value: bool) -> str:
    return f"{list(tensor.shape)} {fingerprint(tensor) if by_value and not tensor.is_meta else ''}"


def _is_like(present: Any, value: Tensor | None) -> bool:
    is_dense = isinstance(present, Tensor) and present.layout == torch.strided and present.is_contiguous()
    return is_dense and value is not None and (present.shape, present.dtype) == (value.shape, value.dtype)
