"""Images with label maps or outlines."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pydantic import NonNegativeFloat, PositiveInt

from safedist import SafedistError
from safedist.tasks._dense.loaders import train_loader, val_loader
from safedist.tasks._dense.sources import TRAIN_LIST, VAL_LIST, find_pairs, no_pairs, split_rule
from safedist.tasks._dense.transforms import Augmentation, Size
from safedist.tasks._files import data_root
from safedist.tasks._folders.class_tables import AUTO
from safedist.tasks._folders.inventory import Inventory
from safedist.tasks._folders.notes import class_counts
from safedist.tasks._folders.pairing import Sides, vocabulary
from safedist.tasks._folders.splits import Overlap
from safedist.tasks._folders.summarised import Summarised
from safedist.tasks._images import side_by_side
from safedist.tasks._loaders import Workers
from safedist.tasks._own_transform import Transform
from safedist.tasks.detection.layouts import Layout, photographs
from safedist.tasks.detection.records import Reading, Unlabelled
from safedist.tasks.segmentation import cityscapes
from safedist.tasks.segmentation.classes import find_classes
from safedist.tasks.segmentation.labels import IGNORED, LabelReader
from safedist.tasks.segmentation.outlines import Painter, read_outlines
from safedist.tasks.segmentation.pictures import overlay

SIDES = Sides(
    "mask",
    ("data.image_files", "data.mask_files"),
    cameras=vocabulary("rgb sat"),
    targets=vocabulary(
        "mask msk label lab lbl annotation annot anno ann seg segm segmentation semantic semseg gt groundtruth truth "
        "target trimap manual matte"
    ),
    never=vocabulary(
        "object instance inst panoptic depth disparity normal overlay vis viz visualization visualisation preview "
        "pred prediction colormap"
    ),
    second=vocabulary("color colour colored coloured rgb"),
)


class SegmentationData(Summarised):
    """Images with masks, from lists of `image mask` or paired by name, or with polygons or run lengths.

    `train_list` and `val_list` name lists or folders that do not have the usual names, and `image_files` and
    `mask_files` such folders or patterns of files.
    """

    def __init__(
        self,
        root: Path,
        *,
        train_list: str = TRAIN_LIST,
        val_list: str | None = VAL_LIST,
        num_classes: int | None = None,
        ignore_index: int | None = 255,
        size: Size | None = None,
        train_size: Size | None = None,
        zoom: tuple[float, float] = (1.0, 1.0),
        rotation: NonNegativeFloat = 0.0,
        flip: bool = True,
        colour_jitter: NonNegativeFloat = 0.2,
        transform: Transform | None = None,
        batch_size: PositiveInt = 8,
        val_batch_size: PositiveInt = 8,
        workers: Workers = 0,
        val_share: float = 0.2,
        split_seed: int | None = 0,
        image_files: str | None = None,
        mask_files: str | None = None,
        class_file: str | None = AUTO,
        layout: Layout = "auto",
        unlabelled: Unlabelled | None = None,
        overlap: Overlap = "leave_out",
        zero_is_background: bool = False,
    ) -> None:
        inventory, sides = Inventory(data_root(root)), replace(SIDES, patterns=(image_files, mask_files))
        rule, notes = split_rule(train_list, val_list, val_share, split_seed, overlap), inventory.notes
        train: list[Any]
        val: list[Any]
        read: LabelReader | Painter
        if pairs := (None if mask_files else cityscapes.read_folders(inventory, rule)) or find_pairs(
            inventory, sides, rule
        ):
            train, val = pairs.train, pairs.val
            self.class_names, read, kind = find_classes(
                inventory, pairs, num_classes, ignore_index, class_file, zero_is_background
            )
            notes.layout += f"; the masks hold {kind}"
        else:
            inventory.keep(photographs(inventory, image_files))
            reading = Reading(inventory, rule, class_file, outlines=True, unlabelled=unlabelled)
            if (outlined := read_outlines(reading, layout)) is None:
                raise no_pairs(inventory, sides, ", or polygons from COCO, CVAT, LabelMe or YOLO")
            train, val, self.class_names, read = outlined
            if num_classes not in (None, len(self.class_names)):
                raise SafedistError(
                    f"data.num_classes is {num_classes}, but the labels have {len(self.class_names)} classes with the "
                    "background. Leave it null."
                )
        self.num_classes = len(self.class_names)
        self._samples: dict[str, list[Any]] = {"train": train, "val": val}
        self._read, self._notes = read, notes

        augment = Augmentation(
            size, train_size, zoom, rotation, flip, colour_jitter, blank=IGNORED, transform=transform
        )
        self.train_loader = train_loader(train, read, augment, batch_size, workers, isinstance(read, LabelReader))
        self.val_loader = val_loader(val, read, size, val_batch_size, workers) if val else None
        self.samples = [pair.image for pair in (val or train)[:4]]

    def data_summary(self, full: bool) -> dict[str, Any]:
        train, val = self._samples.values()
        facts: dict[str, Any] = {"classes": self.class_names}
        if full:
            pixels = np.zeros(self.num_classes, np.int64)

            def classes_in(sample: Any) -> np.ndarray:
                labels = self._read.labels(sample)
                own = np.bincount(labels[labels != IGNORED], minlength=self.num_classes)
                pixels[:] += own
                return own.nonzero()[0]

            facts["class_counts"] = class_counts(self.class_names, self._samples, classes_in)
            facts["pixel_shares"] = (pixels / max(pixels.sum(), 1)).round(6).tolist()
        return self._notes.summary([one.image for one in train], [one.image for one in val], **facts)

    def _samples_by_split(self) -> dict[str, list[Any]]:
        return self._samples

    def _draw(self, sample: Any) -> tuple[Path, Image.Image]:
        image, labels = self._read(sample)
        image = image.resize((labels.shape[1], labels.shape[0]))
        return sample.image, side_by_side(image, overlay(image, labels.numpy()))
