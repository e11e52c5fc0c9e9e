"""Resolving `${data.size}`, `${dataset:num_classes}` and `${steps:total}`."""

import math
import os
import re
from collections.abc import Callable
from functools import reduce
from numbers import Integral, Real
from operator import attrgetter, getitem
from pathlib import Path
from typing import Any, get_args, get_type_hints

import omegaconf
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from safedist._recipe.loading import SECTIONS, Recipe
from safedist._recipe.parsing import dump_yaml, names_a_folder, parse_yaml
from safedist._recipe.tree import Key, dotted, escaped, is_plain, is_reference, map_leaves, walk
from safedist._wording import suggestion
from safedist.config import TrainerConfig
from safedist.errors import SafedistError

# omegaconf 2.4 gave the function its old name back, and deprecated the other.
_REGISTER = "register_new_resolver" if omegaconf.__version__.startswith("2.3") else "register_resolver"
_WHOLE_REFERENCE = re.compile(r"\$\{(\w[\w.]*|steps:\w+)\}")


class References:
    """Gives any part of a recipe with its references resolved. `data` builds the data object on its first call."""

    def __init__(self, values: dict[str, Any], data: Callable[[], Any]) -> None:
        self._values: Any = values
        self._data = data
        self._failure: BaseException | None = None
        try:
            self._config = OmegaConf.create(values)
        except OmegaConfBaseException as error:
            raise SafedistError(f"{error.full_key}: {_first_line(error)}. Write a literal ${{ as \\${{.") from None

    def resolve(self, *key: str | int) -> Any:
        return map_leaves(self._leaf, reduce(getitem, key, self._values), key)

    def _leaf(self, key: Key, written: Any) -> Any:
        if not is_reference(written):
            return written
        for name, resolver in (("dataset", self._dataset), ("steps", self._steps)):
            getattr(OmegaConf, _REGISTER)(name, self._keeping_failure(resolver), replace=True)
        try:
            value = reduce(getitem, key, self._config)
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


def _first_line(error: BaseException) -> str:
    return "it refers to itself" if isinstance(error, RecursionError) else str(error).partition("\n")[0].rstrip(".")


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


def recipe_text(recipe: Recipe, references: References) -> str:
    """The recipe with values in place of references, in a form that works from any working folder."""
    follows = {}

    def saved(key: Key, written: Any) -> Any:
        value = references.resolve(*key)
        if is_reference(written):
            value = map_leaves(_as_builtin, value)
            if not is_plain(value):
                return written
            if found := _WHOLE_REFERENCE.fullmatch(written):
                follows[dotted(key)] = found[1]
        return map_leaves(_as_written, value, key)

    values = {name: map_leaves(saved, recipe.values[name], (name,)) for name in SECTIONS if name in recipe.values}
    return dump_yaml(values | {"import_paths": recipe.import_paths} | ({"follows": follows} if follows else {}))


def _as_builtin(key: Key, value: Any) -> Any:
    if isinstance(value, Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, Integral) else float(value)
    return str(value) if isinstance(value, str | Path) else value


def _as_written(key: Key, value: Any) -> Any:
    is_path = names_a_folder(key) or (isinstance(value, str) and str(key[-1]).endswith(("path", "file")))
    if is_path and type(value) in (str, int) and os.path.exists(path := os.path.expanduser(str(value))):
        value = os.path.abspath(path)
    return escaped(value) if isinstance(value, str) else value
