"""Finding the objects that a program's objects hold, however deeply."""

import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler

from safedist._compat import HOOK_TABLES
from safedist._runtime.activity import is_users
from safedist._runtime.randomness import GENERATORS

PLAIN = frozenset((bool, int, float, complex, str, bytes, type(None)))
CONTAINERS = (dict, list, set, deque)
UNSET = object()
# Beyond these sizes lies data, not state.
_MOST_OBJECTS = 100_000
LONGEST_TO_OPEN = 5_000
# FSDP2 fills these on its first forward, and notes that where no snapshot sees it.
_STATE_DICT_HOOKS = frozenset(name for name in HOOK_TABLES if "state_dict" in name)


def reachable(
    roots: Iterable[Any], opens: Callable[[Any], bool] = lambda _: True, but: Iterable[Any] = ()
) -> list[Any]:
    """Returns the roots and all that they hold, nearest first. `opens` says which objects' attributes count."""
    found, pending, seen = [], list(roots), set(map(id, but))
    for value in pending:
        if type(value) in PLAIN or id(value) in seen:
            continue
        if len(seen) >= _MOST_OBJECTS:
            break
        seen.add(id(value))
        found.append(value)
        if isinstance(value, dict):
            if 0 < len(value) <= LONGEST_TO_OPEN:
                pending += [item for key, item in dict.items(value) if key not in _STATE_DICT_HOOKS]
        elif isinstance(value, (*CONTAINERS, tuple)):
            pending += value if len(value) <= LONGEST_TO_OPEN else ()
        elif isinstance(value, MethodType):
            pending += value.__self__, value.__func__
        elif isinstance(value, partial):
            pending += value.func, *value.args, *value.keywords.values()
        elif isinstance(value, FunctionType):
            named = (variable.get() for variable in _variables_of(value))
            pending += [item for item in named if isinstance(item, (nn.Module, FunctionType, *GENERATORS))]
        elif (
            not isinstance(value, (Tensor, type, ModuleType, *GENERATORS))
            and hasattr(value, "__dict__")
            and opens(value)
        ):
            kind: Any = type(value)
            pending += vars(value), *_own_methods(kind)
    return found


def generators_among(values: Iterable[Any]) -> list[Any]:
    return [value for value in values if isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom)]


def holds_state(value: Any) -> bool:
    """Says whether this is a module, an optimizer, a trainer, or an object of the program's own that is not data."""
    kind: Any = type(value)
    return _holds_state(kind)


@cache
def _holds_state(kind: Any) -> bool:
    if issubclass(kind, DataLoader | Dataset | Sampler):
        return False
    return _is_own_class(kind) or issubclass(kind, nn.Module | Optimizer) or hasattr(kind, "compute_loss")


@cache
def _is_own_class(kind: type) -> bool:
    # A script that has been run by its path has no module left to ask.
    filename = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__ in ("__main__", "types", "argparse") or bool(filename and is_own_code(filename))


def is_own_code(filename: str) -> bool:
    """Says whether the file is the program's, and not that of a library."""
    return is_users(filename) and "site-packages" not in filename


@cache
def _own_methods(kind: type) -> list[FunctionType]:
    members = [member for base in kind.__mro__ for member in vars(base).values()]
    return [own for own in members if isinstance(own, FunctionType) and is_own_code(own.__code__.co_filename)]


@dataclass
class Variable:
    """A global variable, one of a closure, or an attribute of a class."""

    owner: dict[str, Any] | CellType | type
    name: str

    def get(self) -> Any:
        if not isinstance(self.owner, CellType):
            return (self.owner if isinstance(self.owner, dict) else vars(self.owner)).get(self.name, UNSET)
        try:
            return self.owner.cell_contents
        except ValueError:
            return UNSET

    def set(self, value: Any) -> None:
        if not isinstance(self.owner, dict):
            delattr(self.owner, self.name) if value is UNSET else setattr(self.owner, self.name, value)
        elif value is UNSET:
            del self.owner[self.name]
        else:
            self.owner[self.name] = value


def _variables_of(function: FunctionType) -> Iterator[Variable]:
    if is_own_code(function.__code__.co_filename):
        yield from (Variable(function.__globals__, name) for name in _names_in(function.__code__))
        yield from (Variable(cell, "cell_contents") for cell in function.__closure__ or ())


def _names_in(code: CodeType) -> list[str]:
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return [*code.co_names, *(name for own in inner for name in _names_in(own))]


def outer_state(values: list[Any]) -> list[Any]:
    """Returns the variables that these functions and these objects' classes keep, and the containers in them."""
    variables = [own for value in values if isinstance(value, FunctionType) for own in _variables_of(value)]
    for kind in {base for own in set(map(type, values)) for base in own.__mro__ if _own_methods(base)}:
        names = {name for method in _own_methods(kind) for name in _names_in(method.__code__)}
        variables += [Variable(kind, name) for name in names if not name.startswith("__")]
    held = {id(value): value for value in (variable.get() for variable in variables)}.values()
    opened = [vars(value) for value in held if isinstance(value, WeakSet | WeakKeyDictionary)]
    containers = [value for value in held if isinstance(value, CONTAINERS)]
    return [*variables, *containers, *(attributes["data"] for attributes in opened)]
