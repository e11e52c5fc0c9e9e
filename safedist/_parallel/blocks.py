"""Choosing the blocks of a model: those that a setting names, or those that repeat."""

from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

import torch
from torch import nn

from safedist._wording import listing
from safedist.errors import SafedistError

_CONTAINERS = (nn.ModuleList, nn.ModuleDict)
_PLAIN = (*_CONTAINERS, nn.Sequential)
_LEAST_IN_A_LARGE_LAYER = 2**16


def matching_modules(model: nn.Module, patterns: Sequence[str], setting: str) -> dict[str, nn.Module]:
    """The outermost modules whose name, or whose class's name, a pattern matches. A list stands for its members."""
    modules, chosen = dict(model.named_modules()), set()
    for pattern in patterns:
        found = {
            name
            for name, module in modules.items()
            if (name and fnmatchcase(name, pattern)) or pattern in (kind.__name__ for kind in type(module).__mro__[:-2])
        }
        if not found:
            names = listing((name for name in modules if name and name.count(".") < 2), most=24)
            kinds = listing(dict.fromkeys(type(module).__name__ for module in modules.values()), most=24)
            raise SafedistError(
                f"{setting}: no module matches {pattern!r}.\nThe names include {names}; a pattern may hold *.\n"
                f"The classes are {kinds}."
            )
        chosen |= found
    outermost: dict[str, nn.Module] = {}
    for name, module in modules.items():
        parent = name.rpartition(".")[0]
        if name and parent in chosen and isinstance(modules[parent], _CONTAINERS):
            chosen.add(name)
        is_inside = any(not outer or name.startswith(f"{outer}.") for outer in outermost)
        if name in chosen and not is_inside and not isinstance(module, _CONTAINERS):
            outermost[name] = module
    if scripted := [name for name, module in outermost.items() if isinstance(module, torch.jit.ScriptModule)]:
        raise SafedistError(
            f"{setting} cannot reach into TorchScript, as in {listing(scripted)}. Name a module around it."
        )
    return outermost


def repeated_blocks(model: nn.Module) -> dict[str, nn.Module]:
    return dict(_repeated_in(model, "", Counter(map(type, model.modules()))))


def _repeated_in(module: nn.Module, path: str, in_model: Counter[type]) -> Iterator[tuple[str, nn.Module]]:
    """The outermost that stand in a row with others of their class. Failing those, modules whose class recurs."""
    members = {f"{path}.{name}".lstrip("."): child for name, child in module.named_children()}
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    row = [member for member in members.values() if is_list or _is_large_layer(member)]
    in_row = Counter(map(type, row))
    for name, member in members.items():
        repeats = in_row[type(member)] > 1 and (is_list or member in row)
        inner = [] if repeats else list(_repeated_in(member, name, in_model))
        recurs = in_model[type(member)] > 1 and any(member.children()) and not isinstance(member, _PLAIN)
        yield from inner or (_callable_parts(member, name) if repeats or recurs else ())


def _is_large_layer(module: nn.Module) -> bool:
    weights = (weight for weight in module.parameters(recurse=False) if not nn.parameter.is_lazy(weight))
    return any(weight.numel() >= _LEAST_IN_A_LARGE_LAYER for weight in weights)


def _callable_parts(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    if isinstance(module, torch.jit.ScriptModule):
        return
    if type(module).forward is nn.Module.forward:
        for name, child in module.named_children():
            yield from _callable_parts(child, f"{path}.{name}")
    # A norm by itself is not worth a message.
    elif any(nn.parameter.is_lazy(weight) or weight.ndim > 1 for weight in module.parameters()):
        yield path, module
