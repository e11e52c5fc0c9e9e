"""From a recipe to a trainer, with its data, model, optimizers and schedulers."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cached_property
from importlib import invalidate_caches
from typing import Any, NoReturn

from torch import nn

from safedist._cli.recipe.loading import Recipe
from safedist._cli.recipe.migrations import upgraded
from safedist._cli.recipe.nodes import SELECTORS, Nodes, require_node, signature_of, unknown_key
from safedist._cli.recipe.references import References, run_config
from safedist._cli.recipe.storing import recipe_text
from safedist._cli.recipe.tree import MISSING, TARGET, Key, dotted, is_node, is_reference, walk
from safedist._runtime.randomness import seed_streams
from safedist._wording import listing, suggestion
from safedist.config import TrainerConfig
from safedist.errors import SafedistError
from safedist.trainer import SafeTrainer

_HANDED = {
    "trainer": ("model", "optimizer", "train_loader", "config", "scheduler", "val_loader", "metrics"),
    "optimizer": ("params",),
    "scheduler": ("optimizer",),
}
_NOT_FROM_DATA = "cannot use ${dataset:...} or ${steps:...}: they come from the data."
Parameters = dict[str, nn.Parameter]


def early_config(recipe: Recipe, *names: str) -> TrainerConfig:
    """Those settings of `run` that are needed before the data is built, with defaults for the rest."""

    def refuse() -> NoReturn:
        raise SafedistError(f"{listing(f'run.{name}' for name in names)} {_NOT_FROM_DATA}")

    references, written = References(recipe.values, refuse), recipe.values["run"]
    return run_config({name: references.resolve("run", name) for name in names if name in written} | {"max_steps": 1})


def nodes_of(recipe: Recipe) -> Nodes:
    """Makes the recipe's modules importable."""
    sys.path[:0] = [folder for folder in recipe.import_paths if folder not in sys.path]
    invalidate_caches()
    return Nodes({dotted(change.key): change.text for change in recipe.overrides}, recipe.distrust)


class Builder:
    """Checks the whole recipe before it builds any of it, since reading data and fetching weights take time."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self.nodes = recipe, nodes_of(recipe)
        layers = [upgraded(layer, self.nodes) for layer in recipe.own]
        self.values = replace(recipe, own=layers).composed(self.nodes.inherited)
        self._references = References(
            self.values, lambda: self.data, is_trusted=not (recipe.distrust and recipe.distrust.is_whole)
        )
        self._building_data = False
        self._check()

    def _check(self) -> None:
        values = self.values
        outermost: dict[Key, Any] = {}
        for name in ("trainer", "data", "model"):
            require_node(values[name], (name,))
            outermost[name,] = values[name]
        _require_trainer(self.nodes.locate(self._references.resolve("trainer", TARGET), ("trainer",)))
        for name in ("optimizer", "scheduler", "metrics"):
            if values.get(name) or name == "optimizer":
                outermost |= _named_nodes(self._without_nulls(values[name]), name)
        for key, node in walk(values):
            if is_node(node) and not is_reference(node[TARGET]) and node[TARGET] != MISSING:
                own = _without_selectors(node) if key[0] == "optimizer" and key in outermost else node
                self.nodes.check(own, key, _HANDED.get(str(key[0]), ()) if key in outermost else ())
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
        return self._without_nulls(self._references.resolve(name)) if name in self.values else None

    def _seed(self) -> None:
        seed_streams(early_config(self._recipe, "seed").seed % 2**32)

    @cached_property
    def data(self) -> Any:
        if self._building_data:
            raise SafedistError(f"data {_NOT_FROM_DATA}")
        self._building_data = True
        try:
            self._seed()
            data = self.nodes.call(self._section("data"), ("data",))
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
        model = self.nodes.call(model_node, ("model",))
        if not isinstance(model, nn.Module):
            raise SafedistError(f"model: {model_node[TARGET]} gave {type(model).__name__}, not a torch.nn.Module.")
        optimizer = _optimizers(self._section("optimizer"), model, self.nodes)
        optional = {
            "scheduler": _schedulers(self._section("scheduler"), optimizer, self.nodes),
            "val_loader": loaders[1],
            "metrics": self.nodes.build(self._section("metrics") or None, ("metrics",)),
        }
        given = {name: value for name, value in optional.items() if value is not None}
        trainer = self.nodes.call(self._section("trainer"), ("trainer",), model, optimizer, loaders[0], config, **given)
        _require_trainer(type(trainer))
        if not lazy_data:
            trainer._recipe_text = recipe_text(self._recipe, self.values, self._references)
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


def _named_nodes(section: Any, name: str) -> dict[Key, dict[str, Any]]:
    """The section's only node, or each of those that it names."""
    if not is_node(section) and not (section and all(isinstance(node, dict) for node in section.values())):
        require_node(section, (name,))
    nodes: dict[Key, Any] = {(name,): section} if is_node(section) else {(name, n): v for n, v in section.items()}
    for key, node in nodes.items():
        require_node(node, key)
    return nodes


