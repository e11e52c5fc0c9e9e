"""Checking and calling the `_target_` nodes of a recipe."""

import difflib
import re
import traceback
from collections.abc import Callable, Collection, Iterable
from typing import Any

from safedist._cli.coercion import coerce
from safedist._cli.references import is_reference
from safedist._cli.signatures import signature_of
from safedist._cli.targets import locate
from safedist._cli.tree import MISSING, TARGET, Key, dotted, is_node, is_plain, nearest_key, walk
from safedist._runtime.activity import is_users
from safedist.errors import SafedistError


def unknown_key(key: Key, owner: str, choices: Iterable[str]) -> SafedistError:
    return SafedistError(f"{dotted(key)} is not a key of {owner}. {nearest_key(key, choices)}")


def require_node(value: Any, key: Key) -> None:
    if not is_node(value):
        names = [str(name) for name in value] if isinstance(value, dict) else []
        near = difflib.get_close_matches(TARGET, names, n=1)
        cure = f"Write {near[0]} as {TARGET}." if near else "Give it one: the class or function to call."
        raise SafedistError(f"{dotted(key)} has no {TARGET}. {cure}")


class Nodes:
    def __init__(self, typed: dict[str, str]) -> None:
        self._typed = typed

    def check(self, node: dict[str, Any], key: Key, handed: Collection[str] = ()) -> None:
        """Refuses an unknown key or a wrong type without calling anything. safedist supplies the keys in `handed`."""
        signature = signature_of(locate(node[TARGET], dotted((*key, TARGET))))
        choices = [name for name in signature.parameters if name not in handed]
        for name, value in node.items():
            if name in handed:
                raise SafedistError(f"{dotted((*key, name))} cannot be set: safedist hands it to {node[TARGET]}.")
            if name in choices:
                if not any(is_node(item) or is_reference(item) or item == MISSING for _, item in walk(value)):
                    self.argument(value, signature.parameters[name], (*key, name))
            elif name != TARGET and not (signature.takes_any_key and isinstance(name, str)):
                raise unknown_key((*key, name), node[TARGET], choices)

    def argument(self, value: Any, parameter: Any, key: Key) -> Any:
        if parameter is None or not is_plain(value):
            return value
        return coerce(value, parameter, dotted(key), self._typed.get(dotted(key)))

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
        target, offered = locate(node[TARGET], dotted((*key, TARGET))), offered or {}
        parameters = signature_of(target).parameters
        named |= {name: value for name, value in offered.items() if name in parameters}
        for name, value in node.items():
            if name != TARGET:
                built = self.build(value, (*key, name), **offered)
                named[name] = self.argument(built, parameters.get(name), (*key, name))
        for name, parameter in list(parameters.items())[len(handed) :]:
            if parameter.required and name not in named:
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
    if found := re.search(r"unexpected keyword arguments?:? [`'](\w+)", str(error), re.IGNORECASE):
        # The keys of a function like torchvision's resnet18 are those of the class that it passes them to.
        refuser = frames[-1][0].f_globals.get(re.split(r"[.(]", str(error))[0])
        takers = [target, refuser] if callable(refuser) else [target]
        if found[1] in node:
            choices = [name for taker in takers for name in signature_of(taker).parameters]
            return unknown_key((*key, found[1]), node[TARGET], choices)
    own = [
        f"\nAt {frame.f_code.co_filename}, line {line}." for frame, line in frames if is_users(frame.f_code.co_filename)
    ]
    return SafedistError(f"{dotted(key)}: {node[TARGET]} raised {type(error).__name__}: {error}{''.join(own[-1:])}")
