"""The loaders of a detection data set."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from PIL import Image
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from safedist.tasks._files import data_root
from safedist.tasks._folders.class_tables import AUTO
from safedist.tasks._folders.inventory import Inventory
from safedist.tasks._folders.notes import Notes, class_counts
from safedist.tasks._folders.splits import Overlap, SplitRule
from safedist.tasks._folders.summarised import Summarised
from safedist.tasks._images import read_rgb
from safedist.tasks._loaders import Workers, shuffled_loader, validation_loader
from safedist.tasks._own_transform import Transform
from safedist.tasks.detection.layouts import Layout, photographs, read_splits
from safedist.tasks.detection.predict import draw_labels
from safedist.tasks.detection.records import Reading, Record, Splits, Unlabelled
from safedist.tasks.detection.samples import (
    Augmentation,
    EpochOrder,
    Pictures,
    TrainingImages,
    ValidationImages,
    collate,
    collate_padded,
)

Side = Annotated[int, Field(ge=64)]
Share = Annotated[float, Field(ge=0, le=1)]
_SAMPLES = 4


class DetectionData(Summarised):
    """Images with boxes from COCO, Pascal VOC, YOLO, CVAT, LabelMe or CSV files.

    `train_split` and `val_split` name lists, folders or JSON files that do not have the usual names. `val_share` and
    `split_seed` split a set that brings no split; without a seed, the last images by name are held out. `columns` names
    the columns of rows that have no header, and `image_files` picks the images by a folder or a pattern.
    `colour_jitter` and `mosaic` end after `augment_epochs`.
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
        flip: Share = 0.5,
        colour_jitter: NonNegativeFloat = 0.0,
        mosaic: Share = 0.0,
        augment_epochs: NonNegativeInt | None = None,
        transform: Transform | None = None,
        reduced_decoding: bool = False,
        batch_size: PositiveInt = 4,
        val_batch_size: PositiveInt = 8,
        workers: Workers = 0,
        class_file: str | None = AUTO,
        columns: list[str] | None = None,
        image_files: str | None = None,
        unlabelled: Unlabelled | None = None,
        overlap: Overlap = "leave_out",
    ) -> None:
        inventory, rule = (
            Inventory(data_root(root)),
            SplitRule(train_split, val_split, val_share, split_seed, overlap=overlap),
        )
        inventory.keep(photographs(inventory, image_files))
        splits = read_splits(Reading(inventory, rule, class_file, columns, unlabelled=unlabelled), layout)
        augmentation = Augmentation(size, zoom, flip, colour_jitter, mosaic, augment_epochs, transform)
        self._load(
            splits, inventory.notes, Pictures(reduced_decoding), augmentation, batch_size, val_batch_size, workers
        )

    def _load(
        self,
        splits: Splits,
        notes: Notes,
        pictures: Pictures,
        augmentation: Augmentation,
        batch_size: int,
        val_batch_size: int,
        workers: Workers,
    ) -> None:
        self._splits, self._notes = splits, notes
        self.class_names, self.category_ids = splits.class_names, splits.category_ids
        self.num_classes = len(self.class_names)
        self.samples = [record.image for record in splits.val[:: max(len(splits.val) // _SAMPLES, 1)][:_SAMPLES]]

        train = TrainingImages(splits.train, pictures, augmentation)
        if augmentation.transform is not None:
            train[0]  # A transform that does not fit should fail now, before a model is built.
        order = None if augmentation.epochs is None else EpochOrder(train, augmentation.epochs)
        stack = partial(collate_padded, slots=train.box_slots())
        self.train_loader = shuffled_loader(train, batch_size, workers, sampler=order, collate_fn=stack)
        val = ValidationImages(splits.val, self.class_names, pictures, augmentation.canvas)
        self.val_loader = validation_loader(val, val_batch_size, workers, collate_fn=collate)

    def data_summary(self, full: bool) -> dict[str, Any]:
        train, val = self._splits.train, self._splits.val
        boxes = np.concatenate([record.boxes[~record.crowds] for record in train + val])
        facts = {"classes": self.class_names, "objects": len(boxes), "mean_box": boxes.mean(axis=0).round(1).tolist()}
        facts["class_counts"] = class_counts(
            self.class_names, self._samples_by_split(), lambda one: one.labels[~one.crowds]
        )
        if crowds := sum(int(record.crowds.sum()) for record in train + val):
            facts["crowds"] = crowds
        return self._notes.summary([record.image for record in train], [record.image for record in val], **facts)

    def _samples_by_split(self) -> dict[str, list[Any]]:
        return {"train": self._splits.train, "val": self._splits.val}

    def _draw(self, sample: Record) -> tuple[Path, Image.Image]:
        return sample.image, draw_labels(read_rgb(sample.image), sample, self.class_names)
