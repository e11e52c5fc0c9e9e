"""The one way to walk a batch, or any other nest of containers and objects. No walk changes what it is given."""

import copy
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cache
from types import FunctionType, MappingProxyType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

# A batch may refer to these, and their tensors are not its own.
_CLOSED = (str, bytes, int, float, type, ModuleType, FunctionType, MethodType, nn.Module, Dataset, DataLoader)
_LEAVES = (Tensor, np.ndarray, *_CLOSED)


def members_of(value: Any) -> dict[str, Any]:
    """Returns a value's items and attributes, each under what Python would write after the value to get it."""
    if isinstance(value, _LEAVES):
        return {}
    if isinstance(value, dict | MappingProxyType):
        items = list(_dict_class(value).items(value))
        members = {f"[{key!r}]": item for key, item in items}
        if len(members) < len(items):  # Some keys print alike.
            members = {f"[key {n}]": item for n, (_, item) in enumerate(items)}
    else:
        members = {f"[{n}]": item for n, item in enumerate(value)} if isinstance(value, list | tuple | deque) else {}
    if type(value) not in (dict, list, tuple):
        members |= {f".{getattr(place, '__name__', place)}": item for place, item in _attributes_of(value).items()}
    return members


def with_members(value: Any, members: list[Any]) -> Any:
    """Returns a new object of the same class. Its constructor is passed by, since it may take any arguments."""
    if type(value) in (list, tuple):
        return type(value)(members)
    attributes = _attributes_of(value)
    items = len(members) - len(attributes)
    twin = _with_items(value, members[:items])
    for place, attribute in zip(attributes, members[items:], strict=True):
        # Past __setattr__, which a frozen dataclass forbids.
        if isinstance(place, MemberDescriptorType):
            place.__set__(twin, attribute)
        else:
            vars(twin)[place] = attribute
    return twin


def map_tensors(function: Callable[[Any], Any], value: Any, is_leaf: Callable[[Any], bool] | None = None) -> Any:
    """Applies the function once to each tensor, and to each object that `is_leaf` picks.

    Every container keeps its class. One in which nothing has changed is passed on as it is.
    """
    return _mapped(value, function, is_leaf, {})


def _mapped(value: Any, function: Callable[[Any], Any], is_leaf: Any, done: dict[int, tuple[Any, Any]]) -> Any:
    if isinstance(value, _CLOSED):
        return value
    key = id(value)
    if key not in done:
        # A reference back to an enclosing object ends here. The original is kept so that no other gets its id.
        done[key] = value, value
        if isinstance(value, Tensor) or (is_leaf and is_leaf(value)):
            done[key] = value, function(value)
        else:
            old = members_of(value).values()
            new = [_mapped(member, function, is_leaf, done) for member in old]
            if list(map(id, new)) != list(map(id, old)):
                done[key] = value, with_members(value, new)
    return done[key][1]


def tensors_in(value: Any) -> list[Tensor]:
    """Returns each tensor once, in order."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found


def is_collection(value: Any) -> bool:
    """Says whether the value is nothing but its members. An object of another class may give them any meaning."""
    is_record = is_dataclass(value) and not isinstance(value, type)
    return is_record or isinstance(value, Mapping | list | tuple | deque | SimpleNamespace)


def count_samples(batch: Any) -> int | None:
    """Returns the length of a finished batch, judged by its first tensor."""
    if isinstance(batch, Tensor | np.ndarray):
        return len(batch) if batch.ndim else None
    fields = members_of(batch).values() if is_collection(batch) else ()
    return next((count for count in map(count_samples, fields) if count is not None), None)


def _dict_class(value: Mapping[Any, Any]) -> Any:
    return OrderedDict if isinstance(value, OrderedDict) else dict if isinstance(value, dict) else MappingProxyType


def _attributes_of(value: Any) -> dict[Any, Any]:
    """Returns them by name, or by slot."""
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
