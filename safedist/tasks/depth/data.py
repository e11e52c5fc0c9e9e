"""Colour images with 16-bit depth maps, from lists."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from safedist import SafedistError
from safedist.tasks._dense.loaders import train_loader, val_loader
from safedist.tasks._dense.pairs import Pair, read_pairs
from safedist.tasks._dense.transforms import Augmentation, Size
from safedist.tasks._files import data_root
from safedist.tasks.depth.crops import EvalCrop, benchmark_region, scored_region


@dataclass(frozen=True)
class _DepthReader:
    """Gives an image and its depth in metres, with zero wherever the depth is not to be used."""

    depth_scale: float
    min_depth: float
    max_depth: float
    benchmark_crop: bool
    eval_crop: EvalCrop | None = None

    def __call__(self, pair: Pair) -> tuple[Image.Image, Tensor]:
        image, stored = pair.open()
        if not stored.mode.startswith("I"):
            kind = "floating-point" if stored.mode == "F" else "8-bit"
            raise SafedistError(
                f"{pair.target} is not a 16-bit depth map: it holds {kind} values (mode {stored.mode}). "
                f"Save metres times data.depth_scale ({self.depth_scale:g}) as a 16-bit grey PNG."
            )
        # Compared in float64: in float32, 100 / 1000 is above 0.1.
        depth = np.asarray(stored, np.float64) / self.depth_scale
        used = np.full(depth.shape, self.eval_crop is None)
        if self.eval_crop:
            used[scored_region(self.eval_crop, stored.height, stored.width, pair.target)] = True
        depth = np.where(used & (depth > self.min_depth) & (depth < self.max_depth), depth, 0)
        if self.benchmark_crop:
            region = benchmark_region(stored.height, stored.width, pair.target)
            image = Image.fromarray(np.asarray(image.resize(stored.size))[region])
            depth = depth[region]
        return image, torch.from_numpy(depth.astype(np.float32))


class DepthData:
    """The images that `train_list` and `val_list` name, a line for each: `rgb depth [focal]`."""

    def __init__(
        self,
        root: Path,
        *,
        train_list: str = "train.txt",
        val_list: str | None = "val.txt",
        depth_root: Path | None = None,
        depth_scale: PositiveFloat = 1000.0,
        min_depth: float = 0.1,
        max_depth: float = 10.0,
        eval_min_depth: float | None = None,
        eval_crop: EvalCrop | None = None,
        benchmark_crop: bool = False,
        size: Size | None = None,
        train_size: Size | None = None,
        zoom: tuple[float, float] = (1.0, 1.0),
        rotation: NonNegativeFloat = 0.0,
        flip: bool = True,
        colour_jitter: NonNegativeFloat = 0.2,
        batch_size: PositiveInt = 8,
        val_batch_size: PositiveInt = 8,
        workers: NonNegativeInt = 0,
    ) -> None:
        if eval_min_depth is None:
            eval_min_depth = min_depth
        if not (0 <= min_depth < max_depth and 0 <= eval_min_depth < max_depth):
            raise SafedistError(
                f"data.min_depth ({min_depth:g}) and data.eval_min_depth ({eval_min_depth:g}) must be at least 0 and "
                f"below data.max_depth ({max_depth:g}). All are in metres."
            )
        root = data_root(root)
        depth_root = root / Path(depth_root).expanduser() if depth_root else None
        train = read_pairs(root, train_list, "data.train_list", depth_root)
        val = read_pairs(root, val_list, "data.val_list", depth_root) if val_list else []

        read = _DepthReader(depth_scale, min_depth, max_depth, benchmark_crop)
        if not any(read(pair)[1].any() for pair in train):
            raise SafedistError(
                f"no map in {root / train_list} has a depth between {min_depth:g} and {max_depth:g} m at a scale of "
                f"{depth_scale:g}. Set data.depth_scale, data.min_depth and data.max_depth to suit the sensor."
            )
        augment = Augmentation(size, train_size, zoom, rotation, flip, colour_jitter, blank=0)
        self.train_loader = train_loader(train, read, augment, batch_size, workers)
        read = replace(read, min_depth=eval_min_depth, eval_crop=eval_crop)
        self.val_loader = val_loader(val, read, size, val_batch_size, workers) if val else None
        self.samples = [pair.image for pair in (val or train)[:4]]
