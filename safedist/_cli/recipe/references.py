"""Resolving `${data.size}`, `${dataset:num_classes}` and `${steps:total}` with omegaconf, up to a limit of size."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import reduce
from operator import attrgetter, getitem
from typing import Any, NoReturn, get_args, get_type_hints

import omegaconf
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import GrammarParseError, OmegaConfBaseException

from safedist._cli.recipe.parsing import MOST_BYTES, parse_yaml
from safedist._cli.recipe.tree import Key, dotted, is_reference, map_leaves, walk
from safedist._wording import suggestion
from safedist.config import TrainerConfig
from safedist.errors import SafedistError

# Each takes time, however short its text is.
_SIZE_OF_A_REFERENCE, _SIZE_OF_A_VALUE = 200, 20
# omegaconf has one set of resolvers for the whole process, and this tells them whose recipe they serve.
_resolving: ContextVar["References"] = ContextVar("resolving")


class UnresolvedError(SafedistError):
    """A reference leads nowhere, or not yet: it needs the data, or a resolver that the recipe's modules register."""


class _Escape(BaseException):
    """Carries an error out of a resolver. omegaconf would replace an Exception with one of its own."""


def _no_data() -> NoReturn:
    raise UnresolvedError("the data is not built yet.")


def refuse_growth(values: dict[str, Any]) -> None:
    """Refuses references that go beyond the limit, as far as that shows before any of the recipe's code has run."""
    References(values).resolve_where_possible()


