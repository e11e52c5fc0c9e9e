"""Data loaders over pairs of an image and its map."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from safedist.tasks._dense.transforms import Augmentation, Size, network_input
from safedist.tasks._loaders import Workers, shuffled_loader, validation_loader

# A sample is a `Pair`, or whatever else its reader takes.
Reader = Callable[[Any], tuple[Image.Image, Tensor]]


@dataclass
class _Pairs(Dataset):
    pairs: list[Any]
    read: Reader
    transform: Callable[[Image.Image, Tensor], tuple[Tensor, Tensor]]

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.transform(*self.read(self.pairs[index]))


def _with_whole_map(size: Size | None, image: Image.Image, target: Tensor) -> tuple[Tensor, Tensor]:
    return network_input(image, size), target


def train_loader(
    pairs: list[Any], read: Reader, augment: Augmentation, batch_size: int, workers: Workers
) -> DataLoader:
    """Batches of stacked 8-bit images and stacked maps."""
    augment(*read(pairs[0]))  # A wrong kind of file or transform should fail now, before a model is built.
    return shuffled_loader(_Pairs(pairs, read, augment), batch_size, workers)


def val_loader(pairs: list[Any], read: Reader, size: Size | None, batch_size: int, workers: Workers) -> DataLoader:
    """Batches that are lists of (image, map): each map is scored at its own size, so they cannot be stacked."""
    read(pairs[0])  # Or it would fail only after the first epoch.
    dataset = _Pairs(pairs, read, partial(_with_whole_map, size))
    return validation_loader(dataset, batch_size, workers, collate_fn=list)
