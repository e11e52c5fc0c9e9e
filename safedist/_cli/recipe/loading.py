"""A recipe's files, and how they merge with each other and with the command line."""

import os
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from safedist._cli.recipe.parsing import Override, parse_override, read_yaml
from safedist._cli.recipe.references import refuse_growth
from safedist._cli.recipe.tree import (
    TARGET,
    Inherited,
    Key,
    dotted,
    escaped,
    is_node,
    merged,
    nearest_key,
    settings_in,
    walk,
)
from safedist._cli.recipe.trust import Distrust
from safedist._wording import suggestion
from safedist.config import TrainerConfig
from safedist.errors import SafedistError

SECTIONS = ("trainer", "data", "model", "optimizer", "scheduler", "metrics", "run")
RUN_KEYS = [field.name for field in fields(TrainerConfig)]
ENDS = ("max_steps", "max_epochs")
MOST_EXTENDS = 32
STORED = "recipe.yaml"
FORMAT = 2
_KEYS = (*SECTIONS, "extends", "import_paths", "follows", "format", "origin")
_STEPS_DEPEND_ON = ("data", "run.max_steps", "run.max_epochs", "run.accumulation_steps")
Values = dict[str, Any]


@dataclass(frozen=True)
class Recipe:
    """The layers of a recipe, from the lowest up. They stay apart until the classes that they name can be imported."""

    shipped_name: str | None
    shipped: list[Values]
    own: list[Values]
    overrides: list[Override]
    import_paths: list[str]
    fixed: dict[Key, Any] = field(default_factory=dict)
    """What the command itself has set."""
    distrust: Distrust | None = None
    also_given: Sequence[str] = ()
    """The user's keys, where the layers have been merged already."""

    @cached_property
    def values(self) -> Values:
        """The recipe as far as it is known without importing anything: a subclass lacks its parent's keys."""
        return self.composed(lambda *_: {})

    def merged_files(self, inherited: Inherited) -> Values:
        values: Values = {"run": {}}
        for layer in deepcopy([*self.shipped, *self.own]):
            _make_way(values, layer)
            values = merged(values, {name: layer[name] for name in SECTIONS if name in layer}, inherited)
        return values

    def composed(self, inherited: Inherited) -> Values:
        values = self.merged_files(inherited)
        _make_way(values, {"run": {key[1]: value for key, value in self._overridden() if key[:-1] == ("run",)}})
        # A new _target_ may empty its node, and must not take the other overrides with it.
        for change in sorted(self.overrides, key=lambda change: change.key[-1] != TARGET):
            if change.key[0] not in SECTIONS:
                raise SafedistError(f"{dotted(change.key)} is not a key. {_nearest(dotted(change.key), values)}")
            apply_override(values, change.key, deepcopy(change.value), inherited)
        for key, value in self.fixed.items():
            apply_override(values, key, value)
        _check_sections(values)
        return {name: values[name] for name in SECTIONS if name in values}

    def with_run(self, **settings: Any) -> "Recipe":
        return replace(self, fixed=self.fixed | {("run", name): value for name, value in settings.items()})

    @property
    def given(self) -> Values:
        """What the user has set, in files or on the command line, by its dotted key."""
        in_files = [pair for layer in self.own for pair in settings_in(layer) if pair[0][0] in SECTIONS]
        return {dotted(key): value for key, value in [*in_files, *self._overridden()]}

    def _overridden(self) -> list[tuple[Key, Any]]:
        return [pair for change in self.overrides for pair in settings_in(change.value, change.key)]


def _make_way(values: Values, layer: Values) -> None:
    """Takes out what the layer replaces, though it has other keys."""
    if isinstance(values["run"], dict) and any(layer["run"].get(end) is not None for end in ENDS):
        values["run"] = {name: value for name, value in values["run"].items() if name not in ENDS}
    named = layer.get("optimizer")
    if is_node(values.get("optimizer")) and isinstance(named, dict) and named and all(map(is_node, named.values())):
        # Several optimizers take the place of one. Their schedulers may do the same.
        del values["optimizer"]
        if isinstance(layer.get("scheduler"), dict) and layer["scheduler"].keys() & named.keys():
            values.pop("scheduler", None)