class References:
    """Gives any part of a recipe with its references resolved. `data` builds the data object on its first call.

    omegaconf has no limit of size. So in its copy of the recipe, each value with a reference is a stub that leads
    back here, where the value is measured.
    """

    def __init__(self, values: dict[str, Any], data: Callable[[], Any] = _no_data, is_trusted: bool = True) -> None:
        self._is_trusted = is_trusted
        self._values: Any = values
        self.data = data
        self._keys = [key for key, value in walk(values) if is_reference(value)]
        self._stubs = {key: f"${{safedist:{number}}}" for number, key in enumerate(self._keys)}
        self._config = OmegaConf.create(map_leaves(self._stubs.get, values))
        self._found: dict[Key, Any] = {}
        self._resolved: dict[Key, Any] = {}
        self._from_data: list[Any] = []
        self._size = 0

    def resolve(self, *key: str | int) -> Any:
        return map_leaves(self._leaf, reduce(getitem, key, self._values), key)

    def resolve_where_possible(self) -> dict[str, Any]:
        """The whole recipe. A reference that cannot be resolved stays as it is written."""

        def attempt(key: Key, written: Any) -> Any:
            with suppress(UnresolvedError):
                return self._leaf(key, written)
            return written

        return map_leaves(attempt, self._values)

    def _leaf(self, key: Key, written: Any) -> Any:
        if key in self._stubs and key not in self._resolved:
            token = _resolving.set(self)
            try:
                self._resolved[key] = self._plain(self._follow(key), key)
            except _Escape as escape:
                raise escape.args[0] from None
            except (OmegaConfBaseException, RecursionError) as error:
                raise self._explained(error, key) from None
            finally:
                _resolving.reset(token)
        return self._resolved.get(key, written)

    def _plain(self, value: Any, key: Key) -> Any:
        """The value without omegaconf's nodes. Its own `to_container` would copy repeated parts without a count."""
        self._count(_SIZE_OF_A_VALUE, key)
        if isinstance(value, DictConfig):
            return {name: self._plain(value[name], key) for name in value}
        return [self._plain(item, key) for item in value] if isinstance(value, ListConfig) else value

    def _stub(self, number: str) -> Any:
        return self._follow(self._keys[int(number)])

    def _follow(self, key: Key) -> Any:
        if key not in self._found:
            holder, written = reduce(getitem, key[:-1], self._config), reduce(getitem, key, self._values)
            self._count(_SIZE_OF_A_REFERENCE * written.count("${"), key)
            try:
                # In its own place, where a relative reference starts from.
                holder[key[-1]] = written
                self._found[key] = holder[key[-1]]
            except (OmegaConfBaseException, RecursionError) as error:
                raise self._explained(error, key) from None
            finally:
                holder[key[-1]] = self._stubs[key]
        value = self._found[key]
        text = "" if any(value is own for own in self._from_data) else str(value)
        self._count(len(text) + _SIZE_OF_A_REFERENCE * (1 + text.count("${")), key)
        return value

    def _count(self, size: int, key: Key) -> None:
        self._size += size
        if self._size > MOST_BYTES:
            raise SafedistError(
                f"at {dotted(key)}, the recipe's references come to more than {MOST_BYTES:,} characters, the limit of "
                "a recipe. Look for values that each repeat the one before."
            )

    def _explained(self, error: Exception, key: Key) -> SafedistError:
        problem = str(error).partition("\n")[0].rstrip(".")
        if isinstance(error, GrammarParseError):
            return SafedistError(f"{dotted(key)}: {problem}. Write a literal ${{ as \\${{.")
        if isinstance(error, RecursionError) or isinstance(error.__context__, RecursionError):
            return SafedistError(f"{dotted(key)} refers to itself, or its references are nested too deeply.")
        written, hint = reduce(getitem, key, self._values), ""
        if plain := re.fullmatch(r"\$\{([\w.]+)\}", written):
            hint = suggestion(plain[1], [dotted(inner) for inner, _ in walk(self._values) if inner not in ((), key)])
        return UnresolvedError(f"{dotted(key)} is {written}: {problem}. {hint}".rstrip())

    def _dataset(self, name: str) -> Any:
        data = self.data()
        try:
            self._from_data.append(attrgetter(name)(data))
        except AttributeError:
            public = [attribute for attribute in dir(data) if not attribute.startswith("_")]
            raise SafedistError(
                f"${{dataset:{name}}}: {type(data).__name__} has no attribute {name}. {suggestion(name, public)}"
            ) from None
        # From the data's attributes any function can be reached, which a node could be given to call.
        if not self._is_trusted and ("__" in name or ("." in name and callable(self._from_data[-1]))):
            raise SafedistError(f"${{dataset:{name}}} leads to code. If you trust whoever made the run, add --trust.")
        return self._from_data[-1]

    def _steps(self, name: str) -> int:
        if self.data is _no_data:
            _no_data()
        if name not in ("total", "per_epoch"):
            raise SafedistError(f"${{steps:{name}}} is not known. {suggestion(name, ['total', 'per_epoch'])}")
        needed = ("accumulation_steps", "max_steps", "max_epochs") if name == "total" else ("accumulation_steps",)
        settings = {key: self.resolve("run", key) for key in needed if key in self._values["run"]}
        config = run_config(settings if name == "total" else settings | {"max_epochs": 1})
        if config.max_epochs is None:
            if config.max_steps is None:
                raise SafedistError("${steps:total} is not known. Set run.max_steps or run.max_epochs.")
            return config.max_steps
        loader = self.data().train_loader
        try:
            per_epoch = math.ceil(len(loader) / config.accumulation_steps)
        except TypeError:
            if config.max_steps:
                return config.max_steps
            cure = "Set run.max_steps" if name == "total" else "Write a number in its place"
            raise SafedistError(f"${{steps:{name}}} is not known, since train_loader has no length. {cure}.") from None
        total = per_epoch * config.max_epochs
        return min(total, config.max_steps or total)


def _resolver(method: Callable[[References, str], Any]) -> Callable[..., Any]:
    def resolve(name="", *_):  # type: ignore[no-untyped-def]
        try:
            return method(_resolving.get(), str(name))
        except RecursionError:
            raise
        except Exception as error:
            raise _Escape(error) from None

    return resolve


# omegaconf 2.4 gave the function its old name back, and deprecated the other.
_register = getattr(OmegaConf, "register_new_resolver" if omegaconf.__version__ < "2.4" else "register_resolver")
_register("safedist", _resolver(References._stub), replace=True)
_register("dataset", _resolver(References._dataset), replace=True)
_register("steps", _resolver(References._steps), replace=True)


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
    # YAML reads `off` as false.
    settings |= {name: "off" for name, value in settings.items() if value is False and "off" in get_args(hints[name])}
    try:
        return TrainerConfig(**settings)
    except SafedistError as error:
        keys = r"^\w+(?= must| needs)|(?<=Set )\w+|(?<=or )max_epochs"
        raise SafedistError(re.sub(keys, r"run.\g<0>", str(error))) from None
