"""Data loaders over pairs of an image and its map."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from safedist.tasks._dense.transforms import Augmentation, Size, network_input
from safedist.tasks._images import image_size
from safedist.tasks._loaders import Workers, shuffled_loader, validation_loader

# A sample is a `Pair`, or whatever else its reader takes.
Reader = Callable[..., tuple[Image.Image, Tensor]]


@dataclass
class _Pairs(Dataset):
    pairs: list[Any]
    read: Reader
    transform: Callable[[Image.Image, Tensor], tuple[Tensor, Tensor]]

    def __len__(self) -> int:
        return len(self.pairs)

    def sample_name(self, index: int) -> str:
        return str(self.pairs[index].image)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.transform(*self.read(self.pairs[index]))


class _TopsOfPairs(_Pairs):
    """Draws the window first, so that the rows below it need not be decoded."""

    transform: Augmentation

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        width, height = image_size(self.pairs[index].image)
        zoom = self.transform.draw_zoom(height, width)
        return self.transform(*self.read(self.pairs[index], zoom.top_share(height)), zoom)


def _with_whole_map(size: Size | None, image: Image.Image, target: Tensor) -> tuple[Tensor, Tensor]:
    return network_input(image, size), target


def train_loader(
    pairs: list[Any], read: Reader, augment: Augmentation, batch_size: int, workers: Workers, reads_tops: bool = False
) -> DataLoader:
    """Batches of stacked 8-bit images and stacked maps. With `reads_tops`, `read` also takes a share of the rows."""
    augment(*read(pairs[0]))  # A wrong kind of file or transform should fail now, before a model is built.
    return shuffled_loader((_TopsOfPairs if reads_tops else _Pairs)(pairs, read, augment), batch_size, workers)


def val_loader(pairs: list[Any], read: Reader, size: Size | None, batch_size: int, workers: Workers) -> DataLoader:
    """Batches that are lists of (image, map): each map is scored at its own size, so they cannot be stacked."""
    read(pairs[0])  # Or it would fail only after the first epoch.
    dataset = _Pairs(pairs, read, partial(_with_whole_map, size))
    return validation_loader(dataset, batch_size, workers, collate_fn=list)
