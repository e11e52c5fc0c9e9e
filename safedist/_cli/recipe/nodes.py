"""The `_target_` nodes of a recipe: finding their code, checking their keys and types, and calling them."""

import difflib
import enum
import inspect
import pkgutil
import re
import sys
import traceback
import typing
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from inspect import Parameter
from pathlib import Path
from typing import Any, NamedTuple

import pydantic

from safedist._cli.recipe.tree import MISSING, TARGET, Key, dotted, is_node, is_plain, is_reference, nearest_key, walk
from safedist._cli.recipe.trust import Distrust
from safedist._runtime.activity import is_users
from safedist._wording import suggestion
from safedist.errors import SafedistError

# The keys of an optimizer that choose its parameters, and are not its arguments.
SELECTORS = ("params", "groups")
_PLAIN_TYPES = (bool, int, float, str, Path, typing.Literal)
_ANY_CLASS = pydantic.ConfigDict(arbitrary_types_allowed=True)


def unknown_key(key: Key, owner: str, choices: Iterable[str]) -> SafedistError:
    return SafedistError(f"{dotted(key)} is not a key of {owner}. {nearest_key(key, choices)}")


def require_node(value: Any, key: Key) -> None:
    if not is_node(value):
        names = [str(name) for name in value] if isinstance(value, dict) else []
        near = difflib.get_close_matches(TARGET, names, n=1)
        cure = f"Write {near[0]} as {TARGET}." if near else "Give it one: the class or function to call."
        raise SafedistError(f"{dotted(key)} has no {TARGET}. {cure}")


class Nodes:
    """`typed` has the text of each override, for a parameter that wants `1.10` or `no` as text."""

    def __init__(self, typed: dict[str, str], distrust: Distrust | None) -> None:
        self._typed, self._distrust = typed, distrust

    def locate(self, name: Any, key: Key) -> Callable[..., Any]:
        return self._distrust.locate(name, key, _locate) if self._distrust else _locate(name, key)

    def inherited(self, node: dict[str, Any], target: Any) -> dict[str, Any]:
        """The node's keys that another target takes over, because it is a subclass."""
        try:
            parent, child = (self.locate(name, ()) for name in (node[TARGET], target))
        except SafedistError:
            # The old target may be gone, and the new one is checked in its own place.
            return {}
        if not (inspect.isclass(parent) and inspect.isclass(child) and issubclass(child, parent)):
            return {}
        taken = signature_of(child)
        return {
            name: value
            for name, value in node.items()
            if name != TARGET and (taken.takes_any_key or name in taken.parameters or name in SELECTORS)
        }

    def check(self, node: dict[str, Any], key: Key, handed: Collection[str] = ()) -> None:
        """Refuses an unknown key or a wrong type without calling anything. safedist supplies the keys in `handed`."""
        signature = signature_of(self.locate(node[TARGET], key))
        choices = [name for name in signature.parameters if name not in handed]
        for name, value in node.items():
            if name in handed:
                raise SafedistError(f"{dotted((*key, name))} cannot be set: safedist hands it to {node[TARGET]}.")
            if name in choices:
                if not any(is_node(item) or is_reference(item) or item == MISSING for _, item in walk(value)):
                    self.argument(value, signature.parameters[name], (*key, name))
            elif name != TARGET and not (signature.takes_any_key and isinstance(name, str)):
                raise unknown_key((*key, name), node[TARGET], choices)

    def argument(self, value: Any, parameter: Parameter | None, key: Key) -> Any:
        if parameter is None or not is_plain(value):
            return value
        return _coerce(value, parameter, dotted(key), self._typed.get(dotted(key)))

    def build(self, value: Any, key: Key, **offered: Any) -> Any:
        """The value with each node replaced by what it makes. A node gets those of `offered` that it names."""
        if is_node(value):
            return self.call(value, key, offered=offered)
        if type(value) is dict:
            return {name: self.build(item, (*key, name), **offered) for name, item in value.items()}
        if type(value) is list:
            return [self.build(item, (*key, index), **offered) for index, item in enumerate(value)]
        return value

    def call(
        self, node: dict[str, Any], key: Key, *handed: Any, offered: dict[str, Any] | None = None, **named: Any
    ) -> Any:
        target, offered = self.locate(node[TARGET], key), offered or {}
        parameters = signature_of(target).parameters
        named |= {name: value for name, value in offered.items() if name in parameters}
        for name, value in node.items():
            if name != TARGET:
                built = self.build(value, (*key, name), **offered)
                named[name] = self.argument(built, parameters.get(name), (*key, name))
        for name, parameter in list(parameters.items())[len(handed) :]:
            if parameter.default is parameter.empty and name not in named:
                if near := difflib.get_close_matches(name, [given for given in node if given not in parameters], n=1):
                    raise unknown_key((*key, near[0]), node[TARGET], [name])
                raise SafedistError(f"{node[TARGET]} needs {name}. Set {dotted((*key, name))}.")
        try:
            return target(*handed, **named)
        except (TypeError, ValueError, OSError) as error:
            raise _explained(error, node, key, target) from None


