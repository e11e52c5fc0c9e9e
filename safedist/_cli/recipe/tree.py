"""Nested mappings and lists, as a recipe holds them."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from safedist._wording import suggestion

TARGET = "_target_"
MISSING = "???"
Key = tuple[str | int, ...]
Inherited = Callable[[dict[str, Any], Any], dict[str, Any]]
"""Gives those keys of a node that still hold for another `_target_`."""


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def nearest_key(key: Key, choices: Iterable[str]) -> str:
    """A suggestion for the key's last part. The shared start is left out of the match, or all keys would look alike."""
    return suggestion(str(key[-1]), choices).replace("Did you mean ", f"Did you mean {dotted(key[:-1])}.")


def is_node(value: Any) -> bool:
    return isinstance(value, dict) and TARGET in value


def is_plain(value: Any) -> bool:
    """Whether YAML can hold the value."""
    if type(value) is dict:
        return all(type(name) in (str, int) and is_plain(item) for name, item in value.items())
    if type(value) in (list, tuple):
        return all(map(is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


def walk(value: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """The value and all that it holds, outermost first."""
    yield key, value
    if type(value) in (dict, list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from walk(item, (*key, name))


def map_leaves(function: Callable[[Key, Any], Any], value: Any, key: Key = ()) -> Any:
    if isinstance(value, dict):
        return {name: map_leaves(function, item, (*key, name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_leaves(function, item, (*key, index)) for index, item in enumerate(value)]
    return function(key, value)


def merged(base: Any, changes: Any, inherited: Inherited) -> Any:
    """Mappings merge key by key. A node with another `_target_` keeps only the keys that this one inherits."""
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    if TARGET in changes and changes[TARGET] != base.get(TARGET):
        base = {TARGET: changes[TARGET]} | (inherited(base, changes[TARGET]) if is_node(base) else {})
    return base | {name: merged(base.get(name), value, inherited) for name, value in changes.items()}


def settings_in(value: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """The values that merging replaces whole: all but mappings."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from settings_in(item, (*key, name))
    else:
        yield key, value


def is_reference(value: Any) -> bool:
    return isinstance(value, str) and "${" in value


def escaped(text: str) -> str:
    """The text, written so that nothing in it is taken for a reference."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
