"""Bringing together what a function returned for each batch, in the dataset's order."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, RandomSampler

from safedist._data.parts import sequence_like
from safedist._runtime.communication import can_travel, gather_objects
from safedist.errors import SafedistError


def in_order(loader: Any) -> Any:
    """The loader, but with no shuffle and no dropped batch. A sampler of the user's stays."""
    if type(loader) is not DataLoader or loader.batch_size is None:
        return loader
    is_shuffled = type(loader.sampler) is RandomSampler
    if not (is_shuffled or loader.drop_last):
        return loader
    names = "num_workers collate_fn pin_memory timeout worker_init_fn multiprocessing_context prefetch_factor"
    sampler = None if is_shuffled or isinstance(loader.dataset, IterableDataset) else loader.sampler
    options = {name: getattr(loader, name) for name in names.split()}
    return DataLoader(loader.dataset, loader.batch_size, sampler=sampler, **options)


def on_cpu(value: Any) -> Any:
    """A copy, since the function may use its tensors again."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, Mapping):
        return {key: on_cpu(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return sequence_like(value, list(map(on_cpu, value)))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.replace(value, **on_cpu(_fields(value)))
    return value.copy() if isinstance(value, np.ndarray) else value


def gather_in_order(results: list[tuple[int, Any]]) -> Any:
    """Each result comes with the number of its batch."""
    if not all(gather_objects("the collected results", can_travel(results))):
        raise SafedistError("collect cannot send the function's result to the other ranks. Return tensors and values.")
    everyones = [result for own in gather_objects("the collected results", results) for result in own]
    if not everyones:
        raise SafedistError("collect was given a loader with no batches. Check that its dataset is not empty.")
    # The sort is stable, so the ranks and their micro-batches stay in order.
    return _join([value for _, value in sorted(everyones, key=lambda result: result[0])], "the result")


def _join(values: Sequence[Any], name: str) -> Any:
    first = values[0]

    def refuse(fault: str, cure: str) -> SafedistError:
        return SafedistError(f"collect cannot join {name}: {fault}.\n{cure}.")

    if len(kinds := {type(value).__name__ for value in values}) > 1:
        raise refuse(f"it is a {' in one batch, and a '.join(sorted(kinds))} in another", "Return one kind from all")
    if isinstance(first, Tensor | np.ndarray) and all(value.ndim for value in values):
        if len(shapes := {tuple(value.shape[1:]) for value in values}) > 1:
            found = " and ".join(str(list(shape)) for shape in sorted(shapes)[:2])
            raise refuse(f"its rows have the shapes {found}", "Pad them to one shape, or return list(tensor)")
        return torch.cat(list(values)) if isinstance(first, Tensor) else np.concatenate(values)
    if isinstance(first, list):
        return [item for value in values for item in value]
    if isinstance(first, dict):
        if odd := {key for value in values for key in value.keys() ^ first.keys()}:
            raise refuse(f"only some batches have the key {odd.pop()!r}", "Return the same keys from all")
        return {key: _join([value[key] for value in values], f"{name}[{key!r}]") for key in first}
    if isinstance(first, tuple):
        if len(set(map(len, values))) > 1:
            raise refuse("its tuples differ in length", "Tuples are joined item by item, so return a list of samples")
        columns = enumerate(zip(*values, strict=True))
        return sequence_like(first, [_join(column, f"{name}[{index}]") for index, column in columns])
    if dataclasses.is_dataclass(first) and not isinstance(first, type):
        return dataclasses.replace(first, **_join(list(map(_fields, values)), name))
    if first is None:
        return None
    what = "a scalar" if isinstance(first, Tensor | np.ndarray) else f"a {type(first).__name__}"
    raise refuse(
        f"it is {what} for a whole batch, which would depend on how batches are split",
        "Return a row for each sample, in a tensor or a list. A bare .squeeze() removes the only row",
    )


def _fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
