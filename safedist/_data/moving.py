"""Moving a batch of any shape to the device. The batch that was given stays as it was."""

import copy
from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from types import FunctionType, MappingProxyType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

# A batch may refer to these, and their tensors are not its own.
_CLOSED = (str, bytes, int, float, type, ModuleType, FunctionType, MethodType, nn.Module, Dataset, DataLoader)
_LEAST_TO_OVERLAP = 2**16


def to_device(batch: Any, device: torch.device) -> Any:
    """Every container keeps its class. What holds no tensor is passed on as it is."""
    return _Move(device)(batch)


def _copy_beside_kernels(tensor: Tensor, device: torch.device) -> Tensor:
    """On a stream of its own, so that it overlaps the earlier step, which the device may still be running."""
    kernels, copies = torch.accelerator.current_stream(device), _copy_stream(device)
    with copies:
        moved = tensor.to(device, non_blocking=True)
    kernels.wait_stream(copies)
    moved.record_stream(kernels)
    return moved


@cache
def _copy_stream(device: torch.device) -> Any:
    return torch.Stream(device)


class _Move:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        # The original is kept too, so that no other object can get its id.
        self._done: dict[int, tuple[Any, Any]] = {}

    def __call__(self, value: Any) -> Any:
        if isinstance(value, _CLOSED):
            return value
        if id(value) not in self._done:
            # A reference back to an enclosing object ends here.
            self._done[id(value)] = value, value
            self._done[id(value)] = value, self._moved(value)
        return self._done[id(value)][1]

    def _moved(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            is_large = type(value) is Tensor and value.layout == torch.strided and value.numel() >= _LEAST_TO_OVERLAP
            if is_large and self._device.type == "cuda" and value.is_cpu and not value.requires_grad:
                return _copy_beside_kernels(value, self._device)
            return value.to(self._device, non_blocking=True)
        if callable(getattr(type(value), "to", None)):
            return self._moved_by_itself(value)
        items, attributes = _items_of(value), _attributes_of(value)
        moved = [self(part) for part in (*items, *attributes.values())]
        if all(new is old for new, old in zip(moved, (*items, *attributes.values()), strict=True)):
            return value
        twin = _with_items(value, moved[: len(items)])
        for place, attribute in zip(attributes, moved[len(items) :], strict=True):
            # Past __setattr__, which a frozen dataclass forbids.
            if isinstance(place, MemberDescriptorType):
                place.__set__(twin, attribute)
            else:
                vars(twin)[place] = attribute
        return twin

    def _moved_by_itself(self, value: Any) -> Any:
        """It knows best what must stay behind, as a PackedSequence's sizes must. Many work in place."""
        twin = value
        with suppress(TypeError, RecursionError):
            twin = copy.copy(value)
        try:
            result = twin.to(self._device, non_blocking=True)
        except TypeError:
            result = twin.to(self._device)
        return twin if result is None else result


def _items_of(value: Any) -> list[Any]:
    """Those of a built-in container. Any other keeps its items in an attribute."""
    if isinstance(value, dict):
        return list(_dict_class(value).values(value))
    if isinstance(value, MappingProxyType):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple | deque) else []


def _dict_class(value: Mapping[Any, Any]) -> Any:
    return OrderedDict if isinstance(value, OrderedDict) else dict


def _attributes_of(value: Any) -> dict[Any, Any]:
    """By name, or by slot."""
    kind: Any = type(value)
    attributes = dict(vars(value)) if kind.__dictoffset__ else {}
    for slot in _slots_of(kind):
        with suppress(AttributeError):
            attributes[slot] = slot.__get__(value)
    return attributes


@cache
def _slots_of(kind: type) -> list[MemberDescriptorType]:
    members = [member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).values()]
    return [member for member in members if isinstance(member, MemberDescriptorType)]


def _with_items(value: Any, items: list[Any]) -> Any:
    """A new object of the same class. Its constructor is passed by, since it may take any arguments."""
    kind: Any = type(value)
    if isinstance(value, MappingProxyType):
        return MappingProxyType(dict(zip(value, items, strict=True)))
    if isinstance(value, tuple):
        # Such as the result of torch.max.
        return kind(items) if hasattr(kind, "n_fields") else tuple.__new__(kind, items)
    if isinstance(value, dict):
        twin, base = dict.__new__(kind), _dict_class(value)
        for key, item in zip(base.keys(value), items, strict=True):
            base.__setitem__(twin, key, item)
        if isinstance(value, defaultdict):
            twin.default_factory = value.default_factory
    elif isinstance(value, list):
        list.extend(twin := list.__new__(kind), items)
    elif isinstance(value, deque):
        deque.__init__(twin := deque.__new__(kind), items, value.maxlen)
    else:
        try:
            twin = object.__new__(kind)
        except TypeError:  # Its base is written in C.
            twin = copy.copy(value)
    return twin
