"""The code that a `_target_` names, and the keys and types that it takes."""

import enum
import inspect
import pkgutil
import re
import sys
import typing
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import pydantic

from safedist._wording import suggestion
from safedist.errors import SafedistError

_PLAIN_TYPES = (bool, int, float, str, Path, typing.Literal)
_ANY_CLASS = pydantic.ConfigDict(arbitrary_types_allowed=True)


def locate(name: Any, key: str) -> Callable[..., Any]:
    if not isinstance(name, str) or not re.fullmatch(r"\w+([.:]\w+)+", name):
        raise SafedistError(f"{key} must name a module and its class or function, like torch.optim.SGD, not {name!r}.")
    parts = re.split(r"[.:]", name)
    found: Any = None
    for depth, part in enumerate(parts):
        holder = ".".join(parts[:depth])
        if depth and hasattr(found, part):
            found = getattr(found, part)
            continue
        module = ".".join(parts[: depth + 1])
        try:
            found = import_module(module)
        except ModuleNotFoundError as error:
            if error.name not in (module, holder):
                raise SafedistError(f"{key}: {module} imports {error.name}, which is not installed.") from None
            if not depth:
                raise SafedistError(
                    f"{key}: there is no module {part}. Install it, or put it beside the recipe."
                ) from None
            inner = [found_module.name for found_module in pkgutil.iter_modules(getattr(found, "__path__", []))]
            public = [attribute for attribute in [*dir(found), *inner] if not attribute.startswith("_")]
            in_other_case = [one for one in public if one.lower() == part.lower() and callable(getattr(found, one, 0))]
            hint = suggestion(in_other_case[0] if in_other_case else part, public)
            raise SafedistError(f"{key}: {holder} has no {part}. {hint}") from None
    if not callable(found):
        raise SafedistError(f"{key}: {name} is not a class or a function.")
    return found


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


def coerce(value: Any, parameter: Parameter, key: str, typed: str | None = None) -> Any:
    """The plain value as the type that the parameter asks for. `typed` is its text on the command line."""
    members = list(_members(parameter.hint))
    # pydantic would make a list lazy, and libraries take more than they declare: None, or the name of an enum's member.
    if Iterable in members or (value is None and parameter.default is None):
        return value
    is_declared = any(kind in members for kind in _PLAIN_TYPES) and not any(
        isinstance(member, enum.EnumMeta) for member in members
    )
    try:
        adapter = pydantic.TypeAdapter(tuple[parameter.hint], config=_ANY_CLASS)  # type: ignore[name-defined]
        (result,) = adapter.validate_python((value,))
        if not isinstance(value, bool) or isinstance(result, bool):
            return result
        reason = "Input should not be true or false"
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        reason = "Input should have more items" if first["type"] == "missing" else first["msg"]
        reason = reason.partition(", unable to")[0].replace("valid tuple", "list").replace("Tuple", "The list")
    except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation, TypeError):
        return value
    if not is_declared:
        return value
    if isinstance(value, bool | int | float) and (typed is not None or type(value) is int):
        with suppress(pydantic.ValidationError):
            (result,) = adapter.validate_python((typed or str(value),))
            if isinstance(result, str | Path):
                return result
    raise SafedistError(f"{key} is {value!r}. {reason.replace('Input', 'It', 1)}.")


def _members(hint: Any) -> Iterator[Any]:
    yield typing.get_origin(hint) or hint
    if typing.get_origin(hint) is not typing.Literal:
        for argument in typing.get_args(hint):
            yield from _members(argument)
