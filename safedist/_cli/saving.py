"""The recipe.yaml of a run folder: writing it, and loading it again for `eval` and `predict`."""

import os
import re
from collections.abc import Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from safedist._cli.overrides import names_a_folder
from safedist._cli.parsing import dump_yaml
from safedist._cli.recipe import SECTIONS, Recipe, load_recipe
from safedist._cli.references import References, escaped, is_reference
from safedist._cli.tree import Key, dotted, is_plain, map_leaves
from safedist.errors import SafedistError

_WHOLE_REFERENCE = re.compile(r"\$\{(\w[\w.]*|steps:\w+)\}")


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
