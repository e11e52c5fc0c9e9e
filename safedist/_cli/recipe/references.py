"""Resolving `${data.size}`, `${dataset:num_classes}` and `${steps:total}`, within the limits of a recipe."""

import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial, reduce
from operator import attrgetter, getitem
from typing import Any, get_args, get_type_hints

import omegaconf
from omegaconf import OmegaConf
from omegaconf.errors import GrammarParseError, OmegaConfBaseException

from safedist._cli.recipe.parsing import MOST_BYTES, MOST_DEPTH, MOST_VALUES, parse_yaml
from safedist._cli.recipe.tree import Key, dotted, is_reference, map_leaves, walk
from safedist._wording import suggestion
from safedist.config import TrainerConfig
from safedist.errors import SafedistError

MOST_REFERENCES_IN_A_VALUE = 64
_NOT_YET_KNOWN = 1
_LIMITS = {"references": 5_000, "values": MOST_VALUES, "characters": MOST_BYTES}
# omegaconf 2.4 gave the function its old name back, and deprecated the other.
_REGISTER = "register_new_resolver" if omegaconf.__version__.startswith("2.3") else "register_resolver"
_registered: "References | None" = None


class _UnresolvedError(SafedistError):
    """A reference leads nowhere, or not yet: the recipe's own modules may register a resolver."""


class _Escape(BaseException):
    """Carries an error, or a key to resolve first, out of a resolver. omegaconf would replace an Exception."""


def refuse_growth(values: dict[str, Any]) -> None:
    """Refuses references that go beyond the limits, as far as that shows before any of the recipe's code has run."""
    if any(is_reference(value) for _, value in walk(values)):
        with suppress(_UnresolvedError):
            References(values, data=None).resolve()


