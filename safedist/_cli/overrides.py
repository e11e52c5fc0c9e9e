"""`KEY=VALUE` on the command line."""

import os
import re
from typing import Any, NamedTuple

from safedist._cli.parsing import MOST_DEPTH, parse_yaml
from safedist._cli.tree import TARGET, Key, dotted, merged
from safedist.errors import SafedistError

OVERRIDE = re.compile(r"\+{0,2}(?P<key>[\w-]+(?:\.[\w-]+|\[\d+\])*)=(?P<text>.*)", re.DOTALL)
# Not `path`: timm's drop_path is a number.
_FOLDER_NAME = re.compile(r"(.*_)?(root|folder|dir)|init_from")


class Override(NamedTuple):
    key: Key
    value: Any
    text: str


def names_a_folder(key: Key) -> bool:
    return bool(_FOLDER_NAME.fullmatch(str(key[-1])))


def parse_override(argument: str) -> Override:
    if not (found := OVERRIDE.fullmatch(argument)):
        raise SafedistError(f"{argument!r} is not KEY=VALUE. Write it like run.max_steps=100, with no space around =.")
    key, text = tuple(re.findall(r"[\w-]+", found["key"])), found["text"]
    if len(key) > MOST_DEPTH:
        raise SafedistError(f"{dotted(key[:3])}... is nested more than {MOST_DEPTH} deep, the limit of a recipe.")
    if not text.strip():
        raise SafedistError(f"{argument} has no value. Give one, or null; if it came from a variable, that is empty.")
    is_structure = text.lstrip().startswith(("[", "{"))
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    if names_a_folder(key) and not (is_quoted or text in ("null", "None") or re.fullmatch(r"\[.*\]|\{.*:.*\}", text)):
        # A shell leaves ~ alone after `data.root=`.
        return Override(key, os.path.expanduser(text), text)
    if is_structure or is_quoted or re.fullmatch(r"\s*(~|[-+.\w]*\w\.?|\([-+.,\w ]*\))\s*", text):
        return Override(key, parse_yaml(text, dotted(key)), text)
    # In YAML, ` #` would start a comment and `: ` a mapping.
    return Override(key, text, text)


def apply_override(values: dict[str, Any], key: Key, value: Any) -> None:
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
