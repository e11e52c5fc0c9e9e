"""The recipe with which a stored run goes on: its own values for what is shipped, and no change that nobody chose."""

import os
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, NamedTuple

from safedist._cli.recipe.building import Builder, nodes_of
from safedist._cli.recipe.loading import ENDS, SECTIONS, STORED, Recipe, Values, follow_again
from safedist._cli.recipe.migrations import upgraded
from safedist._cli.recipe.nodes import signature_of
from safedist._cli.recipe.references import References
from safedist._cli.recipe.storing import names_a_path, with_whole_paths
from safedist._cli.recipe.tree import TARGET, Key, dotted, is_node, is_reference, walk
from safedist._cli.recipe.trust import Distrust
from safedist._run.settings import DECISIVE
from safedist._runtime.environment import has_other_machines
from safedist.config import TrainerConfig
from safedist.errors import SafedistError

# These say how fast the same model is trained, or how its results are drawn.
_FREE = {
    "data": ("workers", "num_workers", "val_batch_size", "pin_memory", "prefetch_factor", "persistent_workers"),
    "trainer": ("draw_threshold", "cudnn_benchmark", "match_inputs"),
    "optimizer": ("fused", "foreach"),
}
_FOR_ONE_LAUNCH = ("output_dir", "init_from", "max_time", "trackers", "profile")
_ABSENT: Any = type("Absent", (), {"__repr__": lambda _: "not set"})()


class _Change(NamedTuple):
    key: Key
    saved: Any
    new: Any


def resumed(recipe: Recipe, stored: Values, run: Path, choice: str | None) -> Recipe:
    """`stored` is the run's recipe, and `choice` is `resume_settings`."""
    known = frozenset(
        str(value) for key, value in walk([recipe.shipped, recipe.own, recipe.values]) if key[-1:] == (TARGET,)
    )
    cure = f"If you trust whoever made the run, launch {run / STORED} itself."
    recipe = replace(recipe, distrust=Distrust(run.resolve(), known, cure, is_whole=False))
    stored = upgraded(stored, nodes_of(recipe))
    following = deepcopy(stored)
    follow_again(following)
    recipe = _over_its_own_values(recipe, following)
    builder = Builder(recipe)
    changes = list(_RecipeDiff(stored, following, builder).changes())
    if changes and choice is None:
        lines = [f"  {dotted(key)}: saved {saved!r:.200}, now {new!r:.200}" for key, saved, new in changes]
        raise SafedistError(
            "\n".join([f"resuming {run} with these settings would train another model:", *lines])
            + "\nAdd run.resume_settings=saved to keep the saved values, or run.resume_settings=new to change them."
        )
    if not changes or choice == "new":
        return recipe
    values = deepcopy(builder.values)
    for key in [*(change.key for change in changes), ("run", "monitor_mode")]:
        _copy(key, following, values)
    # The run's own keys stay the user's, so that the same command finds the same differences again.
    return replace(
        recipe,
        shipped=[values],
        own=[],
        overrides=[],
        fixed={},
        also_given=[*stored["origin"].get("given", []), *recipe.given],
    )


def _over_its_own_values(recipe: Recipe, stored: Values) -> Recipe:
    """The stored recipe takes the place of the shipped one, which may have changed since."""
    origin = stored["origin"]
    if origin.get("shipped", recipe.shipped_name) != recipe.shipped_name:
        return recipe
    base = {name: deepcopy(stored[name]) for name in SECTIONS if name in stored}
    shipped = Recipe(None, recipe.shipped, [], [], []).merged_files(lambda *_: {})
    given, ends = recipe.given, [f"run.{end}" for end in ENDS]
    dropped = {str(key) for key in origin.get("given", [])} - given.keys()
    for key in sorted(dropped | set(ends if dropped & set(ends) else [])):
        _copy(tuple(key.removesuffix(f".{TARGET}").split(".")), shipped, base)
    for name in _FOR_ONE_LAUNCH:
        _copy(("run", name), shipped, base)
    recipe = replace(recipe, shipped=[base])
    # An end that is given again, unchanged, does not replace the other one that the run has had.
    if all(base["run"].get(end) == value for end in ENDS if (value := recipe.values["run"].get(end)) is not None):
        kept = [end for end in ENDS if end in base["run"] and given.get(f"run.{end}", _ABSENT) is not None]
        recipe = recipe.with_run(**{end: base["run"][end] for end in kept})
    return recipe


