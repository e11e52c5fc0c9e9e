"""What training has changed in a model that its `state_dict` does not hold."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from safedist._compat import HOOK_TABLES, buffers_of, gradient_hooks, is_sharded
from safedist._data.settings import is_setting
from safedist._runtime.fingerprints import fingerprint
from safedist._runtime.randomness import set_state, state_of
from safedist._runtime.reach import generators_among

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

    def arguments(self) -> dict[str, Any]:
        """The numbers and flags that the model's modules were built with. Texts are often paths or devices."""
        return {
            f"{path}.{name}".lstrip("."): value
            for (kind, path, name), value in self.begin().items()
            if kind == "setting" and not name.startswith("_") and type(value) in (bool, int, float) and value == value
        }

    def meet_saved_arguments(self, saved: dict[str, Any], *, keeps_saved: bool, has_same_ranks: bool) -> list[str]:
        """Returns a line for each that differs. An int may follow the number of ranks, as the size of a part does."""
        own, lines = self.arguments(), []
        for key, value in saved.items():
            if own.get(key, value) != value and (has_same_ranks or type(value) is not int):
                lines.append(f"  the model's {key}: the run has {value}, the program {own[key]}")
                if keeps_saved:
                    path, _, name = key.rpartition(".")
                    setattr(self._model.get_submodule(path), name, value)
                    self.begin()["setting", path, name] = value
        return lines

    def state_dict(self) -> list[Any]:
        start = self.begin()
        changed = {key: value for key, mark, value in self._survey() if key not in start or mark != start[key]}
        caching = {path for kind, path, _ in changed if kind == "object"}
        with_tensor = {key[1] for key in changed if key[0] == "tensor" and key not in start}
        hooked = [f"{path}." for kind, path, _ in changed if kind == "hooks"]

        def is_saved(key: _Key, value: Any) -> bool:
            """A count or a flag may describe a cache or a hook, which is not saved and has to be made again."""
            kind, path, _ = key
            if kind == "setting" and isinstance(value, bool):
                has_hooks = any(not path or own.startswith(f"{path}.") for own in hooked)
                if has_hooks or (key not in start and path not in with_tensor):
                    return False
            if kind == "setting" and not isinstance(value, float | np.floating):
                return path not in caching
            if kind in ("setting", "tensor"):
                return key in start or path not in caching
            return kind == "buffer" or (key in start and kind not in ("object", "hooks"))

        return [(key, start.get(key), value) for key, value in changed.items() if is_saved(key, value)]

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
            elif type(value) is list and type(getattr(module, name, None)) is list:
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
        """Yields each thing, with a mark that changes when it does, and its value."""
        for path, module in self._model.named_modules():
            yield ("mode", path, "training"), module.training, module.training
            if hooks := _count_hooks(module):
                yield ("hooks", path, ""), hooks, None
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
                if name in ("training", "forward", *HOOK_TABLES) or (isinstance(value, Tensor) and value.requires_grad):
                    continue
                if is_setting(value):
                    # One kind for all types, since a rate of 0 may become 0.5.
                    yield ("setting", path, name), copy.copy(value), copy.copy(value)
                elif isinstance(value, Tensor) and not is_sharded(value):
                    yield ("tensor", path, name), _mark(value, by_value=True), value
                elif generators_among([value]):
                    yield ("generator", path, name), fingerprint(state_of(value)), state_of(value)
                else:
                    yield ("object", path, name), id(value), None


def _count_hooks(module: nn.Module) -> int:
    """Counts those of the program and its libraries, on the module and its own parameters."""
    tables = [table for name in HOOK_TABLES if isinstance(table := vars(module).get(name), dict)]
    tables += [table for parameter in module.parameters(recurse=False) for table in gradient_hooks(parameter)]
    hooks = [getattr(hook, "func", hook) for table in tables for hook in table.values() if callable(hook)]
    return sum(
        not str(getattr(hook, "__module__", "")).startswith(("safedist._", "torch.distributed")) for hook in hooks
    )


def _mark(tensor: Tensor, by_value: bool) -> str:
    return f"{list(tensor.shape)} {fingerprint(tensor) if by_value and not tensor.is_meta else ''}"


def _is_like(present: Any, value: Tensor | None) -> bool:
    is_dense = isinstance(present, Tensor) and present.layout == torch.strided and present.is_contiguous()
    return is_dense and value is not None and (present.shape, present.dtype) == (value.shape, value.dtype)
