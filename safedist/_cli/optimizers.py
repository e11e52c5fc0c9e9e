"""The `optimizer` and `scheduler` of a recipe: one of each, or several by name."""

from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from safedist._cli.nodes import Nodes, require_node, unknown_key
from safedist._cli.signatures import signature_of
from safedist._cli.targets import locate
from safedist._cli.tree import TARGET, Key, dotted, is_node
from safedist._wording import listing, suggestion
from safedist.errors import SafedistError

SELECTORS = ("params", "groups")
Parameters = dict[str, nn.Parameter]


def named_nodes(section: Any, name: str) -> dict[Key, dict[str, Any]]:
    """The section's only node, or each of those that it names."""
    if not is_node(section) and not (section and all(isinstance(node, dict) for node in section.values())):
        require_node(section, (name,))
    nodes: dict[Key, Any] = {(name,): section} if is_node(section) else {(name, n): v for n, v in section.items()}
    for key, node in nodes.items():
        require_node(node, key)
    return nodes


def without_selectors(node: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in node.items() if name not in SELECTORS}


def build_optimizers(section: dict[str, Any], model: nn.Module, nodes: Nodes) -> Any:
    built = {
        key[-1]: nodes.call(without_selectors(node), key, _groups(node, key, model, nodes))
        for key, node in named_nodes(section, "optimizer").items()
    }
    return built["optimizer"] if is_node(section) else built


def _groups(node: dict[str, Any], key: Key, model: nn.Module, nodes: Nodes) -> list[Any]:
    """A parameter goes to the first group that names it. The rest, which have the optimizer's settings, come first."""
    rest = _select(dict(model.named_parameters()), node.get("params") or "*", (*key, "params"))
    written = node.get("groups") or []
    if not isinstance(written, list) or not all(isinstance(group, dict) and "params" in group for group in written):
        raise SafedistError(f'{dotted(key)}.groups must be a list like [{{params: "backbone.*", lr: 1e-5}}].')
    if not written:
        return list(rest.values())
    signature = signature_of(locate(node[TARGET], dotted(key)))
    groups = []
    for index, group in enumerate(written):
        place = (*key, "groups", index)
        chosen = _select(rest, group["params"], (*place, "params"))
        rest = {name: parameter for name, parameter in rest.items() if name not in chosen}
        settings = {"params": list(chosen.values())}
        for name, value in without_selectors(group).items():
            if name not in signature.parameters and not signature.takes_any_key:
                raise unknown_key((*place, name), node[TARGET], signature.parameters)
            settings[name] = nodes.argument(value, signature.parameters.get(name), (*place, name))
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


def build_schedulers(section: dict[str, Any] | None, optimizers: Any, nodes: Nodes) -> Any:
    if not section:
        return None
    if is_node(section):
        if isinstance(optimizers, dict):
            return {name: _scheduler(section, ("scheduler",), one, nodes) for name, one in optimizers.items()}
        return _scheduler(section, ("scheduler",), optimizers, nodes)
    names = list(optimizers) if isinstance(optimizers, dict) else []
    for name in section:
        if name not in names:
            cure = f"The optimizers are {listing(names)}." if names else "With one optimizer, leave out the name."
            raise SafedistError(f"scheduler.{name} has no optimizer of that name. {cure}")
    return {name: _scheduler(node, ("scheduler", name), optimizers[name], nodes) for name, node in section.items()}


def _scheduler(node: dict[str, Any], key: Key, optimizer: Any, nodes: Nodes) -> Any:
    by_name = "optimizer" in signature_of(locate(node[TARGET], dotted(key))).parameters
    # The schedulers inside a SequentialLR need the optimizer too.
    return nodes.call(node, key, *[] if by_name else [optimizer], offered={"optimizer": optimizer})