def load_recipe(name_or_path: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    changes = [parse_override(argument) for argument in overrides]
    files = _read_chain(_find(str(name_or_path), Path(), "there is no recipe"))
    names = {path: name for name, path in shipped_recipes().items()}
    shipped = {names[path]: layer for path, layer in files.items() if path in names}
    own = {path: layer for path, layer in files.items() if path not in names}
    folders = [os.path.abspath(path.parent / one) for path in own for one in ["", *own[path]["import_paths"]]]
    follow_again(next(iter(files.values())), changes)
    recipe = Recipe(
        shipped_name=next(iter(shipped), None),
        shipped=[*reversed(shipped.values())],
        own=[*reversed(own.values())],
        overrides=changes,
        import_paths=list(dict.fromkeys([*folders, os.getcwd()])),
    )
    refuse_growth(recipe.values)
    return recipe


def load_run(run: Path, overrides: Sequence[str], trust: bool = False) -> Recipe:
    """The recipe of a finished run, without what only served its training."""
    if not os.path.isfile(run / STORED):
        problem = f"has no {STORED}" if os.path.isdir(run) else "is not a folder"
        raise SafedistError(f"{run} {problem}. Give the folder of a run that `safedist launch RECIPE` made.")
    recipe = load_recipe(run / STORED, overrides)
    for layer in recipe.own:
        for _, node in walk(layer.get("model")):
            if isinstance(node, dict) and "pretrained" in node:
                node["pretrained"] = False
    recipe = replace(recipe, fixed={("scheduler",): None})
    if not trust:
        typed = {value for key, value in recipe._overridden() if key[-1] == TARGET or key == ("trainer",)}
        cure = "If you trust whoever made the run, add --trust (in Python, trust=True)."
        recipe = replace(recipe, import_paths=[], distrust=Distrust(run.resolve(), frozenset(map(str, typed)), cure))
    return recipe.with_run(output_dir=escaped(str(run)), init_from=None, trackers=[], profile=None)


def _find(name: str, folder: Path, complaint: str, child: Path | None = None) -> Path:
    path, shipped = folder / os.path.expanduser(name), shipped_recipes().get(name.removesuffix(".yaml"))
    # The user's own demo.yaml may extend the shipped one.
    if os.path.exists(path) and not os.path.isdir(path) and not (shipped and child and path.samefile(child)):
        return path
    if shipped:
        return shipped
    nearby = [str(Path(name).parent / file.name) for file in path.parent.glob("*.y*ml")]
    if os.path.isfile(path / "recipe.yaml"):
        raise SafedistError(f"{complaint} {name}: that is a run folder. Did you mean {Path(name, 'recipe.yaml')}?")
    raise SafedistError(f"{complaint} {name}. {suggestion(name, [*nearby, *shipped_recipes()])}")


def _read_chain(path: Path) -> dict[Path, Values]:
    """The file, and then each that the one before extends."""
    files = {path: read_layer(path)}
    while (parent := files[path].get("extends")) is not None:
        if not isinstance(parent, str):
            raise SafedistError(f"{path}: extends must be one shipped name or path, not {parent!r}.")
        path = _find(parent, path.parent, f"{path} extends a recipe that is not there:", path)
        if any(path.samefile(child) for child in files):
            raise SafedistError(f"extends goes in a loop: {' -> '.join(map(str, [*files, path]))}. Remove one of them.")
        if len(files) > MOST_EXTENDS:
            raise SafedistError(
                f"{next(iter(files))} has a chain of more than {MOST_EXTENDS} extends, the limit of a recipe."
            )
        files[path] = read_layer(path)
    return files


def read_layer(path: Path) -> Values:
    values = read_yaml(path)
    if not isinstance(values, dict):
        raise SafedistError(f"{path} is not a recipe: it has no keys. `safedist recipes reid/small` prints one.")
    for name in values:
        if name not in _KEYS:
            raise SafedistError(f"{path}: {name} is not a key. {_nearest(str(name), values)}")
    if isinstance(values.get("trainer"), str):
        values["trainer"] = {TARGET: values["trainer"]}
    for name in ("run", "follows", "origin"):
        values[name] = values.get(name) or {}
        if not isinstance(values[name], dict):
            raise SafedistError(f"{path}: {name} must hold keys and values, not {values[name]!r}.")
    listed = values["import_paths"] = values.get("import_paths") or []
    if not isinstance(listed, list) or not all(isinstance(folder, str) for folder in listed):
        raise SafedistError(f"{path}: import_paths must be a list of folders, not {listed!r}.")
    is_stored = path.name == STORED and any(
        path.with_name(name).exists() for name in ("checkpoints", "model.safetensors")
    )
    if (found := values.setdefault("format", 1 if is_stored else FORMAT)) not in range(1, FORMAT + 1):
        raise SafedistError(f"{path} has format {found}, and this safedist reads up to {FORMAT}. Upgrade safedist.")
    return values


def follow_again(stored: Values, changes: list[Override] | None = None) -> None:
    """A stored recipe holds values in place of references. This puts back those whose source is changed, or all."""
    changed = [f"{dotted(change.key)}." for change in changes or []]
    for key, source in stored["follows"].items():
        sources = [f"{name}." for name in (_STEPS_DEPEND_ON if str(source).startswith("steps:") else [source])]
        if changes is None or any(
            one.startswith(other) or other.startswith(one) for one in sources for other in changed
        ):
            apply_override(stored, tuple(str(key).split(".")), f"${{{source}}}")


def _nearest(key: str, values: dict[str, Any]) -> str:
    known = [*(dotted(inner) for inner, _ in walk(values) if len(inner) > 1), *(f"run.{name}" for name in RUN_KEYS)]
    if same_name := [name for name in known if name.endswith(f".{key}")]:
        return f"Did you mean {same_name[0]}?"
    if "." in key:
        section, _, rest = key.partition(".")
        return suggestion(key, [f"{name}.{rest}" for name in SECTIONS if section[:2] == name[:2]] or SECTIONS)
    return suggestion(key, [*SECTIONS, "extends"])


def _check_sections(values: dict[str, Any]) -> None:
    for name in SECTIONS:
        section = values.get(name)
        if section is None and name not in ("scheduler", "metrics"):
            raise SafedistError(f"the recipe has no {name}. Add it, or extend a recipe that has one.")
        if section is not None and not isinstance(section, dict):
            raise SafedistError(f"{name} must hold keys and values, not {section!r}.")
    for name in values["run"]:
        if name not in RUN_KEYS:
            raise SafedistError(f"run.{name} is not a key. {nearest_key(('run', name), RUN_KEYS)}")


@cache
def shipped_recipes() -> dict[str, Path]:
    """Each recipe's file by its name, such as `reid/small`."""
    # A wheel holds them inside the package, and a checkout beside it.
    packaged = Path(__file__).parent / "shipped"
    folder = packaged if packaged.is_dir() else Path(__file__).parents[3] / "recipes"
    return {path.relative_to(folder).with_suffix("").as_posix(): path for path in sorted(folder.rglob("*.yaml"))}


def apply_override(values: dict[str, Any], key: Key, value: Any, inherited: Inherited = lambda *_: {}) -> None:
    if key == ("trainer",) and isinstance(value, str):
        value = {TARGET: value}
    if key[-1] == TARGET and len(key) > 1:
        key, value = key[:-1], {TARGET: value}
    holder: Any = values
    for depth, part in enumerate(key):
        if isinstance(holder, list) and str(part).isdecimal() and int(part) < len(holder):
            name: Any = int(part)
            old = holder[name]
        elif isinstance(holder, dict):
            name = int(part) if str(part).isdecimal() and int(part) in holder else part
            old = holder.get(name)
        else:
            raise SafedistError(f"cannot set {dotted(key)}: {dotted(key[:depth])} is {holder!r}, which has no {part}.")
        if depth == len(key) - 1:
            holder[name] = merged(old, value, inherited)
        elif old is None:
            holder[name] = {}
        holder = holder[name]
