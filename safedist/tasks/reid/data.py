"""The loaders of a re-identification data set."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
from PIL import Image
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor
from torch.utils.data import Dataset, default_collate
from torchvision.transforms import InterpolationMode, v2

from safedist import SafedistError
from safedist.tasks._files import data_root
from safedist.tasks._folders.inventory import Inventory
from safedist.tasks._folders.notes import spread
from safedist.tasks._folders.splits import Overlap
from safedist.tasks._folders.summarised import Parts, Summarised
from safedist.tasks._images import IMAGENET_MEAN, read_rgb
from safedist.tasks._loaders import Workers, training_loader, validation_loader
from safedist.tasks._own_transform import Transform, own_transform
from safedist.tasks.reid.identities import IdentityFrom
from safedist.tasks.reid.layouts import Shot, Splits, by_identity, read_splits
from safedist.tasks.reid.pictures import draw_row
from safedist.tasks.reid.sampler import IdentityBatches

Share = Annotated[float, Field(ge=0, le=1)]
_GREY = torch.tensor([round(255 * mean) for mean in IMAGENET_MEAN], dtype=torch.uint8).view(3, 1, 1)


def image_transform(size: Sequence[int], *augmentations: v2.Transform) -> v2.Compose:
    """From a PIL image to an 8-bit tensor of this height and width."""
    return v2.Compose([v2.Resize(list(size), InterpolationMode.BICUBIC), *augmentations, v2.PILToTensor()])


class Shots(Dataset[dict[str, Any]]):
    """Images with their identities and cameras. The first `num_queries` are queries."""

    def __init__(self, shots: list[Shot], transform: v2.Transform, num_queries: int = 0) -> None:
        self.shots, self.transform, self.num_queries = shots, transform, num_queries

    def __len__(self) -> int:
        return len(self.shots)

    def sample_name(self, index: int) -> str:
        return str(self.shots[index].path)

    def __getitem__(self, index: int) -> dict[str, Any]:
        path, identity, camera = self.shots[index]
        return self._pixels(path) | {"identity": identity, "camera": camera, "is_query": index < self.num_queries}

    def _pixels(self, path: Path) -> dict[str, Any]:
        return {"image": self.transform(read_rgb(path))}


class _TrainingShots(Shots):
    """After the task's own steps come the user's transform, and random erasing (Zhong et al. 2020)."""

    def __init__(
        self, shots: list[Shot], steps: v2.Transform, least_side: int | None, own: Transform | None, erase: float
    ) -> None:
        super().__init__(shots, steps)
        self._least_side, self._own, self._erasing = least_side, own_transform(own), v2.RandomErasing(erase)

    def _pixels(self, path: Path) -> dict[str, Any]:
        image = self.transform(read_rgb(path, self._least_side))
        image = self._own.picture(image) if self._own else image
        return {"image": image, "erased": self._erase(image)}

    def _erase(self, image: Tensor) -> Tensor:
        """Paints a box grey, and gives its corners. The trainer sets it to the model's own mean colour."""
        drawn: dict[str, Any] = self._erasing.make_params([image]) if torch.rand(1) < self._erasing.p else {"v": None}
        if drawn["v"] is None:
            return torch.zeros(4, dtype=torch.int64)
        left, top, right, bottom = drawn["j"], drawn["i"], drawn["j"] + drawn["w"], drawn["i"] + drawn["h"]
        image[:, top:bottom, left:right] = _GREY
        return torch.tensor([left, top, right, bottom])


def _collate_training(samples: list[dict[str, Any]]) -> dict[str, Tensor]:
    """The numbers share one block of memory. Taking a block from a worker holds up the training process's Python."""
    numbers = torch.tensor([[sample["identity"], sample["camera"], *sample["erased"].tolist()] for sample in samples])
    images = default_collate([sample["image"] for sample in samples])
    return {"image": images, "identity": numbers[:, 0], "camera": numbers[:, 1], "erased": numbers[:, 2:]}


