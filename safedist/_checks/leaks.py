"""Noticing resources that grow with every evaluation, long before they run out."""

import gc
from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

import psutil
import torch

from safedist._compat import all_groups
from safedist._runtime import notices
from safedist._runtime.communication import gather_objects
from safedist._runtime.memory import bytes_in_use
from safedist._runtime.tuning import trim_heap
from safedist._wording import name_ranks

_BLOCKS, _BLOCK_LENGTH = 4, 3
_MEGABYTE = 1e6


class _Resource(NamedTuple):
    name: str
    unit: str
    least_rate: float
    """Growth for each evaluation below which it is taken for noise."""
    cure: str


_KEPT_TENSORS = (
    "Look for tensors that eval_step or compute_loss keeps in a list or a cache: keep .item() instead, or use a "
    "metric, whose state is freed after each evaluation."
)
_RESOURCES = (
    _Resource("process groups", "", 0.3, "Call safedist.process_group(ranks), which makes each group once."),
    _Resource("threads", "", 0.3, "Start each thread, pool or writer once, or shut it down after use."),
    _Resource("open files", "", 0.3, "Close each file or socket after use, and keep no batch from a loader's workers."),
    _Resource("host memory", " MB", 1.0, _KEPT_TENSORS),
    _Resource("GPU memory", " MB", 0.25, _KEPT_TENSORS),
)


class LeakWatch:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._levels: deque[tuple[float, ...]] = deque(maxlen=_BLOCKS * _BLOCK_LENGTH)
        self._warned: set[str] = set()

    def observe(self) -> None:
        """Every rank calls this after each evaluation."""
        self._levels.append(self._measure())
        if len(self._levels) < _BLOCKS * _BLOCK_LENGTH:
            return
        if self._growth():
            # Garbage that waits for the collector is not a leak.
            gc.collect()
            self._levels[-1] = self._measure()
        everyones = gather_objects("the use of resources", self._growth())
        leaks = []
        for resource in _RESOURCES:
            if growing := {rank: own[resource.name] for rank, own in enumerate(everyones) if resource.name in own}:
                self._warned.add(resource.name)
                rate, level = max(growing.values())
                what = (
                    f"{resource.name} on {name_ranks(growing)}: {round(rate, 1):g}{resource.unit} more for each of the "
                    f"last {len(self._levels)} evaluations, now {level:.0f}{resource.unit}."
                )
                leaks.append((what, resource.cure))
        if leaks:
            # A group holds threads and files, and a thread holds memory, so the first is the likely cause of the rest.
            (what, cure), *others = leaks
            notices.warn(f"a leak of {what} {cure}" + "".join(f"\nAlso of {other}" for other, _ in others))

    def _growth(self) -> dict[str, tuple[float, float]]:
        """The rate and the level of each resource that grows, and has had no warning."""
        return {
            resource.name: (rate, levels[-1])
            for resource, levels in zip(_RESOURCES, zip(*self._levels, strict=True), strict=True)
            if resource.name not in self._warned and (rate := steady_rate(levels, resource.least_rate))
        }

    def _measure(self) -> tuple[float, ...]:
        # Freed memory that the allocator holds on to would look like growth.
        trim_heap()
        process = psutil.Process()
        groups = len(all_groups())
        gpu = 0 if self._device.type == "cpu" else bytes_in_use(self._device)
        memory = process.memory_info()
        # Pages of mapped files, such as a dataset's, are only a cache.
        host = memory.rss - getattr(memory, "shared", 0)
        return groups, process.num_threads(), process.num_fds(), host / _MEGABYTE, gpu / _MEGABYTE


def steady_rate(levels: Sequence[float], least_rate: float) -> float:
    """The growth for each level, or zero unless the floor rises in every block, and about as fast in the last.

    Floors pass over spikes, such as a checkpoint in memory. Warm-up slows down, and a leak does not.
    """
    floors = [min(levels[start : start + _BLOCK_LENGTH]) for start in range(0, len(levels), _BLOCK_LENGTH)]
    rates = [(later - earlier) / _BLOCK_LENGTH for earlier, later in pairwise(floors)]
    return median(rates) if min(rates) >= max(least_rate, max(rates) / 2) else 0.0
