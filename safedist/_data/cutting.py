"""Cutting a finished batch into pieces."""

import copy
import dataclasses
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from torch import Tensor

from safedist._data.parts import Part, sequence_like, with_items
from safedist.errors import SafedistError


def piece_rows(samples: int, most: int | None) -> list[slice]:
    """Of nearly equal sizes. A placeholder is one piece with none."""
    number = max(-(-samples // most), 1) if most else 1
    return [slice(start, stop) for start, stop in pairwise(samples * index // number for index in range(number + 1))]


def cut_out(part: Part, rows: slice, has_fields_only: bool) -> Part:
    """`has_fields_only` says that no list holds a tensor for each sample, as after the default collate function."""
    batch = _Cutter(part.samples, rows, has_fields_only).cut(part.batch, "batch")
    return part._replace(batch=batch, samples=rows.stop - rows.start, origin=None)


@dataclasses.dataclass
class _Cutter:
    samples: int
    rows: slice
    has_fields_only: bool

    def cut(self, value: Any, name: str) -> Any:
        if isinstance(value, Tensor | np.ndarray):
            if getattr(value, "grad_fn", None):
                raise _refusal(f"{name} comes from a graph that train_step has built", "Compute it inside the loss")
            if value.ndim and len(value) != self.samples:
                fault = f"{name} has {len(value)} rows, and this rank's part has {self.samples} samples"
                raise _refusal(fault, "Give each tensor one row for each sample, and keep ragged data in a list")
            return value[self.rows] if value.ndim else value
        if isinstance(value, Mapping):
            return with_items(value, {key: self.cut(item, f"{name}[{key!r}]") for key, item in value.items()})
        if isinstance(value, list | tuple):
            return self._cut_sequence(value, name)
        if dataclasses.is_dataclass(value) or type(value).__name__ == "SimpleNamespace":
            piece = copy.copy(value)
            for field in vars(value) if hasattr(value, "__dict__") else value.__slots__:
                object.__setattr__(piece, field, self.cut(getattr(value, field), f"{name}.{field}"))
            return piece
        if not isinstance(value, str | bytes | int | float | None) and hasattr(value, "__dict__"):
            raise _refusal(f"{name} is a {type(value).__name__}", "Give tensors, in lists, mappings or dataclasses")
        return value

    def _cut_sequence(self, value: Any, name: str) -> Any:
        may_be_samples = len(value) == self.samples and not hasattr(value, "_fields")
        is_plain = not any(isinstance(item, Tensor | np.ndarray | Mapping | list | tuple) for item in value)
        if may_be_samples and (is_plain or (not self.has_fields_only and (name != "batch" or _are_records(value)))):
            return value[self.rows]
        try:
            fields = [self.cut(item, f"{name}[{index}]") for index, item in enumerate(value)]
        except SafedistError:
            if not may_be_samples:
                raise
            return value[self.rows]
        return sequence_like(value, fields)


def _are_records(items: Any) -> bool:
    """As in `[(image, mask), ...]`. A field's members would all be of one kind."""
    if not all(isinstance(item, list | tuple) for item in items):
        return False
    outlines = {tuple((type(member), getattr(member, "ndim", None)) for member in item) for item in items}
    return len(outlines) == 1 and len(set(outlines.pop())) > 1


def _refusal(fault: str, cure: str) -> SafedistError:
    return SafedistError(f"micro_batch_size cannot cut this batch into pieces: {fault}.\n{cure}, or use recompute.")
