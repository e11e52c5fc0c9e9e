"""The loaders of a detection data set."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
from PIL import Image
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torch.utils.data import Dataset

from safedist.tasks._files import data_root
from safedist.tasks._images import read_rgb
from safedist.tasks._loaders import shuffled_loader, validation_loader
from safedist.tasks.detection.canvas import Placement
from safedist.tasks.detection.inventory import Inventory
from safedist.tasks.detection.layouts import Layout, read_splits
from safedist.tasks.detection.records import Record, Splits
from safedist.tasks.detection.splitting import SplitRule

Side = Annotated[int, Field(ge=64)]
_SAMPLES = 4


class LabelledImages(Dataset[dict[str, Any]]):
    """Training targets are on the canvas. Validation targets stay in the original's pixels, with their crowds."""

    def __init__(
        self, records: list[Record], class_names: list[str], place: Callable[[Image.Image], Placement], training: bool
    ) -> None:
        self.records, self.class_names, self.place, self.training = records, class_names, place, training

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> dict[str, Any]:
        record = self.records[index]
        image = read_rgb(record.image)
        placement = self.place(image)
        boxes, labels, crowds = map(torch.tensor, (record.boxes, record.labels, record.crowds))
        if self.training:
            boxes, visible = placement.boxes(boxes)
            target = {"boxes": boxes[visible & ~crowds], "labels": labels[visible & ~crowds]}
        else:
            target = {"boxes": boxes, "labels": labels, "crowds": crowds}
        return self.pixels(record, image, placement) | {"targets": target, "placements": placement}

    def pixels(self, record: Record, image: Image.Image, placement: Placement) -> dict[str, Tensor]:
        return {"images": placement.image(image)}


def collate(samples: list[dict[str, Any]]) -> dict[str, Any]:
    batch: dict[str, Any] = {key: [sample[key] for sample in samples] for key in samples[0]}
    return batch | {"images": torch.stack(batch["images"])}


class DetectionData:
    """A data set in the COCO, Pascal VOC or YOLO layout.

    `train_split` and `val_split` name lists, folders or JSON files that do not have the usual names. `val_share` and
    `split_seed` split a set that brings no split; without a seed, the last images by name are held out.
    """

    def __init__(
        self,
        root: str | Path,
        *,
        layout: Layout = "auto",
        train_split: str | None = None,
        val_split: str | None = None,
        val_share: float = 0.2,
        split_seed: int | None = 0,
        size: tuple[Side, Side] = (256, 320),
        zoom: tuple[PositiveFloat, PositiveFloat] = (1.0, 1.0),
        flip: Annotated[float, Field(ge=0, le=1)] = 0.5,
        batch_size: PositiveInt = 4,
        val_batch_size: PositiveInt = 8,
        workers: NonNegativeInt = 0,
    ) -> None:
        splits, dataset = self._read(data_root(root), layout, SplitRule(train_split, val_split, val_share, split_seed))
        self.class_names, self.category_ids = splits.class_names, splits.category_ids
        self.num_classes = len(self.class_names)
        self.samples = [record.image for record in splits.val[:: max(len(splits.val) // _SAMPLES, 1)][:_SAMPLES]]

        canvas = size[0], size[1]
        train = dataset(
            splits.train, self.class_names, partial(Placement.drawn, canvas=canvas, zoom=zoom, flip=flip), True
        )
        val = dataset(splits.val, self.class_names, partial(Placement.fitted, canvas=canvas), False)
        self.train_loader = shuffled_loader(train, batch_size, workers, collate_fn=collate)
        self.val_loader = validation_loader(val, val_batch_size, workers, collate_fn=collate)

    def _read(self, root: Path, layout: Layout, rule: SplitRule) -> tuple[Splits, Callable[..., LabelledImages]]:
        return read_splits(Inventory(root), layout, rule), LabelledImages
