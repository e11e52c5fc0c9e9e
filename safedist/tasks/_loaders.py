"""The loader settings that every task shares."""

import os
from contextlib import suppress
from typing import Any, Literal

import torch
from pydantic import NonNegativeInt
from torch.utils.data import DataLoader

Workers = NonNegativeInt | Literal["auto"]
_MOST_WORKERS = 16
_CORES_FED_BY_A_WORKER = 8


def worker_count(workers: Workers) -> int:
    """`auto` takes this rank's share of the machine's cores."""
    if workers != "auto":
        return workers
    cores = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    # Beside an accelerator, one core drives it. Without one, the model needs nearly all of them.
    spare = cores - 1 if torch.accelerator.is_available() else cores // _CORES_FED_BY_A_WORKER
    return min(max(spare, 0), _MOST_WORKERS)


def training_loader(dataset: Any, workers: Workers, **options: Any) -> DataLoader:
    count = worker_count(workers)
    return _loader(dataset, count, persistent_workers=count > 0, **options)


def shuffled_loader(dataset: Any, batch_size: int, workers: Workers, **options: Any) -> DataLoader:
    # A last batch of one or two images would give batch norm poor statistics.
    drop_last, shuffle = len(dataset) >= batch_size, options.get("sampler") is None
    return training_loader(dataset, workers, batch_size=batch_size, shuffle=shuffle, drop_last=drop_last, **options)


def validation_loader(dataset: Any, batch_size: int, workers: Workers, **options: Any) -> DataLoader:
    # These workers start anew for each evaluation, and one without a batch would start for nothing.
    count = min(worker_count(workers), -(-len(dataset) // batch_size))
    return _loader(dataset, count, batch_size=batch_size, **options)


def _loader(dataset: Any, workers: int, **options: Any) -> DataLoader:
    return DataLoader(dataset, num_workers=workers, pin_memory=_can_pin_memory(), worker_init_fn=_give_way, **options)


def _give_way(worker: int) -> None:
    """The process that drives the device must never wait for a core. Workers have a queue to spare."""
    with suppress(OSError):
        os.nice(10)


def _can_pin_memory() -> bool:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    # Apple's shares the host's memory, and a loader warns when it is asked to pin for it.
    if accelerator is None or accelerator.type == "mps":
        return False
    try:
        return torch.empty(1).pin_memory().is_pinned()
    except RuntimeError:
        return False
