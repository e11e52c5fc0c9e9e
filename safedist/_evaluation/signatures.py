"""Telling whether a value that a metric keeps has changed, or differs between ranks."""

from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
from torch import Tensor

from safedist._runtime.fingerprints import fingerprint


def signature(value: Any) -> int:
    if isinstance(value, Mapping):
        value = list(value.items())
    return fingerprint([value, _size(value)])


def _size(value: Any) -> int:
    return len(value) if isinstance(value, Sized) and not isinstance(value, Tensor | np.ndarray | type) else 0


def is_blank(value: Any) -> bool:
    """Whether it is how a count or a collection starts."""
    if isinstance(value, Tensor | np.ndarray):
        return not value.any()
    if type(value) in (int, float):
        return value == 0
    return isinstance(value, Sized) and not isinstance(value, str | tuple | type) and not len(value)


def fields(name: str, value: Any) -> dict[str, Any]:
    """What a helper object holds, by its path. Its collections may be huge, so they stand for their lengths."""
    if callable(value) or isinstance(value, Tensor):
        return {}
    return {f"{name}.{key}": _size(field) or field for key, field in getattr(value, "__dict__", {}).items()}
