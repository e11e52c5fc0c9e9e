"""State as the values that `torch.load(weights_only=True)` accepts, and back."""

import io
import pickle
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from safedist._compat import is_sharded
from safedist._wording import listing
from safedist.errors import SafedistError

_ARRAY, _PATH, _ON_DEVICE = "safedist.ndarray", "safedist.path", "safedist.on_device"
STORED = "safedist.stored"


@dataclass
class Stored(ABC):
    """A tensor that is still on the disk, where a rank can read only the rows that it needs."""

    shape: torch.Size
    dtype: torch.dtype

    @abstractmethod
    def copy_to(self, target: Tensor) -> Tensor: ...


def mapped(value: Any, function: Callable[[Any, tuple[Any, ...]], Any], path: tuple[Any, ...] = ()) -> Any:
    """With `function(item, path)` for each item that is not a container."""
    if isinstance(value, dict) and STORED not in value:
        steps = ((key, item, path if key == _ON_DEVICE else (*path, key)) for key, item in value.items())
        return type(value)({key: mapped(item, function, inner) for key, item, inner in steps})
    if type(value) in (list, tuple):
        return type(value)(mapped(item, function, (*path, index)) for index, item in enumerate(value))
    return function(value, path)


def fetched(state: Any, like: Tensor | None = None) -> Any:
    """With every tensor in memory. If `like` is sharded, so is each that has its shape."""

    def fetch(value: Any, _: Any) -> Any:
        if not isinstance(value, Stored | Tensor):
            return value
        if like is not None and is_sharded(like) and value.shape == like.shape:
            target = torch.empty_like(like, dtype=value.dtype)
            return value.copy_to(target) if isinstance(value, Stored) else target.copy_(value)
        if isinstance(value, Stored):
            return value.copy_to(torch.empty(value.shape, dtype=value.dtype, device="cpu"))
        return value

    return mapped(state, fetch)


def saveable(state: Any, name: str) -> Any:
    """The state with stand-ins for arrays, paths and devices. Tensors are not copied."""
    faults: list[str] = []

    def convert(value: Any, key: str) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, Tensor):
            return value.detach() if value.is_cpu else {_ON_DEVICE: value.detach()}
        if isinstance(value, np.generic):
            return convert(value.item(), key)
        if isinstance(value, np.ndarray):
            is_raw = not value.dtype.hasobject
            items = (
                torch.from_numpy(np.asarray(value).flatten().view(np.uint8)) if is_raw else convert(value.tolist(), key)
            )
            return {_ARRAY: items, "dtype": np.lib.format.dtype_to_descr(value.dtype), "shape": value.shape}
        if isinstance(value, PurePath):
            return {_PATH: str(value)}
        if type(value) in (dict, OrderedDict, Counter, defaultdict):
            named = {convert_key(inner, key): convert(item, f"{key}[{inner!r}]") for inner, item in value.items()}
            return named if isinstance(value, defaultdict) else type(value)(named)
        if type(value) in (list, tuple):
            return type(value)(convert(item, f"{key}[{index}]") for index, item in enumerate(value))
        return through_a_file(value, key)

    def convert_key(value: Any, owner: str) -> Any:
        value = value.item() if isinstance(value, np.generic) else value
        return value if type(value) in (int, str) else through_a_file(value, f"a key of {owner}")

    def through_a_file(value: Any, key: str) -> Any:
        try:
            torch.save(value, file := io.BytesIO())
            return torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        except (AttributeError, TypeError, RuntimeError, pickle.PickleError):
            faults.append(f"{key} (a {type(value).__name__})")
            return None

    converted = convert(state, name)
    if faults:
        raise SafedistError(
            f"{listing(faults)} cannot be saved in a form that torch.load(weights_only=True) accepts.\n"
            "Keep the state to tensors, arrays, numbers, text, paths, lists and dicts."
        )
    return converted


def revive(value: Any, device: torch.device) -> Any:
    if isinstance(value, dict):
        if _ARRAY in value:
            items, dtype = revive(value[_ARRAY], device), np.lib.format.descr_to_dtype(value["dtype"])
            array = np.frombuffer(items.numpy(), dtype).copy() if isinstance(items, Tensor) else np.array(items, dtype)
            return array.reshape(value["shape"])
        if _PATH in value:
            return Path(value[_PATH])
        if _ON_DEVICE in value:
            return value[_ON_DEVICE].to(device)
        return type(value)({key: revive(item, device) for key, item in value.items()})
    return type(value)(revive(item, device) for item in value) if type(value) in (list, tuple) else value


class Staging:
    """Copies tensors to host memory, which it keeps: touching fresh pages costs more than the copy."""

    def __init__(self) -> None:
        self._tensors: dict[tuple[Any, ...], Tensor] = {}

    def copy(self, value: Any, *path: Any, contiguous: bool = False) -> Any:
        if isinstance(value, dict):
            return type(value)({key: self.copy(item, *path, key, contiguous=contiguous) for key, item in value.items()})
        if type(value) in (list, tuple):
            return type(value)(self.copy(item, *path, index) for index, item in enumerate(value))
        if not isinstance(value, Tensor):
            return value
        if value.layout != torch.strided or value.is_quantized:
            return value.to("cpu", copy=True)
        kept = self._tensors.get(path)
        if kept is None or (kept.shape, kept.dtype) != (value.shape, value.dtype):
            layout = torch.contiguous_format if contiguous else torch.preserve_format
            kept = self._tensors[path] = torch.empty_like(value, device="cpu", memory_format=layout)
        return kept.copy_(value.detach())
