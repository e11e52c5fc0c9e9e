"""Resolving `${data.size}`, `${dataset:num_classes}` and `${steps:total}`."""

import math
import re
from collections.abc import Callable
from functools import reduce
from operator import attrgetter, getitem
from typing import Any

import omegaconf
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from safedist._cli.run_section import run_config
from safedist._cli.tree import Key, dotted, map_leaves, walk
from safedist._wording import suggestion
from safedist.errors import SafedistError

# omegaconf 2.4 gave the function its old name back, and deprecated the other.
_REGISTER = "register_new_resolver" if omegaconf.__version__.startswith("2.3") else "register_resolver"


def is_reference(value: Any) -> bool:
    return isinstance(value, str) and "${" in value


def escaped(text: str) -> str:
    """The text, written so that nothing in it is taken for a reference."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


class References:
    """Gives any part of a recipe with its references resolved. `data` builds the data object on its first call."""

    def __init__(self, values: dict[str, Any], data: Callable[[], Any]) -> None:
        self._values, self._data = values, data
        self._failure: BaseException | None = None
        try:
            self._config = OmegaConf.create(values)
        except OmegaConfBaseException as error:
            raise SafedistError(f"{error.full_key}: {_first_line(error)}. Write a literal ${{ as \\${{.") from None

    def resolve(self, *key: str | int) -> Any:
        return map_leaves(self._leaf, _at(self._values, key), key)

    def _leaf(self, key: Key, written: Any) -> Any:
        if not is_reference(written):
            return written
        for name, resolver in (("dataset", self._dataset), ("steps", self._steps)):
            getattr(OmegaConf, _REGISTER)(name, self._keeping_failure(resolver), replace=True)
        try:
            value = _at(self._config, key)
            return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
        except (OmegaConfBaseException, RecursionError) as error:
            if self._failure:
                raise self._failure from None
            hint = ""
            if absent := re.search(r"key '(.*?)' not found", str(error)):
                hint = suggestion(
                    absent[1], [dotted(inner) for inner, _ in walk(self._values) if inner not in ((), key)]
                )
            raise SafedistError(f"{dotted(key)} is {written}: {_first_line(error)}. {hint}".rstrip()) from None

    def _keeping_failure(self, resolver: Callable[[str], Any]) -> Callable[..., Any]:
        def resolve(name="", *_):  # type: ignore[no-untyped-def]
            try:
                return resolver(str(name))
            except Exception as error:
                # omegaconf would replace it with an error of its own.
                self._failure = self._failure or error
                raise

        return resolve

    def _dataset(self, name: str) -> Any:
        data = self._data()
        try:
            return attrgetter(name)(data)
        except AttributeError:
            public = [attribute for attribute in dir(data) if not attribute.startswith("_")]
            raise SafedistError(
                f"${{dataset:{name}}}: {type(data).__name__} has no attribute {name}. {suggestion(name, public)}"
            ) from None

    def _steps(self, name: str) -> int:
        if name not in ("total", "per_epoch"):
            raise SafedistError(f"${{steps:{name}}} is not known. {suggestion(name, ['total', 'per_epoch'])}")
        needed = ("accumulation_steps", "max_steps", "max_epochs") if name == "total" else ("accumulation_steps",)
        settings = {key: self.resolve("run", key) for key in needed if key in self._values["run"]}
        config = run_config(settings if name == "total" else settings | {"max_epochs": 1})
        if config.max_epochs is None:
            assert config.max_steps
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


def _at(holder: Any, key: Key) -> Any:
    return reduce(getitem, key, holder)


def _first_line(error: BaseException) -> str:
    return "it refers to itself" if isinstance(error, RecursionError) else str(error).partition("\n")[0].rstrip(".")
