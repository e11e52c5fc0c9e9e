"""From a labelled image to a sample on the canvas, and from samples to a batch."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, RandomSampler
from torchvision import tv_tensors
from torchvision.ops import clip_boxes_to_image
from torchvision.transforms import v2

from safedist.tasks._colours import ColourJitter
from safedist.tasks._images import image_size, read_rgb
from safedist.tasks._own_transform import OwnTransform, Transform, checked, own_transform, refuse
from safedist.tasks.detection.canvas import Placement
from safedist.tasks.detection.records import Record
from safedist.tasks.detection.targets import Boxes, padded

_MOST_USUAL_SLOTS = 128


@dataclass(frozen=True)
class Augmentation:
    """`colour_jitter` and `mosaic` end after `epochs`."""

    canvas: tuple[int, int]
    zoom: tuple[float, float]
    flip: float
    colour_jitter: float
    mosaic: float
    epochs: int | None
    transform: Transform | None


class Pictures:
    """How a record's picture is read."""

    keeps_originals = False

    def __init__(self, reduced_decoding: bool) -> None:
        self._reduces = reduced_decoding

    def read(self, record: Record, least_side: int | None = None) -> tuple[Image.Image, np.ndarray]:
        """The picture, perhaps scaled down as far as `least_side` allows, and its boxes at that scale."""
        if least_side is None or not self._reduces:
            return read_rgb(record.image), record.boxes
        image = read_rgb(record.image, least_side)
        return image, record.boxes * np.tile(np.divide(image.size, image_size(record.image)), 2)


class ValidationImages(Dataset[dict[str, Any]]):
    """Targets stay in the original's pixels, with their crowds."""

    def __init__(
        self, records: list[Record], class_names: list[str], pictures: Pictures, canvas: tuple[int, int]
    ) -> None:
        self.records, self.class_names, self.pictures, self.canvas = records, class_names, pictures, canvas

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> dict[str, Any]:
        record = self.records[index]
        image, boxes = self.pictures.read(record)
        placement = Placement.fitted(image, self.canvas)
        target = {
            "boxes": torch.tensor(boxes),
            "labels": torch.tensor(record.labels),
            "crowds": torch.tensor(record.crowds),
            "difficult": torch.tensor(record.difficult),
        }
        sample = {"images": placement.image(image), "targets": target, "placements": placement}
        return sample | ({"originals": v2.functional.pil_to_tensor(image)} if self.pictures.keeps_originals else {})


class TrainingImages(Dataset[dict[str, Any]]):
    """Targets are on the canvas. A negative index gives the sample without colour jitter or mosaic."""

    def __init__(self, records: list[Record], pictures: Pictures, augmentation: Augmentation) -> None:
        self.records, self.pictures, self.augmentation = records, pictures, augmentation
        self._colours = ColourJitter(augmentation.colour_jitter) if augmentation.colour_jitter else None
        self._own = own_transform(augmentation.transform)

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> dict[str, Any]:
        record, mosaic = self.records[index], self.augmentation.mosaic if index >= 0 else 0
        pixels, target = self._mosaic(record) if mosaic and random.random() < mosaic else self._placed(record)
        if self._colours and index >= 0:
            # A fourth channel is infrared.
            pixels[:3] = self._colours(pixels[:3])
        if self._own:
            pixels, target = _transformed(self._own, pixels, target)
        return {"images": pixels, "targets": target}

    def sample_name(self, index: int) -> str:
        return str(self.records[index].image)

    def box_slots(self) -> int:
        """How many boxes a batch has room for in each image, unless one of its images needs more."""
        most = max(len(record.labels) for record in self.records) * (4 if self.augmentation.mosaic else 1)
        return min(max(most, 1), _MOST_USUAL_SLOTS)

    def _placed(self, record: Record, tile: tuple[int, int] | None = None) -> tuple[Tensor, Boxes]:
        canvas, zoom = self.augmentation.canvas, self.augmentation.zoom
        image, boxes = self.pictures.read(record, math.ceil(max(canvas) * max(zoom)))
        placement = Placement.drawn(image, canvas, zoom, self.augmentation.flip)
        placement = placement.in_tile(tile) if tile else placement
        placed, visible = placement.boxes(torch.tensor(boxes))
        kept = visible & ~torch.tensor(record.crowds)
        return placement.image(image), {"boxes": placed[kept], "labels": torch.tensor(record.labels)[kept]}

    def _mosaic(self, record: Record) -> tuple[Tensor, Boxes]:
        """Parts of this image and three others around a random point (Bochkovskiy et al. 2020)."""
        height, width = self.augmentation.canvas
        row, column = (round(side * random.uniform(0.25, 0.75)) for side in (height, width))
        records = random.sample([record, *random.choices(self.records, k=3)], 4)
        tiles, boxes, labels = [], [], []
        for top, rows in ((0, row), (row, height - row)):
            for left, columns in ((0, column), (column, width - column)):
                pixels, target = self._placed(records.pop(), (rows, columns))
                tiles.append(pixels)
                boxes.append(target["boxes"] + torch.tensor([left, top, left, top]))
                labels.append(target["labels"])
        pixels = torch.cat([torch.cat(tiles[:2], dim=2), torch.cat(tiles[2:], dim=2)], dim=1)
        return pixels, {"boxes": torch.cat(boxes), "labels": torch.cat(labels)}


def _transformed(transform: OwnTransform, pixels: Tensor, target: Boxes) -> tuple[Tensor, Boxes]:
    size = pixels.shape[1], pixels.shape[2]
    given = target | {"boxes": tv_tensors.BoundingBoxes(target["boxes"], format="XYXY", canvas_size=size)}
    if len(pixels) > 3:
        # As a mask, it is moved with the picture, and changes of colour pass it by.
        given["infrared"] = tv_tensors.Mask(pixels[3])
    keys = list(given)
    picture, found = transform.pair(pixels[:3], given)
    if not isinstance(found, dict) or not all(isinstance(found.get(key), Tensor) for key in keys):
        refuse(f"a target with the tensors {', '.join(keys)}", found)
    if "infrared" in keys:
        picture = torch.cat([picture, checked(found["infrared"], size, "infrared").to(torch.uint8)[None]])
    boxes = found["boxes"]
    if isinstance(boxes, tv_tensors.BoundingBoxes):
        boxes = v2.functional.convert_bounding_box_format(boxes, new_format="XYXY")
    boxes = clip_boxes_to_image(checked(boxes, (len(boxes), 4), "boxes").float(), size)
    labels = checked(found["labels"], (len(boxes),), "a label for each box,").long()
    kept = (boxes[:, 2:] > boxes[:, :2]).all(dim=1)
    return picture, {"boxes": boxes[kept], "labels": labels[kept]}


class EpochOrder(RandomSampler):
    """A random order, which asks for plain samples from a given epoch on.

    The index carries the choice, so it reaches workers that have long been running, and a resumed run makes the same.
    """

    def __init__(self, dataset: TrainingImages, augmented_epochs: int) -> None:
        super().__init__(dataset)
        self._augmented_epochs, self._epoch = augmented_epochs, 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[int]:
        offset = len(self) if self._epoch >= self._augmented_epochs else 0
        return (index - offset for index in super().__iter__())


def collate(samples: list[dict[str, Any]]) -> dict[str, Any]:
    batch: dict[str, Any] = {key: [sample[key] for sample in samples] for key in samples[0]}
    return batch | {"images": torch.stack(batch["images"])}


def collate_padded(samples: list[dict[str, Any]], slots: int) -> dict[str, Any]:
    batch = collate(samples)
    return batch | {"targets": padded(batch["targets"], slots)}
