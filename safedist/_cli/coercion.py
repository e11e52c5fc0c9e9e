"""A recipe's plain value as the type that a parameter asks for."""

import enum
import typing
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pydantic

from safedist._cli.signatures import Parameter
from safedist.errors import SafedistError

_PLAIN_TYPES = (bool, int, float, str, Path, typing.Literal)
_ANY_CLASS = pydantic.ConfigDict(arbitrary_types_allowed=True)


def coerce(value: Any, parameter: Parameter, key: str, typed: str | None = None) -> Any:
    """`typed` is the value's text on the command line."""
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