def _explained(error: Exception, node: dict[str, Any], key: Key, target: Callable[..., Any]) -> SafedistError:
    """A constructor's complaint about its arguments, in the words of the recipe."""
    frames = list(traceback.walk_tb(error.__traceback__))
    # The keys of a function like torchvision's resnet18 are those of the class that it passes them to.
    takers = [taker for taker in (target, getattr(target, "__annotations__", {}).get("return")) if callable(taker)]
    choices = [name for taker in takers for name in signature_of(taker).parameters]
    misspelt = [name for name in node if name not in (TARGET, *choices) and difflib.get_close_matches(name, choices)]
    hint = f"\n{nearest_key((*key, misspelt[0]), choices)}" if misspelt else ""
    own = [
        f"\nAt {frame.f_code.co_filename}, line {line}." for frame, line in frames if is_users(frame.f_code.co_filename)
    ]
    return SafedistError(
        f"{dotted(key)}: {node[TARGET]} raised {type(error).__name__}: {error}{''.join(own[-1:])}{hint}"
    )


def _locate(name: Any, node_key: Key) -> Callable[..., Any]:
    key = dotted((*node_key, TARGET))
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
                cure = "Install it, or put it beside the recipe."
                raise SafedistError(f"{key}: there is no module {part}. {cure}") from None
            inner = [found_module.name for found_module in pkgutil.iter_modules(getattr(found, "__path__", []))]
            public = [attribute for attribute in [*dir(found), *inner] if not attribute.startswith("_")]
            in_other_case = [one for one in public if one.lower() == part.lower() and callable(getattr(found, one, 0))]
            hint = suggestion(in_other_case[0] if in_other_case else part, public)
            raise SafedistError(f"{key}: {holder} has no {part}. {hint}") from None
    if not callable(found):
        raise SafedistError(f"{key}: {name} is not a class or a function.")
    return found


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
                default = ... if level and one.default is one.empty else one.default
                parameters.setdefault(one.name, one.replace(default=default, annotation=_hint(function, one)))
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


def _hint(function: Callable[..., Any], parameter: Parameter) -> Any:
    # One at a time, since an annotation that exists only for type checkers must not hide the others.
    holder = type("Holder", (), {"__annotations__": {"value": parameter.annotation}})
    namespace = vars(sys.modules.get(function.__module__, typing))
    with suppress(Exception):
        if parameter.annotation is not parameter.empty:
            return typing.get_type_hints(holder, namespace, {}, include_extras=True)["value"]
    return bool if isinstance(parameter.default, bool) else Any


def _coerce(value: Any, parameter: Parameter, key: str, typed: str | None) -> Any:
    """The value as the type that the parameter asks for. `typed` is its text on the command line."""
    members = list(_members(parameter.annotation))
    # pydantic would make a list lazy, and libraries take more than they declare: None, or the name of an enum's member.
    if Iterable in members or (value is None and parameter.default is None):
        return value
    is_declared = any(kind in members for kind in _PLAIN_TYPES) and not any(
        isinstance(member, enum.EnumMeta) for member in members
    )
    try:
        adapter = pydantic.TypeAdapter(tuple[parameter.annotation], config=_ANY_CLASS)  # type: ignore[name-defined]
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
