"""Using all the cores of a CPU, with the results of one thread."""

import multiprocessing
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from safedist import SafedistError


def own_cores() -> int:
    """This rank's share of the machine's."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)


def map_in_workers(function: Callable[[Any], Any], items: Iterable[Any], workers: int) -> Iterator[Any]:
    """The function's result for each item, in order, with only a few items under way at a time.

    Threads would divide a sum between them, so its rounding would follow their number. Forked processes share the
    weights, and each has one thread and its own copy of whatever the model changes as it runs.
    """
    if workers < 2 or sys.platform != "linux" or multiprocessing.current_process().daemon:
        yield from map(function, items)
        return
    loader = DataLoader(
        _Applied(function),
        batch_size=None,
        sampler=items,
        num_workers=workers,
        collate_fn=lambda result: result,
        multiprocessing_context="fork",
        generator=torch.Generator(),
    )
    for result in loader:
        if isinstance(result, SafedistError):
            raise result
        yield result


@dataclass
class _Applied(Dataset):
    function: Callable[[Any], Any]

    def __getitem__(self, item: Any) -> Any:
        try:
            return self.function(item)
        except SafedistError as error:
            # Raised here, its message would be buried in the worker's traceback.
            return error
