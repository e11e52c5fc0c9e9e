"""Moving a batch of any shape to the device. The batch that was given stays as it was."""

import copy
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from safedist._data.walking import map_tensors

_LEAST_TO_OVERLAP = 2**16


def to_device(batch: Any, device: torch.device) -> Any:
    return map_tensors(partial(_moved, device), batch, is_leaf=_moves_itself)


def _moves_itself(value: Any) -> bool:
    return callable(getattr(type(value), "to", None))


def _moved(device: torch.device, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return _moved_by_itself(value, device)
    is_large = type(value) is Tensor and value.layout == torch.strided and value.numel() >= _LEAST_TO_OVERLAP
    if is_large and device.type == "cuda" and value.is_cpu and not value.requires_grad:
        return _copy_beside_kernels(value, device)
    return value.to(device, non_blocking=True)


def _moved_by_itself(value: Any, device: torch.device) -> Any:
    """It knows best what must stay behind, as a PackedSequence's sizes must. Many work in place."""
    twin = value
    with suppress(TypeError, RecursionError):
        twin = copy.copy(value)
    try:
        result = twin.to(device, non_blocking=True)
    except TypeError:
        result = twin.to(device)
    return twin if result is None else result


def _copy_beside_kernels(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies on a stream of its own, so that it overlaps the earlier step, which the device may still be running."""
    kernels, copies = torch.accelerator.current_stream(device), _copy_stream(device)
    with copies:
        moved = tensor.to(device, non_blocking=True)
    kernels.wait_stream(copies)
    moved.record_stream(kernels)
    return moved


@cache
def _copy_stream(device: torch.device) -> Any:
    return torch.Stream(device)
