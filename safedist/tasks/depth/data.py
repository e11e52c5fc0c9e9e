"""Colour images with depth maps."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from safedist import SafedistError
from safedist.tasks._dense.loaders import train_loader, val_loader
from safedist.tasks._dense.pairs import Pair
from safedist.tasks._dense.sources import TRAIN_LIST, VAL_LIST, find_pairs, no_pairs, split_rule
from safedist.tasks._dense.transforms import Augmentation, Size
from safedist.tasks._files import data_root
from safedist.tasks._folders.inventory import Inventory
from safedist.tasks._folders.notes import spread
from safedist.tasks._folders.pairing import Sides, vocabulary
from safedist.tasks._folders.splits import Overlap
from safedist.tasks._folders.summarised import Summarised
from safedist.tasks._images import read_map
from safedist.tasks._loaders import Workers
from safedist.tasks._own_transform import Transform
from safedist.tasks.depth.crops import EvalCrop, benchmark_region, nyu_training_region, scored_region
from safedist.tasks.depth.maps import Scales, check_scale
from safedist.tasks.depth.pictures import beside_colour_map

SIDES = Sides(
    "depth map",
    ("data.image_files", "data.depth_files"),
    cameras=vocabulary("rgb color colour"),
    targets=vocabulary("depth dep dpt gt groundtruth truth label target"),
    never=vocabulary(
        "mask conf confidence normal disp disparity inverse inv seg semantic instance class flow vis viz "
        "visualization colormap colorized preview pred prediction ir infrared velodyne sparse"
    ),
    second=vocabulary("color colour rgb label target"),
)
_SAMPLED = 8


@dataclass(frozen=True)
class _DepthReader:
    """Gives an image and its depth in metres, with zero wherever the depth is not to be used."""

    scales: Scales
    min_depth: float
    max_depth: float
    benchmark_crop: bool
    eval_crop: EvalCrop | None = None
    train_crop: Literal["nyu"] | None = None

    def __call__(self, pair: Pair) -> tuple[Image.Image, Tensor]:
        image, stored = pair.open()
        depth = self.scales.metres(stored, pair.target)
        if self.eval_crop:
            scored = np.zeros(depth.shape, bool)
            scored[scored_region(self.eval_crop, stored.height, stored.width, pair.target)] = True
            depth = depth * scored
        if self.benchmark_crop or self.train_crop:
            find_region = nyu_training_region if self.train_crop else benchmark_region
            region = find_region(stored.height, stored.width, pair.target)
            image = image.resize(stored.size).crop((region[1].start, region[0].start, region[1].stop, region[0].stop))
            depth = depth[region]
        is_valid = (depth > self.min_depth) & (depth < self.max_depth)
        return image, torch.from_numpy(np.where(is_valid, depth.astype(np.float32), np.float32(0)))


class DepthData(Summarised):
    """Images with their depth maps, from lists of `rgb depth [focal]` or paired by name or time.

    `train_list` and `val_list` name lists or folders that do not have the usual names, and `image_files` and
    `depth_files` such folders or patterns of files. `depth_scale` is for 16-bit files.
    """

    def __init__(
        self,
        root: Path,
        *,
        train_list: str = TRAIN_LIST,
        val_list: str | None = VAL_LIST,
        depth_root: Path | None = None,
        depth_scale: PositiveFloat = 1000.0,
        min_depth: float = 0.1,
        max_depth: float = 10.0,
        eval_min_depth: float | None = None,
        eval_crop: EvalCrop | None = None,
        train_crop: Literal["nyu"] | None = None,
        benchmark_crop: bool = False,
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
        depth_files: str | None = None,
        depth_scale_float: PositiveFloat = 1.0,
        depth_scale_8bit: PositiveFloat | None = None,
        check_depth_scale: bool = True,
        overlap: Overlap = "leave_out",
    ) -> None:
        if eval_min_depth is None:
            eval_min_depth = min_depth
        if not (0 <= min_depth < max_depth and 0 <= eval_min_depth < max_depth):
            raise SafedistError(
                f"data.min_depth ({min_depth:g}) and data.eval_min_depth ({eval_min_depth:g}) must be at least 0 and "
                f"below data.max_depth ({max_depth:g}). All are in metres."
            )
        inventory, sides = Inventory(data_root(root)), replace(SIDES, patterns=(image_files, depth_files))
        depth_root = inventory.root / Path(depth_root).expanduser() if depth_root else None
        pairs = find_pairs(
            inventory, sides, split_rule(train_list, val_list, val_share, split_seed, overlap), depth_root
        )
        if pairs is None:
            raise no_pairs(inventory, sides)
        train, val = pairs.train, pairs.val
        self._train, self._val, self._notes = train, val, inventory.notes

        scales = Scales(depth_scale, depth_scale_float, depth_scale_8bit)
        self._read = read = _DepthReader(scales, min_depth, max_depth, benchmark_crop)
        if not any(read(pair)[1].any() for pair in train):
            scale, key = scales.of(read_map(train[0].target), train[0].target)
            raise SafedistError(
                f"no map in {pairs.train_source or inventory.root} has a depth between {min_depth:g} and "
                f"{max_depth:g} m at a scale of {scale:g}. Set {key}, data.min_depth and data.max_depth to suit "
                "the sensor."
            )
        sampled = [pair.target for pair in spread(train, _SAMPLED) + spread(val, _SAMPLED)]
        self._scale = check_scale(inventory, sampled, scales, min_depth, max_depth, check_depth_scale)
        augment = Augmentation(size, train_size, zoom, rotation, flip, colour_jitter, blank=0, transform=transform)
        self.train_loader = train_loader(train, replace(read, train_crop=train_crop), augment, batch_size, workers)
        read = replace(read, min_depth=eval_min_depth, eval_crop=eval_crop)
        self.val_loader = val_loader(val, read, size, val_batch_size, workers) if val else None
        self.samples = [pair.image for pair in (val or train)[:4]]

    def data_summary(self, full: bool) -> dict[str, Any]:
        facts: dict[str, Any] = {"scale": self._scale}
        if full:
            read, ends = self._read, []
            for pair in self._train + self._val:
                depth = read.scales.metres(read_map(pair.target), pair.target)
                if (used := depth[(depth > read.min_depth) & (depth < read.max_depth)]).size:
                    ends += [used.min(), used.max()]
            facts["depth_range"] = [round(float(end(ends)), 3) for end in (min, max)]
        return self._notes.summary([pair.image for pair in self._train], [pair.image for pair in self._val], **facts)

    def _samples_by_split(self) -> dict[str, list[Any]]:
        return {"train": self._train, "val": self._val}

    def _draw(self, sample: Pair) -> tuple[Path, Image.Image]:
        image, depth = self._read(sample)
        return sample.image, beside_colour_map(image.resize((depth.shape[1], depth.shape[0])), depth.numpy())
