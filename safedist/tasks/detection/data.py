"""The loaders of a detection data set."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from PIL import Image
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torch.utils.data import Dataset

from safedist.tasks._files import data_root
from safedist.tasks._folders.class_tables import AUTO
from safedist.tasks._folders.inventory import Inventory
from safedist.tasks._folders.notes import Notes
from safedist.tasks._folders.splits import SplitRule
from safedist.tasks._folders.summarised import Summarised
from safedist.tasks._images import read_rgb
from safedist.tasks._loaders import shuffled_loader, validation_loader
from safedist.tasks.detection.canvas import Placement
from safedist.tasks.detection.layouts import Layout, photographs, read_splits
from safedist.tasks.detection.predict import draw_labels
from safedist.tasks.detection.records import Reading, Record, Splits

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


class DetectionData(Summarised):
    """Images with boxes from COCO, Pascal VOC, YOLO, CVAT, LabelMe or CSV files.

    `train_split` and `val_split` name lists, folders or JSON files that do not have the usual names. `val_share` and
    `split_seed` split a set that brings no split; without a seed, the last images by name are held out. `columns` names
    the columns of rows that have no header, and `image_files` picks the images by a folder or a pattern.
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
        class_file: str | None = AUTO,
        columns: list[str] | None = None,
        image_files: str | None = None,
    ) -> None:
        inventory, rule = Inventory(data_root(root)), SplitRule(train_split, val_split, val_share, split_seed)
        inventory.keep(photographs(inventory, image_files))
        splits = read_splits(Reading(inventory, rule, class_file, columns), layout)
        self._load(splits, inventory.notes, LabelledImages, size, zoom, flip, batch_size, val_batch_size, workers)

    def _load(
        self,
        splits: Splits,
        notes: Notes,
        dataset: Callable[..., LabelledImages],
        size: tuple[int, int],
        zoom: tuple[float, float],
        flip: float,
        batch_size: int,
        val_batch_size: int,
        workers: int,
    ) -> None:
        self._splits, self._notes = splits, notes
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

    def data_summary(self, full: bool) -> dict[str, Any]:
        train, val = self._splits.train, self._splits.val
        boxes = np.concatenate([record.boxes[~record.crowds] for record in train + val])
        facts = {"classes": self.class_names, "objects": len(boxes), "mean_box": boxes.mean(axis=0).round(1).tolist()}
        if crowds := sum(int(record.crowds.sum()) for record in train + val):
            facts["crowds"] = crowds
        return self._notes.summary([record.image for record in train], [record.image for record in val], **facts)

    def _samples_by_split(self) -> dict[str, list[Any]]:
        return {"train": self._splits.train, "val": self._splits.val}

    def _draw(self, sample: Record) -> tuple[Path, Image.Image]:
        return sample.image, draw_labels(read_rgb(sample.image), sample, self.class_names)