class ReidData(Summarised):
    """Images whose identities are in their names, their folders or lists.

    `flip`, `erase` and `auto_augment` are probabilities. `val_share` and `split_seed` split a set that brings no split.
    The three `*_split` name folders or lists that do not have the usual names, and `name_pattern` is a regular
    expression for the path, with the group `identity` and perhaps `camera`.
    """

    def __init__(
        self,
        root: str | Path,
        size: tuple[PositiveInt, PositiveInt] = (256, 128),
        batch_size: PositiveInt = 64,
        images_per_identity: int = 4,
        val_batch_size: PositiveInt = 128,
        workers: Workers = 0,
        pad: NonNegativeInt = 10,
        flip: Share = 0.5,
        erase: Share = 0.5,
        auto_augment: Share = 0.0,
        val_share: Share = 0.5,
        split_seed: int = 0,
        train_split: str | None = None,
        query_split: str | None = None,
        gallery_split: str | None = None,
        name_pattern: str | None = None,
        transform: Transform | None = None,
        reduced_decoding: bool = False,
        identity_from: IdentityFrom = None,
        overlap: Overlap = "leave_out",
    ) -> None:
        if images_per_identity < 2 or batch_size % images_per_identity or batch_size < 2 * images_per_identity:
            raise SafedistError(
                f"data.batch_size is {batch_size} and data.images_per_identity is {images_per_identity}, but triplets "
                "need two or more images of each of two or more identities. Make data.images_per_identity 2 or more, "
                "and data.batch_size a multiple of it, at least twice as large."
            )
        inventory = Inventory(data_root(root))
        names = train_split, query_split, gallery_split
        splits = read_splits(inventory, val_share, split_seed, names, name_pattern, identity_from, overlap)
        _check_usable(splits, inventory.root)
        self._splits, self._notes = splits, inventory.notes

        labels = {identity: label for label, identity in enumerate(sorted({shot.identity for shot in splits.train}))}
        train = [shot._replace(identity=labels[shot.identity]) for shot in splits.train]
        self.num_identities = len(labels)
        self.samples = [shot.path for shot in splits.query[:: -(-len(splits.query) // 4)]]

        augmented = image_transform(
            size,
            v2.RandomApply([v2.AutoAugment()], auto_augment),
            v2.RandomHorizontalFlip(flip),
            v2.RandomCrop(size, padding=pad),
        )
        train_set = _TrainingShots(train, augmented, 2 * max(size) if reduced_decoding else None, transform, erase)
        if transform is not None:
            train_set[0]  # A transform that does not fit should fail now, before a model is built.
        batches = IdentityBatches(
            [shot.identity for shot in train], batch_size // images_per_identity, images_per_identity
        )
        self.train_loader = training_loader(train_set, workers, batch_sampler=batches, collate_fn=_collate_training)
        val_set = Shots(splits.query + splits.gallery, image_transform(size), len(splits.query))
        self.val_loader = validation_loader(val_set, val_batch_size, workers)

    def data_summary(self, full: bool) -> dict[str, Any]:
        train, query, gallery = ([shot.path for shot in part] for part in self._splits)
        return self._notes.summary(train, query + gallery, identities=self.num_identities, queries=len(query))

    def _parts(self) -> Parts:
        return self._splits._asdict()

    def _validate_on(self, parts: Parts) -> None:
        self._splits = self._splits._replace(query=parts["query"], gallery=parts["gallery"])
        val_set: Any = self.val_loader.dataset
        val_set.shots, val_set.num_queries = parts["query"] + parts["gallery"], len(parts["query"])

    def _samples_by_split(self) -> dict[str, list[Any]]:
        return {"train": by_identity(self._splits.train), "val": by_identity(self._splits.query + self._splits.gallery)}

    def _draw(self, sample: list[Shot]) -> tuple[Path, Image.Image]:
        """Some images of one identity, with the queries framed in green."""
        queries = set(self._splits.query)
        tiles = [
            (shot.path, f"camera {shot.camera}", "green" if shot in queries else "gray") for shot in spread(sample, 8)
        ]
        return sample[0].path, draw_row(tiles, read_rgb(sample[0].path).size[::-1])


def _check_usable(splits: Splits, root: Path) -> None:
    if len({shot.identity for shot in splits.train}) < 2:
        raise SafedistError(f"the training images in {root} show one identity. Add images of a second.")
    cameras = defaultdict(set)
    for shot in splits.gallery:
        cameras[shot.identity].add(shot.camera)
    if not any(cameras[shot.identity] - {shot.camera} for shot in splits.query):
        raise SafedistError(
            f"no query in {root} has a gallery image of its identity from another camera, so nothing can be scored. "
            "If the cameras are unknown, put two or more images of each identity in a folder of its own."
        )
