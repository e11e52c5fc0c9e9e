"""Cutting some samples out of a finished batch, and joining finished batches."""

from collections import UserDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from safedist._data.layout import Layout
from safedist._data.parts import Part
from safedist._data.walking import count_samples, is_collection, members_of, with_members
from safedist._runtime.fingerprints import fingerprint
from safedist._runtime.reach import reachable
from safedist.errors import SafedistError


def micro_batch_rows(samples: int, most: int | None) -> list[slice]:
    """Returns slices of nearly equal sizes. A placeholder is one micro-batch with no samples."""
    number = max(-(-samples // most), 1) if most else 1
    return [slice(start, stop) for start, stop in pairwise(samples * index // number for index in range(number + 1))]


def cut_out(part: Part, rows: slice) -> Part:
    """Returns a micro-batch of the part."""
    try:
        batch = _Cutter(part.samples, rows, part.layout).cut(part.batch, "batch")
    except _CannotCutError as error:
        fault, cure = error.args
        raise SafedistError(f"micro_batch_size cannot cut this batch: {fault}.\n{cure}, or use recompute.") from None
    return part._replace(batch=batch, samples=rows.stop - rows.start, origin=None)


def take_samples(batch: Any, rows: range, total: int) -> Any:
    """Returns a rank's samples of a ready-made batch."""
    try:
        return _Cutter(total, slice(rows.start, rows.stop), is_ready_made=True).cut(batch, "batch")
    except _CannotCutError as error:
        raise SafedistError(
            f"cannot split a ready-made batch between ranks: {error.args[0]}.\n"
            "Give the trainer a DataLoader with a batch_size or a batch_sampler, so that it can split the samples."
        ) from None


class _CannotCutError(Exception):
    """Its arguments are the fault and the cure."""


@dataclass
class _Cutter:
    samples: int
    rows: slice
    layout: Layout | None = None
    is_ready_made: bool = False

    def cut(self, value: Any, path: str) -> Any:
        if isinstance(value, Tensor | np.ndarray):
            if getattr(value, "grad_fn", None) and not self.is_ready_made:
                raise _CannotCutError(
                    f"{path} comes from a graph that train_step has built", "Compute it inside the loss"
                )
            if value.ndim and len(value) != self.samples:
                raise self._wrong_length(value, path)
            return value[self.rows] if value.ndim else value
        if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
            return self._cut_list(value, path)
        if isinstance(value, Mapping) and not isinstance(value, dict | UserDict):
            # Its attributes may describe the whole batch, as a TensorDict's do.
            return _mapping_like(value, {key: self.cut(item, f"{path}[{key!r}]") for key, item in value.items()})
        if is_collection(value):
            return self._cut_members(value, path)
        if any(map(self._may_hold_samples, reachable(members_of(value).values()))):
            raise _CannotCutError(
                f"{path} is a {type(value).__name__}", "Give tensors, in lists, mappings or dataclasses"
            )
        return value

    def _cut_members(self, value: Any, path: str) -> Any:
        """The result is new even if it holds no tensor, since a loss may take things out of its batch."""
        return with_members(value, [self.cut(member, path + step) for step, member in members_of(value).items()])

    def _cut_list(self, items: Any, path: str) -> Any:
        has_tensors = count_samples(items) is not None
        if len(items) != self.samples:
            if self.is_ready_made and not has_tensors:
                raise self._wrong_length(items, path)
            return self._cut_members(items, path)
        holds_samples = self.layout.holds_samples(path, items) if self.layout else None
        if holds_samples or (holds_samples is None and not has_tensors):
            return items[self.rows]
        try:
            fields = self._cut_members(items, path)
        except _CannotCutError:
            if holds_samples is False:
                raise
            return items[self.rows]
        # Without a layout, the samples were counted by the rows of the first tensor, so a list of tensors is fields.
        if self.layout and holds_samples is None and path != "batch":
            raise _CannotCutError(
                f"{path} is a list of {self.samples} items with {self.samples} rows each, so its items may be the "
                "samples, or fields of them",
                "Stack it into one tensor with the samples first",
            )
        return fields

    def _may_hold_samples(self, value: Any) -> bool:
        return isinstance(value, Tensor | np.ndarray) or (
            isinstance(value, list | tuple) and len(value) == self.samples
        )

    def _wrong_length(self, value: Any, path: str) -> _CannotCutError:
        whole = "the batch" if self.is_ready_made else "this rank's part"
        return _CannotCutError(
            f"{path} has {len(value)} rows, and {whole} has {self.samples} samples",
            "Give each tensor one row for each sample, and keep ragged data in a list",
        )


def _mapping_like(mapping: Any, items: dict[Any, Any]) -> Any:
    try:
        return type(mapping)(items)
    except TypeError:
        return items


def join(batches: Sequence[Any], sizes: Sequence[int]) -> Any:
    """Returns finished batches as one. Raises ValueError unless each field plainly has a row for each sample."""
    first = batches[0]
    if isinstance(first, Tensor | np.ndarray) and first.ndim:
        if [getattr(batch, "shape", None) for batch in batches] != [(size, *first.shape[1:]) for size in sizes]:
            raise ValueError("its tensors do not have one row of one shape for each sample")
        return torch.cat(list(batches)) if isinstance(first, Tensor) else np.concatenate(batches)
    is_list = isinstance(first, list | tuple) and list(map(len, batches)) == list(sizes)
    if is_list and count_samples(first) is None:
        return type(first)(item for batch in batches for item in batch)
    members = list(map(members_of, batches))
    if not members[0]:
        if len(set(map(fingerprint, batches))) > 1:
            raise ValueError(f"it holds a {type(first).__name__} that differs between the ranks")
        return first
    try:
        if any(own.keys() != members[0].keys() for own in members):
            raise ValueError("it has other fields on other ranks")
        return with_members(first, [join([own[step] for own in members], sizes) for step in members[0]])
    except ValueError:
        if not is_list:
            raise
        return type(first)(item for batch in batches for item in batch)
