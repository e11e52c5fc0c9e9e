"""What a program's objects hold, however deeply, so that a change can be noticed and undone."""

import operator
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from safedist._compat import HOOK_TABLES
from safedist._runtime.activity import is_users
from safedist._runtime.fingerprints import fingerprint

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_PLAIN = frozenset((bool, int, float, complex, str, bytes, type(None)))
_CHANGEABLE = (dict, list, set, deque)
# Beyond these lies data, not state.
_MOST_OBJECTS = 100_000
LONGEST_TO_OPEN = 5_000


def reachable(
    roots: Iterable[Any], opens: Callable[[Any], bool] = lambda _: True, but: Iterable[Any] = ()
) -> Iterator[Any]:
    """The roots and all that they hold, nearest first. `opens` says which objects' attributes count."""
    pending = deque(roots)
    seen = set(map(id, but))
    while pending and len(seen) < _MOST_OBJECTS:
        value = pending.popleft()
        if type(value) in _PLAIN or id(value) in seen:
            continue
        seen.add(id(value))
        yield value
        if isinstance(value, (*_CHANGEABLE, tuple)):
            if len(value) > LONGEST_TO_OPEN:
                continue
            is_dict = isinstance(value, dict)
            pending.extend([v for key, v in dict.items(value) if key not in HOOK_TABLES] if is_dict else value)  # type: ignore[arg-type]
        elif isinstance(value, MethodType):
            pending += value.__self__, value.__func__
        elif isinstance(value, partial):
            pending += value.func, *value.args, *value.keywords.values()
        elif isinstance(value, FunctionType):
            pending.extend(_named_by(value))
        elif (
            not isinstance(value, (Tensor, type, ModuleType, *GENERATORS))
            and hasattr(value, "__dict__")
            and opens(value)
        ):
            pending.append(vars(value))
            if id(kind := type(value)) not in seen:
                seen.add(id(kind))
                pending.extend(item for base in kind.__mro__ for item in vars(base).values() if _is_own_function(item))


def _is_own_function(value: Any) -> bool:
    return isinstance(value, FunctionType) and is_own_code(value.__code__.co_filename)


def is_own_code(filename: str) -> bool:
    """The program's, and not that of a library."""
    return is_users(filename) and "site-packages" not in filename


def _named_by(function: FunctionType) -> Iterator[Any]:
    """The modules and generators that a function of the program reaches as globals, or through its closure."""
    if not _is_own_function(function):
        return
    codes = [function.__code__]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
    named = [function.__globals__.get(name) for code in codes for name in code.co_names]
    named += [_contents(cell) for cell in function.__closure__ or ()]
    yield from (value for value in named if isinstance(value, (nn.Module, FunctionType, *GENERATORS)))


def captured_by(function: Any) -> list[Any]:
    """The data that a function carries with it, in a closure, in defaults or as a partial."""
    if isinstance(function, partial):
        values = [*function.args, *function.keywords.values()]
    else:
        values = [
            *map(_contents, getattr(function, "__closure__", None) or ()),
            *(getattr(function, "__defaults__", None) or ()),
        ]
    return [value for value in values if isinstance(value, Tensor | np.ndarray | float | int | list | tuple | dict)]


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def generators_among(values: Iterable[Any]) -> list[Any]:
    return [value for value in values if isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom)]


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


class Holdings:
    """A shallow copy of each container and array, and the state of each generator. Tensors are only listed."""

    def __init__(self, values: Iterable[Any], longest: float = float("inf")) -> None:
        values = list(values)
        self.tensors = [value for value in values if isinstance(value, Tensor)]
        self._generators = [(generator, state_of(generator)) for generator in generators_among(values)]
        self._containers = [(v, _items(v)) for v in values if isinstance(v, _CHANGEABLE) and len(v) <= longest]
        arrays = [v for v in values if type(v) is np.ndarray and v.flags.writeable and v.dtype != object]
        self._arrays = [(array, array.copy()) for array in arrays if array.nbytes <= 2**26]

    def has_drawn(self, but: Any = ()) -> bool:
        """Whether any generator has moved, except those of the classes in `but`."""
        return any(not isinstance(generator, but) for generator in self._moved_generators())

    def has_changed(self) -> bool:
        return self.has_drawn() or any(self._changed_containers()) or any(self._changed_arrays())

    def restore(self) -> list[Any]:
        """Returns those that had changed."""
        changed = list(self._moved_generators())
        for generator, state in self._generators:
            set_state(generator, state)
        for array, values in self._changed_arrays():
            array[...] = values
            changed.append(array)
        for container, items in self._changed_containers():
            changed.append(container)
            if isinstance(container, dict):
                kept = dict(zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True))
                if list(kept) != list(container):
                    container.clear()
                for key, item in kept.items():
                    container[key] = item
            else:
                container.clear()
                (container.update if isinstance(container, set) else container.extend)(items)
        return changed

    def _moved_generators(self) -> Iterator[Any]:
        return (own for own, state in self._generators if fingerprint(state_of(own)) != fingerprint(state))

    def _changed_containers(self) -> Iterator[tuple[Any, list[Any]]]:
        for container, items in self._containers:
            current = _items(container)
            if len(current) != len(items) or (
                any(map(operator.is_not, current, items)) and not all(map(_same, current, items))
            ):
                yield container, items

    def _changed_arrays(self) -> Iterator[tuple[Any, Any]]:
        return ((array, values) for array, values in self._arrays if array.tobytes() != values.tobytes())


def _items(container: Any) -> list[Any]:
    return [*container, *dict.values(container)] if isinstance(container, dict) else list(container)


def _same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and type(one) in _PLAIN and one == other)