def _copy(key: Key, source: Any, target: dict[Any, Any]) -> None:
    """Makes the target hold what the source has at the key, be it nothing. A list goes whole."""
    name, *rest = key
    value = source.get(name, _ABSENT) if isinstance(source, dict) else _ABSENT
    if rest and isinstance(target.get(name), dict) and (value is _ABSENT or isinstance(value, dict)):
        _copy(tuple(rest), value, target[name])
    elif value is _ABSENT:
        target.pop(name, None)
    else:
        target[name] = deepcopy(value)


class _RecipeDiff:
    def __init__(self, stored: Values, following: Values, builder: Builder) -> None:
        self._builder, self._stored, self._following = builder, stored, following
        self._saved = with_whole_paths(References(stored).resolve_where_possible())
        self._new = with_whole_paths(References(builder.values).resolve_where_possible())

    def changes(self) -> Iterator[_Change]:
        for name in ("trainer", "data", "model", "optimizer", "scheduler"):
            yield from self._compare((name,), self._saved.get(name) or None, self._new.get(name) or None)
        for name in ("seed", *DECISIVE):
            default = getattr(TrainerConfig, name)
            yield from self._compare(
                ("run", name), *(one["run"].get(name, default) for one in (self._saved, self._new))
            )

    def _compare(self, key: Key, saved: Any, new: Any) -> Iterator[_Change]:
        if isinstance(saved, dict) and isinstance(new, dict) and saved.get(TARGET) == new.get(TARGET):
            defaults = self._defaults(new, key)
            for name in (name for name in saved | new if name not in _FREE.get(str(key[0]), ())):
                default = defaults.get(name, _ABSENT)
                yield from self._compare((*key, name), saved.get(name, default), new.get(name, default))
        elif saved != new and not self._may_differ(key, saved):
            was, written = _at(key, self._stored, saved), _at(key, self._builder.values, new)
            # As they are written, since a reference may stand for a secret.
            yield _Change(key, was if is_reference(was) or "oc.env" not in str(written) else "another value", written)

    def _defaults(self, node: Values, key: Key) -> Values:
        if not is_node(node) or is_reference(node[TARGET]):
            return {}
        parameters = signature_of(self._builder.nodes.locate(node[TARGET], key)).parameters
        defaults = {
            name: one.default
            for name, one in parameters.items()
            if one.default is not one.empty and one.default is not ...
        }
        return {name: list(value) if isinstance(value, tuple) else value for name, value in defaults.items()}

    def _may_differ(self, key: Key, saved: Any) -> bool:
        written = _at(key, self._builder.values, None)
        # The source of a reference is compared in its own place, and the data answers for what comes from it.
        if written == _at(key, self._following, _ABSENT) or "${dataset:" in str(_at(key, self._new, None)):
            return True
        if not (isinstance(saved, str) and names_a_path(key, saved) and os.path.isabs(saved)):
            return False
        data = self._builder.nodes.locate(self._new["data"][TARGET], ("data",))
        # Each of several machines may keep its files in a place of its own.
        return has_other_machines() or not os.path.exists(saved) or (key[0] == "data" and hasattr(data, "data_changes"))


def _at(key: Key, values: Values, default: Any) -> Any:
    try:
        return reduce(getitem, key, values)  # type: ignore[arg-type]
    except (KeyError, TypeError):
        return default
