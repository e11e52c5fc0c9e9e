"""A metric's result as flat, named numbers."""

from collections.abc import Iterator, Mapping
from itertools import islice
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from safedist.errors import SafedistError

MOST_SCORES = 100_000


def flatten(name: str, result: Any, *, bare_keys: bool) -> dict[str, float]:
    """A mapping gives `name/key`, or just `key` if bare, and a vector `name/0`, `name/1`."""
    path = () if bare_keys and isinstance(result, Mapping) else (name,)
    scores = dict(islice(_numbers(path, result), MOST_SCORES + 1))
    if len(scores) > MOST_SCORES:
        raise SafedistError(f"it gives more than {MOST_SCORES:,} numbers. Sum them up in compute().")
    return scores


def _numbers(path: tuple[str, ...], value: Any) -> Iterator[tuple[str, float]]:
    if isinstance(value, Tensor | np.ndarray):
        value = value.tolist() if value.ndim < 2 else list(value)
    elif isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _numbers((*path, str(key)), item)
    elif isinstance(value, Real):
        yield "/".join(path), float(value)
    else:
        raise SafedistError(
            f"compute() gave a {type(value).__name__} for {'/'.join(path)!r}. "
            "Return a number, a tensor, or a mapping of those."
        )
