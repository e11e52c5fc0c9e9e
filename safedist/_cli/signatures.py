"""The keys and types that a class or function takes."""

import inspect
import sys
import typing
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple


class Parameter(NamedTuple):
    default: Any
    hint: Any
    required: bool


class Signature(NamedTuple):
    parameters: dict[str, Parameter]
    takes_any_key: bool


def signature_of(target: Callable[..., Any]) -> Signature:
    """A class that passes `**kwargs` on also takes the keys of its bases."""
    parameters: dict[str, Parameter] = {}
    for level, function in enumerate(_constructors(target)):
        try:
            own = list(inspect.signature(function).parameters.values())[inspect.isclass(target) :]
        except (TypeError, ValueError):
            break
        for one in own:
            if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
                # A subclass may supply what its base requires.
                required = one.default is one.empty and level == 0
                parameters.setdefault(one.name, Parameter(one.default, _hint(function, one), required))
        if not any(one.kind is one.VAR_KEYWORD for one in own):
            return Signature(parameters, takes_any_key=False)
    return Signature(parameters, takes_any_key=True)


def _constructors(target: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    if not inspect.isclass(target):
        yield target
        return
    for base in target.__mro__[:-1]:
        own = [getattr(base, name) for name in ("__init__", "__new__") if name in vars(base)]
        yield from [function for function in own if inspect.isfunction(function)][:1]


def _hint(function: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    # One at a time, since an annotation that exists only for type checkers must not hide the others.
    holder = type("Holder", (), {"__annotations__": {"value": parameter.annotation}})
    namespace = vars(sys.modules.get(function.__module__, typing))
    with suppress(Exception):
        if parameter.annotation is not parameter.empty:
            return typing.get_type_hints(holder, namespace, {}, include_extras=True)["value"]
    return bool if isinstance(parameter.default, bool) else Any
