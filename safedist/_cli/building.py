"""From a recipe to a trainer."""

import sys
from collections.abc import Callable, Iterator
from functools import cached_property
from importlib import invalidate_caches
from typing import Any, NoReturn

from torch import nn

from safedist._cli.nodes import Nodes, require_node
from safedist._cli.optimizers import build_optimizers, build_schedulers, named_nodes, without_selectors
from safedist._cli.recipe import Recipe
from safedist._cli.references import References, is_reference
from safedist._cli.run_section import run_config
from safedist._cli.saving import recipe_text
from safedist._cli.targets import locate
from safedist._cli.tree import MISSING, TARGET, Key, dotted, is_node, walk
from safedist._runtime.randomness import seed_streams
from safedist._wording import listing
from safedist.config import TrainerConfig
from safedist.errors import SafedistError
from safedist.trainer import SafeTrainer

_HANDED = {
    "trainer": ("model", "optimizer", "train_loader", "config", "scheduler", "val_loader", "metrics"),
    "optimizer": ("params",),
    "scheduler": ("optimizer",),
}
_NOT_FROM_DATA = "cannot use ${dataset:...} or ${steps:...}: they come from the data."


def build_trainer(recipe: Recipe) -> Any:
    return Builder(recipe).trainer()


def early_config(recipe: Recipe, *names: str) -> TrainerConfig:
    """Those settings of `run` that are needed before the data is built, with defaults for the rest."""

    def refuse() -> NoReturn:
        raise SafedistError(f"{listing(f'run.{name}' for name in names)} {_NOT_FROM_DATA}")

    references, written = References(recipe.values, refuse), recipe.values["run"]
    return run_config({name: references.resolve("run", name) for name in names if name in written} | {"max_steps": 1})


class Builder:
    """Checks the whole recipe before it builds any of it, since reading data and fetching weights take time."""

    def __init__(self, recipe: Recipe) -> None:
        sys.path[:0] = [folder for folder in recipe.import_paths if folder not in sys.path]
        invalidate_caches()
        self._recipe, self._nodes = recipe, Nodes(recipe.typed)
        self._references = References(recipe.values, lambda: self.data)
        self._building_data = False
        self._check()

    def _check(self) -> None:
        values = self._recipe.values
        outermost: dict[Key, Any] = {}
        for name in ("trainer", "data", "model"):
            require_node(values[name], (name,))
            outermost[name,] = values[name]
        _require_trainer(locate(self._references.resolve("trainer", TARGET), "trainer"))
        for name in ("optimizer", "scheduler", "metrics"):
            if values.get(name) or name == "optimizer":
                outermost |= named_nodes(self._without_nulls(values[name]), name)
        for key, node in walk(values):
            if is_node(node) and not is_reference(node[TARGET]) and node[TARGET] != MISSING:
                own = without_selectors(node) if key[0] == "optimizer" and key in outermost else node
                self._nodes.check(own, key, _HANDED.get(str(key[0]), ()) if key in outermost else ())
        if missing := [dotted(key) for key, value in walk(values) if value == MISSING]:
            raise SafedistError(f"the recipe needs {listing(missing)}. Add {missing[0]}=... to the command.")
        if not any(is_reference(value) for _, value in walk(values["run"])):
            run_config(values["run"])

    @staticmethod
    def _without_nulls(section: Any) -> Any:
        """`metrics.accuracy=null` takes out an entry of the recipe that is extended."""
        if not section or is_node(section):
            return section
        return {name: node for name, node in section.items() if node is not None}

    def _section(self, name: str) -> Any:
        return self._without_nulls(self._references.resolve(name)) if name in self._recipe.values else None

    def _seed(self) -> None:
        seed_streams(early_config(self._recipe, "seed").seed % 2**32)

    @cached_property
    def data(self) -> Any:
        if self._building_data:
            raise SafedistError(f"data {_NOT_FROM_DATA}")
        self._building_data = True
        try:
            self._seed()
            data = self._nodes.call(self._section("data"), ("data",))
        finally:
            self._building_data = False
        if not hasattr(data, "train_loader"):
            raise SafedistError(f"data: {type(data).__name__} has no train_loader. Give it one, and a val_loader.")
        return data

    def trainer(self, *, lazy_data: bool = False) -> Any:
        """With `lazy_data`, the data set is read only if the trainer asks for it."""
        loaders: Any = (
            [LazyLoader(lambda: self.data.train_loader), LazyLoader(lambda: getattr(self.data, "val_loader", None))]
            if lazy_data
            else [self.data.train_loader, getattr(self.data, "val_loader", None)]
        )
        config, model_node = run_config(self._section("run")), self._section("model")
        self._seed()
        model = self._nodes.call(model_node, ("model",))
        if not isinstance(model, nn.Module):
            raise SafedistError(f"model: {model_node[TARGET]} gave {type(model).__name__}, not a torch.nn.Module.")
        optimizer = build_optimizers(self._section("optimizer"), model, self._nodes)
        optional = {
            "scheduler": build_schedulers(self._section("scheduler"), optimizer, self._nodes),
            "val_loader": loaders[1],
            "metrics": self._nodes.build(self._section("metrics") or None, ("metrics",)),
        }
        given = {name: value for name, value in optional.items() if value is not None}
        trainer = self._nodes.call(
            self._section("trainer"), ("trainer",), model, optimizer, loaders[0], config, **given
        )
        _require_trainer(type(trainer))
        trainer._recipe_text = recipe_text(self._recipe, self._references)
        return trainer


def _require_trainer(target: Any) -> None:
    if isinstance(target, type) and not issubclass(target, SafeTrainer):
        raise SafedistError(f"trainer: {target.__name__} is not a subclass of safedist.SafeTrainer.")


class LazyLoader:
    """Stands in for a loader until something is asked of it."""

    def __init__(self, load: Callable[[], Any]) -> None:
        self._load = load

    def __iter__(self) -> Iterator[Any]:
        return iter(self._load() or ())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._load(), name)
