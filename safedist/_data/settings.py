"""The settings of a dataset and its transforms, each under a path that is the same in another process."""

from collections.abc import Callable
from enum import Enum
from functools import partial
from multiprocessing.sharedctypes import Synchronized
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from safedist._compat import HOOK_TABLES
from safedist._runtime.fingerprints import fingerprint
from safedist._runtime.randomness import GENERATORS

_SCALARS = (bool, int, float, str, type(None))
# Beyond these sizes lies data.
_LONGEST_SETTING, _LONGEST_TO_OPEN, _MOST_ENTRIES = 1000, 100, 20_000
EMPTY = "nothing"


def is_setting(value: Any) -> bool:
    """Says whether it is a number, a text or None, or a short list of them."""
    if type(value) in (list, tuple):
        return len(value) <= _LONGEST_SETTING and all(type(item) in _SCALARS for item in value)
    return type(value) in _SCALARS or isinstance(value, np.floating | np.integer | np.bool_)


class Entry(NamedTuple):
    value: Any
    mark: str
    """It describes the value, and changes when the value does."""
    owner: str
    put: Callable[[Any], None] | None
    """It replaces the value."""
    is_shared: bool = False
    """Whether running workers see a change."""

    @property
    def can_be_saved(self) -> bool:
        return self.put is not None and (is_setting(self.value) or _is_short_array(self.value))

    @property
    def is_code(self) -> bool:
        """Whether it is a transform, or a list of them."""
        return any(map(callable, self.value[:1] if isinstance(self.value, list | tuple) else [self.value]))


def entries_of(roots: dict[str, Any]) -> dict[str, Entry]:
    """Returns the roots and their attributes and items, nearest first."""
    entries: dict[str, Entry] = {}
    pending: list[tuple[str, str, Any, Any]] = [(path, "", value, None) for path, value in roots.items()]
    seen = set()
    for path, owner, value, put in pending:
        if isinstance(value, Synchronized):
            entries[path] = Entry(value.value, repr(value.value), owner, partial(setattr, value, "value"), True)
            continue
        is_shared = isinstance(value, Tensor) and value.is_shared()
        entries[path] = Entry(value, _mark_of(value), owner, put and partial(_put, value, put), is_shared)
        if not is_setting(value) and id(value) not in seen and len(pending) < _MOST_ENTRIES:
            seen.add(id(value))
            pending += [(path + step, path, member, put) for step, member, put in _members_of(value)]
    return entries


def _members_of(value: Any) -> list[tuple[str, Any, Any]]:
    if isinstance(value, dict | list | tuple):
        if len(value) > _LONGEST_TO_OPEN:
            return []
        items = list(dict.items(value) if isinstance(value, dict) else enumerate(value))
        put = getattr(value, "__setitem__", None)
        return [(f"[{key!r}]", item, put and partial(put, key)) for key, item in items if type(key) in (str, int)]
    if isinstance(value, partial):
        return [(f".{name}", getattr(value, name), None) for name in ("func", "args", "keywords")]
    if isinstance(value, MethodType):
        return [(".__self__", value.__self__, None)]
    if isinstance(value, (Tensor, type, Enum, ModuleType, *GENERATORS)) or not type(value).__dictoffset__:
        return []
    own = [(name, item) for name, item in vars(value).items() if name not in HOOK_TABLES]
    return [(f".{name}", item, partial(vars(value).__setitem__, name)) for name, item in own]


def _put(present: Any, replace: Callable[[Any], None], value: Any) -> None:
    """Writes in place where it can, since other objects or the workers may share the list or the array."""
    if type(present) is type(value) is list:
        present[:] = value
    elif isinstance(present, Tensor) and isinstance(value, Tensor) and present.is_shared():
        present.copy_(value)
    else:
        replace(value)


def _is_short_array(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.size <= _LONGEST_SETTING and value.dtype.kind in "biuf"
    return type(value) is Tensor and value.is_cpu and value.numel() <= _LONGEST_SETTING


def _mark_of(value: Any) -> str:
    is_container = isinstance(value, dict | list | tuple | set)
    if value is None or (is_container and all(item is None for item in value)):
        return EMPTY
    if is_setting(value) or isinstance(value, Enum):
        return repr(value.item() if isinstance(value, np.generic) else value)
    if isinstance(value, Tensor | np.ndarray):
        return f"an array of shape {list(value.shape)}" + (
            f" ({fingerprint(value):x})" if _is_short_array(value) else ""
        )
    if isinstance(value, FunctionType | MethodType):
        code: Any = getattr(value, "__code__", None)
        return f"{value.__name__} ({fingerprint(code and [code.co_code, code.co_consts, code.co_names]):x})"
    name = value.__name__ if isinstance(value, type) else type(value).__name__
    return f"a {name} of {len(value)}" if is_container and not isinstance(value, dict) else f"a {name}"
