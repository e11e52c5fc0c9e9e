"""Following values from the parameters to the loss, also where the autograd graph has been cut."""

import sys
from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from safedist._compat import base_of, is_inside_function, tree_leaves
from safedist._runtime.activity import is_users

_LEAVE_TORCH = {"item", "tolist", "numpy", "__array__", "__float__", "__int__"}
_READ_FIRST_ARGUMENT_ONLY = {"to", "type_as", "view_as", "expand_as", "reshape_as"}


class Break(NamedTuple):
    kind: str
    operation: str
    place: str


@dataclass(eq=False)
class Value:
    sources: list["Value"]
    parameter: str | None = None
    cut: Break | None = None


class Path(NamedTuple):
    """How a parameter's value gets to a term."""

    cut: Break | None
    last_reached: str | None
    """The nearest parameter on the term's side that has a gradient."""


class Dataflow(TorchFunctionMode):
    def __init__(self, parameters: dict[str, Any]) -> None:
        self._values = WeakIdKeyDictionary({value: Value([], name) for name, value in parameters.items()})
        self.last_use: dict[str, int] = {}
        """For each parameter that was used, the number of the last operation that did."""
        self.exits: list[Value] = []
        self._operations = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        if name.endswith("_like") or (name.startswith("new_") and name != "new_tensor") or name == "grad":
            return func(*args, **(kwargs or {}))
        given = args[:1] if name in _READ_FIRST_ARGUMENT_ONLY else (args, kwargs)
        inputs = [leaf for leaf in tree_leaves(given) if isinstance(leaf, Tensor) and leaf in self._values]
        had_gradient = any(tensor.requires_grad for tensor in inputs)
        result = func(*args, **(kwargs or {}))
        outputs = [
            leaf for leaf in tree_leaves(args[0] if name == "__setitem__" else result) if isinstance(leaf, Tensor)
        ]
        if inputs and (outputs or name in _LEAVE_TORCH):
            self._record(name, inputs, outputs, had_gradient)
        return result

    def _record(self, name: str, inputs: list[Tensor], outputs: list[Tensor], had_gradient: bool) -> None:
        sources = [self._values[tensor] for tensor in inputs]
        self._operations += 1
        self.last_use |= {source.parameter: self._operations for source in sources if source.parameter}
        may_cut = had_gradient and not is_inside_function()
        if not outputs and (had_gradient or any(source.cut for source in sources)):
            cut = next((source.cut for source in sources if source.cut), None)
            self.exits.append(Value(sources, cut=cut or _cut(name)))
        for output in outputs:
            if output in self._values and self._values[output].parameter:
                continue
            value = self._values[output] = Value(
                sources, cut=_cut(name) if may_cut and not output.requires_grad else None
            )
            base = base_of(output)
            if base is not None and any(output is tensor for tensor in inputs):
                # Writing into a view also changes the tensor that it is a view of.
                earlier = self._values.get(base)
                if not (earlier and earlier.parameter):
                    self._values[base] = Value([value, earlier] if earlier else [value])
            elif base is not None and name == "__setitem__":
                self._values[base] = Value([value, *filter(None, [self._values.get(base)])])

    def paths_to(self, term: Tensor, reached: set[str]) -> dict[str, Path]:
        return _paths([self._values[term]] if term in self._values else [], reached)

    def paths_out_of_torch(self) -> dict[str, Path]:
        return _paths(self.exits, set())


def _paths(ends: list[Value], reached: set[str]) -> dict[str, Path]:
    """Walks back from the ends. A path without a cut wins over one with."""
    paths: dict[str, Path] = {}
    seen: set[Value] = set()
    whole, broken = deque((end, Path(None, None)) for end in ends), deque[tuple[Value, Path]]()
    while whole or broken:
        value, path = (whole or broken).popleft()
        if value in seen:
            continue
        seen.add(value)
        if value.parameter:
            paths[value.parameter] = path
        cut, last = path.cut or value.cut, path.last_reached
        if not cut:
            last = next((source.parameter for source in value.sources if source.parameter in reached), last)
        (broken if cut else whole).extend((source, Path(cut, last)) for source in value.sources)
    return paths


def _cut(operation: str) -> Break:
    frame: Any = sys._getframe()
    while frame and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    place = f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown line"
    if not torch.is_grad_enabled():
        return Break("detach or no_grad", "no_grad", place)
    is_detach = operation in ("detach", "detach_", "data", "tensor", "new_tensor")
    return Break("detach or no_grad" if is_detach else "not differentiable", operation, place)
