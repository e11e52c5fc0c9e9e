"""Bringing together what a function returned for each batch, in the dataset's order."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from safedist._data.parts import Part
from safedist._data.walking import count_samples, is_collection, members_of
from safedist._runtime.communication import can_travel, gather_objects
from safedist.errors import SafedistError


class RowsError(SafedistError):
    """A result does not have a row for each sample."""


class Collecting:
    """The work of `collect`."""

    subject, is_in_turn = "collect's result", False
    known_dependence: str | None = None

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function, self.roots = function, [function]

    def begin(self) -> None:
        self._results: list[tuple[int, Any]] = []

    def take(self, number: int, part: Part, call: Callable[[Callable[[Any], Any]], Any]) -> None:
        # A collate function may drop samples, and the size of a ready-made batch with no tensor is not known.
        rows = count_samples(part.batch)
        result = on_cpu(call(self._function))
        if rows is not None or part.origin is not None:
            _require_rows(result, {part.samples, rows}, "the result")
        self._results.append((number, result))

    def outcome(self) -> dict[tuple[str, int], Any]:
        return {("the result", 0): join([value for _, value in self._results])}

    def finish(self) -> list[Any]:
        if not (results := gather_in_order(self._results)):
            raise SafedistError("collect was given a loader with no batches. Check that its dataset is not empty.")
        return results


def _require_rows(value: Any, counts: set[int | None], name: str) -> None:
    """A list may have any length, since its items are whole."""
    if isinstance(value, Tensor | np.ndarray) and value.ndim and len(value) not in counts:
        raise RowsError(
            f"collect cannot join {name}: it has the shape {list(value.shape)} for {max(filter(None, counts))} samples."
            "\nReturn a row for each sample, with the samples first, or else a list."
        )
    if is_collection(value) and not isinstance(value, list):
        for step, member in members_of(value).items():
            _require_rows(member, counts, name + step)


def on_cpu(value: Any) -> Any:
    """A copy, since the function may use its tensors again."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, Mapping):
        return {key: on_cpu(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return _sequence_like(value, list(map(on_cpu, value)))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.replace(value, **on_cpu(_fields(value)))
    return value.copy() if isinstance(value, np.ndarray) else value


def gather_in_order(results: list[tuple[int, Any]]) -> list[Any]:
    """Each result comes with the number of its batch."""
    if not all(gather_objects("the collected results", can_travel(results))):
        raise SafedistError("collect cannot send the function's result to the other ranks. Return tensors and values.")
    everyones = [result for own in gather_objects("the collected results", results) for result in own]
    # The sort is stable, so the ranks and their micro-batches stay in order.
    return [value for _, value in sorted(everyones, key=lambda result: result[0])]


def join(values: Sequence[Any], name: str = "the result") -> Any:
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
        return {key: join([value[key] for value in values], f"{name}[{key!r}]") for key in first}
    if isinstance(first, tuple):
        if len(set(map(len, values))) > 1:
            raise refuse("its tuples differ in length", "Tuples are joined item by item, so return a list of samples")
        columns = enumerate(zip(*values, strict=True))
        return _sequence_like(first, [join(column, f"{name}[{index}]") for index, column in columns])
    if dataclasses.is_dataclass(first) and not isinstance(first, type):
        return dataclasses.replace(first, **join(list(map(_fields, values)), name))
    if first is None:
        return None
    what = "a scalar" if isinstance(first, Tensor | np.ndarray) else f"a {type(first).__name__}"
    raise refuse(
        f"it is {what} for a whole batch, which would depend on how batches are split",
        "Return a row for each sample, in a tensor or a list. A bare .squeeze() removes the only row",
    )


def _fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}


def _sequence_like(sequence: Any, items: list[Any]) -> Any:
    """Returns a list, tuple or named tuple of the same class."""
    return type(sequence)(*items) if hasattr(sequence, "_fields") else type(sequence)(items)
