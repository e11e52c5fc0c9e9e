"""Having a global batch again, to cut it in another way, without touching the loader that gave it."""

import copy
from collections.abc import Callable
from multiprocessing.sharedctypes import Synchronized
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from safedist._runtime.communication import bytes_of
from safedist._runtime.fingerprints import fingerprint
from safedist._runtime.reach import LONGEST_TO_OPEN, reachable

_LARGEST_ARRAY_TO_COPY = 2**28


class Reloaded(NamedTuple):
    """Some consecutive samples of a global batch."""

    cut: Callable[[range], Any]
    """Makes a batch of those at these places."""
    samples: list[Any]
    has_drawn: bool = False
    """Whether the dataset drew from a generator of its own, so that its samples are not the same twice."""
    repeats_draws: bool = False
    """Whether ranks whose generators are alike would then make the same draws, each for its own samples."""


def on_a_copy(dataset: Any, use: Callable[[Any], Any]) -> Any:
    """A dataset that writes to its arrays, as a cache does, fails on a copy that shares them."""
    try:
        return use(copy_of(dataset))
    except Exception:
        return use(copy_of(dataset, _LARGEST_ARRAY_TO_COPY))


def copy_of(dataset: Any, largest_array: int = -1) -> Any:
    """Returns a copy that shares only the data. A dataset that holds a file or a lock has to serve itself."""
    shared: dict[int, Any] = {}
    for value in reachable([dataset]):
        if isinstance(value, Tensor | Synchronized):
            shared[id(value)] = value
        elif isinstance(value, np.ndarray) and value.nbytes > largest_array:
            shared[id(value)] = value.view()
            shared[id(value)].flags.writeable = False
        elif type(value) in (list, dict) and len(value) > LONGEST_TO_OPEN:
            shared[id(value)] = (_LazilyCopiedList if type(value) is list else _LazilyCopiedDict)(value)
    try:
        return copy.deepcopy(dataset, shared)
    except Exception:
        return dataset


class _LazilyCopiedList(list[Any]):
    def __getitem__(self, index: Any) -> Any:
        return copy.deepcopy(super().__getitem__(index))


class _LazilyCopiedDict(dict[Any, Any]):
    def __getitem__(self, key: Any) -> Any:
        return copy.deepcopy(super().__getitem__(key))


def digest_of(samples: Any) -> int:
    """Of the numbers and texts in them, also inside objects of any class."""
    found = list(reachable([samples], lambda value: not isinstance(value, torch.utils.data.Dataset)))
    containers = [list(v.values() if isinstance(v, dict) else v) for v in found if isinstance(v, dict | list | tuple)]
    numbers = [item for items in containers for item in items if isinstance(item, int | float | np.generic)]
    arrays = [_as_bytes(value) for value in found if isinstance(value, Tensor | np.ndarray)]
    return fingerprint([numbers, arrays])


def _as_bytes(value: Any) -> Any:
    """A sample's tensors are many and small, and a checksum of an array is then the quicker."""
    is_plain = type(value) is Tensor and value.is_cpu and value.layout == torch.strided and not value.is_quantized
    return bytes_of(value.detach().resolve_conj()).numpy() if is_plain else value
