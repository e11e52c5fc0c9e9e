"""A model's modules: naming a whole subtree in one word, and finding those that can be watched."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import TypeVar

import torch
from torch import nn

Label = TypeVar("Label", bound=Hashable)


def owner_of(parameter: str) -> str:
    return parameter.rpartition(".")[0] or parameter


def uniform_subtrees(labels: Mapping[str, Label], prefix: str = "") -> Iterator[tuple[str, list[str], Label]]:
    """The largest subtrees below the root whose parameters all have one label, each with those parameters."""
    children: dict[str, dict[str, Label]] = {}
    for name, label in labels.items():
        children.setdefault(prefix + name.removeprefix(prefix).partition(".")[0], {})[name] = label
    for path, members in children.items():
        if len(set(members.values())) == 1:
            yield path, list(members), next(iter(members.values()))
        else:
            yield from uniform_subtrees(members, f"{path}.")


def fold(chosen: Iterable[str], everything: Iterable[str]) -> list[str]:
    """The fewest module names that cover exactly the chosen parameters."""
    members = set(chosen)
    return [path for path, _, is_in in uniform_subtrees({name: name in members for name in everything}) if is_in]


def modules_that_take_hooks(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return ((name, module) for name, module in model.named_modules() if not isinstance(module, torch.jit.ScriptModule))
