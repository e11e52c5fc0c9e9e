"""The recipe.yaml that a run keeps: it works from any folder, and holds nothing that came from the environment."""

import os
import re
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple

from safedist._cli.recipe.loading import FORMAT, STORED, Recipe, Values, read_layer
from safedist._cli.recipe.parsing import dump_yaml, names_a_folder
from safedist._cli.recipe.references import References
from safedist._cli.recipe.tree import Key, dotted, escaped, is_plain, is_reference, map_leaves, walk
from safedist._reporting.run_files import read_data_record
from safedist.errors import SafedistError

_WHOLE_REFERENCE = re.compile(r"\$\{(\w[\w.]*|steps:\w+)\}")
_RESOLVER = re.compile(r"\$\{\s*([^\s:{}]+|\$\{[^{}]*\})\s*:")
_READING_THE_RECIPE = {"dataset", "steps", "oc.select", "oc.create", "oc.decode", "oc.dict.keys", "oc.dict.values"}
# A shorter text is found inside others by chance.
_SHORTEST_SECRET = 8


class StoredRun(NamedTuple):
    folder: Path
    recipe: Values
    data_record: dict[str, Any] | None


def read_stored(folder: Path) -> StoredRun:
    return StoredRun(folder, read_layer(folder / STORED), read_data_record(folder))


def recipe_text(recipe: Recipe, values: Values, references: References) -> str:
    private, follows = private_keys(values, references), {}

    def stored(key: Key, written: Any) -> Any:
        value = references.resolve(*key)
        if is_reference(written):
            value = map_leaves(_as_builtin, value)
            if key in private or not is_plain(value):
                return written
            if found := _WHOLE_REFERENCE.fullmatch(written):
                follows[dotted(key)] = found[1]
        return map_leaves(
            lambda inner, leaf: escaped(leaf) if isinstance(leaf, str) else leaf, with_whole_paths(value, key)
        )

    kept = map_leaves(stored, values)
    # The choice was about one resume, and must not answer for the next.
    kept["run"].pop("resume_settings", None)
    origin = {"shipped": recipe.shipped_name, "given": list(dict.fromkeys([*recipe.given, *recipe.also_given]))}
    return dump_yaml(
        kept | {"import_paths": recipe.import_paths, "follows": follows, "format": FORMAT, "origin": origin}
    )


def private_keys(values: Values, references: References) -> set[Key]:
    """The references whose values come from outside the recipe and its data, however indirectly."""
    written = {key: text for key, text in walk(values) if is_reference(text)}
    sources = {
        key: references.resolve(*key) for key, text in written.items() if _is_private(text, references.resolve(*key))
    }
    if not sources:
        return set()
    secrets = [leaf for _, leaf in walk(list(sources.values())) if isinstance(leaf, str)]
    without_them = References(map_leaves(lambda key, leaf: "???" if key in sources else leaf, values), references.data)

    def depends_on_them(key: Key) -> bool:
        value = map_leaves(_as_builtin, references.resolve(*key))
        # The data may hand back what it was given.
        texts = [leaf for _, leaf in walk(value) if isinstance(leaf, str)]
        if any(one == text or (len(one) >= _SHORTEST_SECRET and one in text) for one in secrets for text in texts):
            return True
        try:
            return is_plain(value) and map_leaves(_as_builtin, without_them.resolve(*key)) != value
        except SafedistError:
            return not written[key].startswith("${steps:")

    return {key for key in written if key in sources or depends_on_them(key)}


def _is_private(text: str, value: Any) -> bool:
    """A resolver of the user's may read a secret too, unless it gives a number."""
    resolvers = set(_RESOLVER.findall(text)) - _READING_THE_RECIPE
    return "oc.env" in resolvers or (bool(resolvers) and not isinstance(value, Real))


def _as_builtin(key: Key, value: Any) -> Any:
    if isinstance(value, Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, Integral) else float(value)
    return str(value) if isinstance(value, str | Path) else value


def names_a_path(key: Key, value: Any) -> bool:
    return names_a_folder(key) or (isinstance(value, str) and str(key[-1]).endswith(("path", "file", "pretrained")))


def with_whole_paths(value: Any, key: Key = ()) -> Any:
    def whole(inner: Key, leaf: Any) -> Any:
        is_path = type(leaf) in (str, int) and names_a_path(inner, leaf)
        return os.path.abspath(path) if is_path and os.path.exists(path := os.path.expanduser(str(leaf))) else leaf

    return map_leaves(whole, value, key)
