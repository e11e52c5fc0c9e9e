"""A recipe's files: merging them with each other and with the command line, and the copy that a run keeps."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cache
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from safedist._cli.recipe.parsing import Override, dump_yaml, names_a_folder, parse_override, read_yaml
from safedist._cli.recipe.references import References, refuse_growth
from safedist._cli.recipe.tree import (
    TARGET,
    Key,
    dotted,
    escaped,
    is_node,
    is_plain,
    is_reference,
    map_leaves,
    merged,
    nearest_key,
    walk,
)
from safedist._wording import suggestion
from safedist.config import TrainerConfig
from safedist.errors import SafedistError

SECTIONS = ("trainer", "data", "model", "optimizer", "scheduler", "metrics", "run")
RUN_KEYS = [field.name for field in fields(TrainerConfig)]
MOST_EXTENDS = 32
_KEYS = (*SECTIONS, "extends", "import_paths", "follows")
_WHOLE_REFERENCE = re.compile(r"\$\{(\w[\w.]*|steps:\w+)\}")
_STEPS_DEPEND_ON = ("data", "run.max_steps", "run.max_epochs", "run.accumulation_steps")


@dataclass
class Recipe:
    values: dict[str, Any]
    import_paths: list[str]
    # What was typed for each key on the command line, for a parameter that wants `1.10` or `no` as text.
    typed: dict[str, str]


def load_recipe(name_or_path: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    changes = [parse_override(argument) for argument in overrides]
    values, import_paths = _read(_find(str(name_or_path), Path(), "there is no recipe"), [])
    _follow_again(values, changes)
    # A new _target_ empties its node, and must not take the other overrides with it.
    for change in sorted(changes, key=lambda change: change.key[-1] != TARGET):
        if change.key[0] not in SECTIONS:
            raise SafedistError(f"{dotted(change.key)} is not a key. {_nearest(dotted(change.key), values)}")
        _apply_override(values, change.key, change.value)
    _check_sections(values)
    refuse_growth(values)
    typed = {dotted(change.key): change.text for change in changes}
    return Recipe(values, list(dict.fromkeys([*import_paths, os.getcwd()])), typed)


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


def _read(path: Path, children: list[Path]) -> tuple[dict[str, Any], list[str]]:
    """The recipe's values over those of its ancestors, and the folders that their modules may be in."""
    chain = [*children, path]
    if any(path.samefile(child) for child in children):
        raise SafedistError(f"extends goes in a loop: {' -> '.join(map(str, chain))}. Remove one of them.")
    if len(children) > MOST_EXTENDS:
        raise SafedistError(f"{chain[0]} has a chain of more than {MOST_EXTENDS} extends, the limit of a recipe.")
    values = read_yaml(path)
    if not isinstance(values, dict):
        raise SafedistError(f"{path} is not a recipe: it has no keys. `safedist recipes reid/small` prints one.")
    for name in values:
        if name not in _KEYS:
            raise SafedistError(f"{path}: {name} is not a key. {_nearest(str(name), values)}")
    if isinstance(values.get("trainer"), str):
        values["trainer"] = {TARGET: values["trainer"]}
    if values.get("run") is None:
        values["run"] = {}

    parent, listed = values.pop("extends", None), values.pop("import_paths", None) or []
    if not isinstance(listed, list) or not all(isinstance(folder, str) for folder in listed):
        raise SafedistError(f"{path}: import_paths must be a list of folders, not {listed!r}.")
    folders = [] if path in shipped_recipes().values() else [os.path.abspath(path.parent / f) for f in ["", *listed]]
    if parent is None:
        return values, folders
    if not isinstance(parent, str):
        raise SafedistError(f"{path}: extends must be one shipped name or path, not {parent!r}.")
    base, base_folders = _read(_find(parent, path.parent, f"{path} extends a recipe that is not there:", path), chain)
    base.pop("follows", None)
    named = values.get("optimizer")
    if is_node(base.get("optimizer")) and isinstance(named, dict) and named and all(map(is_node, named.values())):
        # Several optimizers take the place of one. Their schedulers may do the same.
        del base["optimizer"]
        if isinstance(values.get("scheduler"), dict) and values["scheduler"].keys() & named.keys():
            base.pop("scheduler", None)
    return merged(base, values), folders + base_folders


def _follow_again(values: dict[str, Any], changes: list[Override]) -> None:
    """A saved recipe holds values in place of references. One whose source is overridden is a reference again."""
    follows = values.pop("follows", None) or {}
    if not isinstance(follows, dict):
        raise SafedistError(f"follows must map keys to the keys that they follow, not {follows!r}.")
    changed = [f"{dotted(change.key)}." for change in changes]
    for key, source in follows.items():
        sources = [f"{name}." for name in (_STEPS_DEPEND_ON if str(source).startswith("steps:") else [source])]
        if any(one.startswith(other) or other.startswith(one) for one in sources for other in changed):
            _apply_override(values, tuple(str(key).split(".")), f"${{{source}}}")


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


def _apply_override(values: dict[str, Any], key: Key, value: Any) -> None:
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
            holder[name] = merged(old, value)
        elif old is None:
            holder[name] = {}
        holder = holder[name]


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


def load_run(run: Path, overrides: Sequence[str]) -> Recipe:
    """The recipe of a finished run, without what only served to start its training."""
    if not os.path.isfile(run / "recipe.yaml"):
        problem = "has no recipe.yaml" if os.path.isdir(run) else "is not a folder"
        raise SafedistError(f"{run} {problem}. Give the folder of a run that `safedist launch RECIPE` made.")
    recipe = load_recipe(run / "recipe.yaml", overrides)
    recipe.values["scheduler"] = None
    recipe.values["run"] |= {"output_dir": escaped(str(run)), "init_from": None, "trackers": []}
    if "pretrained" in recipe.values["model"]:
        recipe.values["model"]["pretrained"] = False
    return recipe