def _without_selectors(node: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in node.items() if name not in SELECTORS}


def _optimizers(section: dict[str, Any], model: nn.Module, nodes: Nodes) -> Any:
    built = {
        key[-1]: nodes.call(_without_selectors(node), key, _groups(node, key, model, nodes))
        for key, node in _named_nodes(section, "optimizer").items()
    }
    return built["optimizer"] if is_node(section) else built


def _groups(node: dict[str, Any], key: Key, model: nn.Module, nodes: Nodes) -> list[Any]:
    """A parameter goes to the first group that names it. The rest, which have the optimizer's settings, come first."""
    rest = _select(dict(model.named_parameters()), node.get("params") or "*", (*key, "params"))
    written = node.get("groups") or []
    if not isinstance(written, list) or not all(isinstance(group, dict) and "params" in group for group in written):
        raise SafedistError(f'{dotted(key)}.groups must be a list like [{{params: "backbone.*", lr_factor: 0.1}}].')
    if not written:
        return list(rest.values())
    signature = signature_of(nodes.locate(node[TARGET], key))
    groups = []
    for index, group in enumerate(written):
        place = (*key, "groups", index)
        chosen = _select(rest, group["params"], (*place, "params"))
        rest = {name: parameter for name, parameter in rest.items() if name not in chosen}
        settings: dict[str, Any] = {"params": list(chosen.values())}
        for name, value in _without_selectors(group).items():
            if name not in (*signature.parameters, "lr_factor") and not signature.takes_any_key:
                raise unknown_key((*place, name), node[TARGET], [*signature.parameters, "lr_factor"])
            settings[name] = nodes.argument(value, signature.parameters.get(name), (*place, name))
        # A rate of the group's own wins, so that `groups.0.lr=1e-4` works on a group that has a factor.
        if (factor := settings.pop("lr_factor", None)) is not None and settings.get("lr") is None:
            rate = signature.parameters.get("lr")
            base = nodes.argument(node.get("lr", rate and rate.default), rate, (*key, "lr"))
            if not isinstance(base, int | float) or type(factor) not in (int, float) or factor < 0:
                raise SafedistError(
                    f"{dotted(place)}.lr_factor is {factor!r}. Give it and {dotted(key)}.lr each a number from 0 up."
                )
            settings["lr"] = base * factor
        groups.append(settings)
    return [{"params": list(rest.values())}, *groups] if rest else groups


def _select(parameters: Parameters, patterns: Any, key: Key) -> Parameters:
    chosen: set[str] = set()
    for pattern in map(str, patterns if isinstance(patterns, list) else [patterns]):
        found = {name for name in parameters if fnmatchcase(name, pattern) or name.startswith(f"{pattern}.")}
        if not found:
            modules = dict.fromkeys(name.partition(".")[0] + ".*" * ("." in name) for name in parameters)
            raise SafedistError(f"{dotted(key)}: no parameter is left for {pattern!r}. {suggestion(pattern, modules)}")
        chosen |= found
    return {name: parameter for name, parameter in parameters.items() if name in chosen}


def _schedulers(section: dict[str, Any] | None, optimizers: Any, nodes: Nodes) -> Any:
    if not section:
        return None

    def build(node: dict[str, Any], optimizer: Any, *name: str) -> Any:
        key = ("scheduler", *name)
        by_name = "optimizer" in signature_of(nodes.locate(node[TARGET], key)).parameters
        # The schedulers inside a SequentialLR need the optimizer too.
        return nodes.call(node, key, *[] if by_name else [optimizer], offered={"optimizer": optimizer})

    names = list(optimizers) if isinstance(optimizers, dict) else []
    if is_node(section):
        return {name: build(section, optimizers[name]) for name in names} or build(section, optimizers)
    for name in section:
        if name not in names:
            cure = f"The optimizers are {listing(names)}." if names else "With one optimizer, leave out the name."
            raise SafedistError(f"scheduler.{name} has no optimizer of that name. {cure}")
    return {name: build(node, optimizers[name], name) for name, node in section.items()}