class References:
    """Gives any part of a recipe with its references resolved. `data` builds the data object on its first call.

    omegaconf has no limits, and resolves a value anew at each use. So in its copy of the recipe, each value with a
    reference is a stub that leads back here, where the value is resolved once, and is measured.
    """

    def __init__(self, values: dict[str, Any], data: Callable[[], Any] | None) -> None:
        self._values: Any = values
        self._data = data
        written = {key: value for key, value in walk(values) if is_reference(value)}
        self._spent = dict.fromkeys(_LIMITS, 0)
        for key, text in written.items():
            self._spend("references", text.count("${"), key)
            if text.count("${") > MOST_REFERENCES_IN_A_VALUE:
                raise SafedistError(
                    f"{dotted(key)} holds more than {MOST_REFERENCES_IN_A_VALUE} references, the limit of one value."
                )
        self._keys = list(written)
        stubs = {key: f"${{safedist:{number}}}" for number, key in enumerate(self._keys)}
        self._config = OmegaConf.create(map_leaves(stubs.get, values))
        self._stubs = stubs
        # Here a reference to a list or a mapping is still omegaconf's node, of which another may need only one key.
        self._found: dict[Key, Any] = {}
        self._whole: dict[Key, Any] = {}
        self._from_data: list[Any] = []

    def resolve(self, *key: str | int) -> Any:
        return map_leaves(self._leaf, reduce(getitem, key, self._values), key)

    def _leaf(self, key: Key, written: Any) -> Any:
        if key in self._stubs and key not in self._whole:
            found = self._look_up(partial(self._found_at, key), key)
            self._whole[key] = self._measured(found, key) if OmegaConf.is_config(found) else found
        return self._whole.get(key, written)

    def _found_at(self, key: Key) -> Any:
        if key not in self._found:
            raise _Escape(key)
        return self._found[key]

    def _stub(self, number: str) -> Any:
        key = self._keys[int(number)]
        found = self._found_at(key)
        # oc.decode would follow those that the text spells out.
        self._spend("references", 1 + (found.count("${") if is_reference(found) else 0), key)
        return found

    def _look_up(self, attempt: Callable[[], Any], key: Key) -> Any:
        """Tries again after each key that was needed first. Unlike recursion, this allows a long chain."""
        waiting: list[Key] = []
        while True:
            self._register()
            try:
                if not waiting:
                    return attempt()
                self._found[waiting[-1]] = self._evaluate(waiting[-1])
                waiting.pop()
            except _Escape as escape:
                (needed,) = escape.args
                if isinstance(needed, Exception):
                    raise needed from None
                if needed in waiting:
                    loop = " -> ".join(map(dotted, [*waiting[waiting.index(needed) :], needed]))
                    raise SafedistError(f"{dotted(needed)} is in a loop: {loop}. Give one of them a value.") from None
                waiting.append(needed)
            except (OmegaConfBaseException, RecursionError) as error:
                raise self._explained(error, waiting[-1] if waiting else key) from None

    def _evaluate(self, key: Key) -> Any:
        holder = reduce(getitem, key[:-1], self._config)
        # In its own place, where a relative reference starts from.
        try:
            holder[key[-1]] = reduce(getitem, key, self._values)
            value = holder[key[-1]]
        finally:
            holder[key[-1]] = self._stubs[key]
        return value if OmegaConf.is_config(value) else self._measured(value, key)

    def _measured(self, value: Any, key: Key, depth: int = 1) -> Any:
        """The value without omegaconf's nodes. All that it holds counts towards the limits, except the data's own."""
        if depth > MOST_DEPTH:
            raise SafedistError(
                f"{dotted(key)} holds itself, or is nested more than {MOST_DEPTH} deep, the limit of a recipe."
            )
        self._spend("values", 1, key)
        if isinstance(value, str):
            self._spend("characters", len(value), key)
        if not (OmegaConf.is_config(value) or type(value) in (dict, list)) or any(value is x for x in self._from_data):
            return value
        items = {
            name: self._measured(self._look_up(partial(getitem, value, name), key), key, depth + 1)
            for name in (value if isinstance(value, Mapping) else range(len(value)))
        }
        return items if isinstance(value, Mapping) else list(items.values())

    def _spend(self, what: str, amount: int, key: Key) -> None:
        self._spent[what] += amount
        if self._spent[what] > _LIMITS[what]:
            raise SafedistError(
                f"at {dotted(key)}, the recipe's references come to more than {_LIMITS[what]:,} {what}, the limit of "
                "a recipe. Look for values that each repeat the one before."
            )

    def _explained(self, error: Exception, key: Key) -> SafedistError:
        problem = str(error).partition("\n")[0].rstrip(".")
        if isinstance(error, GrammarParseError):
            return SafedistError(f"{dotted(key)}: {problem}. Write a literal ${{ as \\${{.")
        if "RecursionError" in repr(error):
            return SafedistError(f"{dotted(key)} refers to itself, or its reference is nested too deeply.")
        hint = ""
        if absent := re.search(r"key '(.*?)' not found", problem):
            hint = suggestion(absent[1], [dotted(inner) for inner, _ in walk(self._values) if inner not in ((), key)])
        return _UnresolvedError(f"{dotted(key)} is {reduce(getitem, key, self._values)}: {problem}. {hint}".rstrip())

    def _register(self) -> None:
        """omegaconf has one set of resolvers for the whole process."""
        global _registered
        if _registered is not self:
            _registered = self
            for name, resolver in (("safedist", self._stub), ("dataset", self._dataset), ("steps", self._steps)):
                getattr(OmegaConf, _REGISTER)(name, self._resolver(resolver), replace=True)

    def _resolver(self, function: Callable[[str], Any]) -> Callable[..., Any]:
        def resolve(name="", *_):  # type: ignore[no-untyped-def]
            try:
                return function(str(name))
            except Exception as error:
                raise _Escape(error) from None
            finally:
                # Building the data may have resolved another recipe's references.
                self._register()

        return resolve

    def _dataset(self, name: str) -> Any:
        if self._data is None:
            return _NOT_YET_KNOWN
        data = self._data()
        try:
            self._from_data.append(attrgetter(name)(data))
        except AttributeError:
            public = [attribute for attribute in dir(data) if not attribute.startswith("_")]
            raise SafedistError(
                f"${{dataset:{name}}}: {type(data).__name__} has no attribute {name}. {suggestion(name, public)}"
            ) from None
        return self._from_data[-1]

    def _steps(self, name: str) -> int:
        if self._data is None:
            return _NOT_YET_KNOWN
        if name not in ("total", "per_epoch"):
            raise SafedistError(f"${{steps:{name}}} is not known. {suggestion(name, ['total', 'per_epoch'])}")
        needed = ("accumulation_steps", "max_steps", "max_epochs") if name == "total" else ("accumulation_steps",)
        settings = {key: self.resolve("run", key) for key in needed if key in self._values["run"]}
        config = run_config(settings if name == "total" else settings | {"max_epochs": 1})
        if config.max_epochs is None:
            if config.max_steps is None:
                raise SafedistError("${steps:total} is not known. Set run.max_steps or run.max_epochs.")
            return config.max_steps
        loader = self._data().train_loader
        try:
            per_epoch = math.ceil(len(loader) / config.accumulation_steps)
        except TypeError:
            if config.max_steps:
                return config.max_steps
            cure = "Set run.max_steps" if name == "total" else "Write a number in its place"
            raise SafedistError(f"${{steps:{name}}} is not known, since train_loader has no length. {cure}.") from None
        total = per_epoch * config.max_epochs
        return min(total, config.max_steps or total)


def run_config(settings: dict[str, Any]) -> TrainerConfig:
    """The `run` section as a TrainerConfig. Its errors name the keys as a recipe writes them."""
    hints = get_type_hints(TrainerConfig)
    # A number in quotes, or from an environment variable, is text.
    settings = {
        name: parse_yaml(value, f"run.{name}")
        if isinstance(value, str) and {hints[name], *get_args(hints[name])} & {int, float, bool}
        else value
        for name, value in settings.items()
    }
    try:
        return TrainerConfig(**settings)
    except SafedistError as error:
        keys = r"^\w+(?= must| needs)|(?<=Set )\w+|(?<=or )max_epochs"
        raise SafedistError(re.sub(keys, r"run.\g<0>", str(error))) from None
