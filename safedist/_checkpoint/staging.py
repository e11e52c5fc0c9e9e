"""Copying live state to host memory, so that training can go on while it is written."""

import copy
from collections import Counter, OrderedDict, defaultdict
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

_ARRAY, _PATH = "safedist.ndarray", "safedist.path"


class Staging:
    """Keeps its tensors from one checkpoint to the next: touching fresh pages costs more than the copy."""

    def __init__(self) -> None:
        self._tensors: dict[tuple[Any, ...], Tensor] = {}

    def copy(self, value: Any, *path: Any, contiguous: bool = False) -> Any:
        if isinstance(value, Tensor):
            return self._copy_tensor(value.detach(), path, contiguous)
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, np.ndarray):
            return {_ARRAY: value.tolist(), "dtype": value.dtype.str, "shape": value.shape}
        if isinstance(value, PurePath):
            return {_PATH: str(value)}
        if type(value) in (dict, OrderedDict, Counter, defaultdict):
            items = {key: self.copy(item, *path, key, contiguous=contiguous) for key, item in value.items()}
            return items if isinstance(value, defaultdict) else type(value)(items)
        if type(value) in (list, tuple):
            return type(value)(self.copy(item, *path, index) for index, item in enumerate(value))
        return copy.deepcopy(value)

    def _copy_tensor(self, tensor: Tensor, path: tuple[Any, ...], contiguous: bool) -> Tensor:
        if tensor.layout != torch.strided:
            return tensor.to("cpu", copy=True)
        # An optimizer's state keeps its strides: fused kernels assume those of the parameter.
        layout = torch.contiguous_format if contiguous else torch.preserve_format
        kept = self._tensors.get(path)
        if kept is None or (kept.shape, kept.dtype) != (tensor.shape, tensor.dtype):
            kept = self._tensors[path] = torch.empty_like(tensor, device="cpu", memory_format=layout)
        return kept.copy_(tensor)


def revive(value: Any) -> Any:
    """Turns the stand-ins for arrays and paths back into them."""
    if isinstance(value, dict):
        if _ARRAY in value:
            return np.array(value[_ARRAY], dtype=value["dtype"]).reshape(value["shape"])
        if _PATH in value:
            return Path(value[_PATH])
        return type(value)({key: revive(item) for key, item in value.items()})
    return type(value)(map(revive, value)) if type(value) in (list, tuple) else value
