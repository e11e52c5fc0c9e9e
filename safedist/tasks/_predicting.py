"""Predicting alone or on all ranks, with the same files either way."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from safedist import SafeTrainer

Map = Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]]
"""Gives a function's result for each item, in order. An item is never split, so its rounding is the same anywhere."""


class PredictingTrainer(SafeTrainer, ABC):
    @abstractmethod
    def _write_predictions(self, inputs: list[Path], out: Path, each: Map, is_first: bool) -> None:
        """Does the work inside `each`. Only a rank that `is_first` writes the files that cover all inputs."""

    def predict(self, inputs: list[Path], out: Path) -> None:
        self._write_predictions(inputs, out, lambda function, items: list(map(function, items)), is_first=True)

    def predict_on_all_ranks(self, inputs: list[Path], out: Path) -> None:
        self._write_predictions(inputs, out, self._map_on_all_ranks, is_first=self.rank == 0)

    def _map_on_all_ranks(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        def apply(numbers: torch.Tensor) -> list[Any]:
            # As in `predict`, whatever precision the run was trained in.
            with torch.autocast(self.device.type, enabled=False):
                return [function(items[number]) for number in numbers.tolist()]

        numbers: Any = range(len(items))
        # A subclass may use the name `collect` for something of its own.
        return SafeTrainer.collect(self, apply, DataLoader(numbers, batch_size=self.world_size))
