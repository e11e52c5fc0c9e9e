"""Looking at what passes through a model's modules."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn


def modules_that_take_hooks(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return ((name, module) for name, module in model.named_modules() if not isinstance(module, torch.jit.ScriptModule))


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Unlike torch's pytrees, this opens any mapping, such as a tokenizer's output."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
