"""YAML and `KEY=VALUE` as people type them, turned into plain values within the limits of a recipe."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from safedist._cli.recipe.tree import Key, dotted
from safedist.errors import SafedistError

MOST_BYTES = 1 << 20
MOST_VALUES = 50_000
MOST_DEPTH = 32

_TAG = "tag:yaml.org,2002:"
_TUPLE = re.compile(r"\((?:[ \t]*(?:[-+.\d][-+.\w]*|None|null)[ \t]*(?:,|(?=\))))+[ \t]*\)(?=[ \t]*[,}\]#\r\n\0])")
_WHOLE = re.compile(r"[-+]?(0|[1-9]\d{0,99}(_\d{3})*)")
_DECIMAL = re.compile(r"[-+]?(\d+\.\d*|\.\d+|\d+(?=[eE]))(?P<exponent>[eE][-+]?\d+)?")
_STRAYS = {
    "\t": "Use spaces, not tabs.",
    "\xa0": "There is a no-break space here, as pasted text often has. Type a plain one.",
    "```": "Remove the lines of ``` around the recipe.",
}
OVERRIDE = re.compile(r"\+{0,2}(?P<key>[\w-]+(?:\.[\w-]+|\[\d+\])*)=(?P<text>.*)", re.DOTALL)
# Not `path`: timm's drop_path is a number.
_FOLDER_NAME = re.compile(r"(.*_)?(root|folder|dir)|init_from")


def read_yaml(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise SafedistError(f"cannot read {path}: {error.strerror}.") from None
    if len(content) > MOST_BYTES:
        raise SafedistError(f"{path} is larger than {MOST_BYTES >> 20} MiB, the limit of a recipe.")
    return parse_yaml(content, str(path))


def parse_yaml(content: str | bytes, source: str) -> Any:
    """`1e4` is a whole number, `None` is null and `(256,128)` is a list. `001` and dates stay text."""
    try:
        loader = _Loader(content)
        node = loader.get_single_node()
        return None if node is None else loader.plain(node)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        snippet = mark.get_snippet() if mark else None
        place = f"{source}, line {mark.line + 1}" if mark else source
        problem = ", ".join(filter(None, [error.context, error.problem]))
        # The parser may notice only on the line after the cause.
        near = "".join(str(mark.buffer).splitlines()[max(mark.line - 1, 0) : mark.line + 1]) if mark else ""
        cure = next((f" {cure}" for stray, cure in _STRAYS.items() if stray in near), "")
        raise SafedistError(f"{place}: {problem}.{cure}\n{snippet or ''}".rstrip()) from None
    except yaml.reader.ReaderError as error:
        raise SafedistError(
            f"{source} is not text in UTF-8 (at position {error.position}). Save it as UTF-8."
        ) from None


def _refusal(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


class _Loader(yaml.SafeLoader):
    _depth = _written = _expanded = 0

    def scan_plain(self) -> Any:
        # Inside braces, YAML would split (256,128) at its comma.
        if found := _TUPLE.match(str(self.buffer), self.pointer):
            start = self.get_mark()
            self.forward(len(found[0]))
            return yaml.ScalarToken(found[0], True, start, self.get_mark())
        return super().scan_plain()

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        self._written += 1
        # Keys are nodes too.
        _check_limits(self._depth, self._written // 2, self.get_mark())
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def plain(self, node: yaml.Node, depth: int = 1) -> Any:
        # An alias is counted each time that it is used.
        self._expanded += 1
        _check_limits(depth, self._expanded, node.start_mark)
        if node.tag not in self.yaml_constructors:
            raise _refusal(f"the tag {node.tag} is not known. Name code with _target_", node.start_mark)
        if isinstance(node, yaml.SequenceNode):
            return [self.plain(item, depth + 1) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, depth)
        assert isinstance(node, yaml.ScalarNode)
        if node.style:
            return node.value
        if _TUPLE.match(node.value + "\0"):
            return [_number_or_text(item.strip()) for item in node.value[1:-1].split(",") if item.strip()]
        if node.tag in (f"{_TAG}null", f"{_TAG}bool") or node.value.lower().lstrip("+-") in (".inf", ".nan"):
            return self.construct_object(node)
        return _number_or_text(node.value)

    def _mapping(self, node: yaml.MappingNode, depth: int) -> dict[Any, Any]:
        inherited: dict[Any, Any] = {}
        own: dict[Any, Any] = {}
        lines: dict[Any, int] = {}
        for key_node, value_node in node.value:
            value, mark = self.plain(value_node, depth + 1), key_node.start_mark
            if key_node.tag == f"{_TAG}merge":
                for base in value if isinstance(value, list) else [value]:
                    if not isinstance(base, dict):
                        raise _refusal("<< needs a mapping", mark)
                    inherited = base | inherited
                continue
            if not isinstance(key_node, yaml.ScalarNode):
                raise _refusal("a key must be a name", mark)
            key = int(key_node.value) if not key_node.style and _WHOLE.fullmatch(key_node.value) else key_node.value
            if key in lines:
                raise _refusal(f"{key} is repeated from line {lines[key]}. Join the two, or remove one", mark)
            own[key], lines[key] = value, mark.line + 1
        return inherited | own


def _check_limits(depth: int, values: int, mark: Any) -> None:
    if depth > MOST_DEPTH:
        raise _refusal(f"it is nested more than {MOST_DEPTH} deep, the limit of a recipe", mark)
    if values > MOST_VALUES:
        raise _refusal(f"it holds more than {MOST_VALUES:,} values, aliases included, the limit of a recipe", mark)


def _number_or_text(text: str) -> Any:
    if text in ("None", "null"):
        return None
    if _WHOLE.fullmatch(text):
        return int(text)
    if found := _DECIMAL.fullmatch(text):
        number = float(text)
        return int(number) if found["exponent"] and number.is_integer() and abs(number) < 2**53 else number
    return text


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        changes_when_read = _number_or_text(text) != text or text.startswith("(")
        return self.represent_scalar(f"{_TAG}str", text, style="'" if changes_when_read else None)


_Dumper.add_representer(str, _Dumper.represent_text)


def dump_yaml(values: Any) -> str:
    """Text that `parse_yaml`, and any other reader of YAML, reads back as the values."""
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=None, width=120)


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
