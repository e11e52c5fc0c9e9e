"""The loader settings that every task shares."""

from typing import Any

import torch
from torch.utils.data import DataLoader


def training_loader(dataset: Any, workers: int, **options: Any) -> DataLoader:
    return _loader(dataset, workers, persistent_workers=workers > 0, **options)


def shuffled_loader(dataset: Any, batch_size: int, workers: int, **options: Any) -> DataLoader:
    # A last batch of one or two images would give batch norm poor statistics.
    drop_last = len(dataset) >= batch_size
    return training_loader(dataset, workers, batch_size=batch_size, shuffle=True, drop_last=drop_last, **options)


def validation_loader(dataset: Any, batch_size: int, workers: int, **options: Any) -> DataLoader:
    return _loader(dataset, workers, batch_size=batch_size, **options)


def _loader(dataset: Any, workers: int, **options: Any) -> DataLoader:
    return DataLoader(dataset, num_workers=workers, pin_memory=_can_pin_memory(), **options)


def _can_pin_memory() -> bool:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    # Apple's shares the host's memory, and a loader warns when it is asked to pin for it.
    if accelerator is None or accelerator.type == "mps":
        return False
    try:
        return torch.empty(1).pin_memory().is_pinned()
    except RuntimeError:
        return False
