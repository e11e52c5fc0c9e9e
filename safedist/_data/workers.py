"""Building the DataLoader that does the work, with the settings of the user's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from safedist._runtime.lifetime import shield_loader_worker


class DatasetProxy:
    """Passes attributes through, because `get_worker_info().dataset` is expected to be the user's."""

    def __init__(self, dataset: Any, **own: Any) -> None:
        vars(self).update(own, _dataset=dataset)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_dataset":
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)


def loader_like(loader: DataLoader[Any], dataset: Any, **options: Any) -> DataLoader[Any]:
    """A loader over a dataset whose items are whole parts."""
    return DataLoader(
        dataset,
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=loader.num_workers,
        pin_memory=loader.pin_memory,
        timeout=loader.timeout,
        worker_init_fn=partial(_start_worker, loader.worker_init_fn),
        multiprocessing_context=loader.multiprocessing_context,
        prefetch_factor=loader.prefetch_factor,
        generator=torch.Generator(),
        **options,
    )


def _unchanged(part: Any) -> Any:
    return part


def _start_worker(users_function: Callable[[int], None] | None, worker: int) -> None:
    shield_loader_worker()
    if users_function:
        users_function(worker)
