"""The parts of an image that the NYU and KITTI benchmarks use, as slices of rows and columns."""

from pathlib import Path
from typing import Literal

from safedist import SafedistError

EvalCrop = Literal["nyu", "garg"]


def scored_region(crop: EvalCrop, height: int, width: int, path: Path) -> tuple[slice, slice]:
    if crop == "garg":
        rows = slice(int(0.40810811 * height), int(0.99189189 * height))
        return rows, slice(int(0.03594771 * width), int(0.96405229 * width))
    if (height, width) != (480, 640):
        raise SafedistError(
            f"{path} is {width}x{height}, but NYU's evaluation crop fits only 640x480. "
            "Set data.eval_crop=null to score whole images."
        )
    return slice(45, 471), slice(41, 601)


def nyu_training_region(height: int, width: int, path: Path) -> tuple[slice, slice]:
    """The frame without the blank border that aligning the two cameras has left."""
    if (height, width) != (480, 640):
        raise SafedistError(
            f"{path} is {width}x{height}, but NYU's training crop fits only 640x480. "
            "Set data.train_crop=null to train on whole images."
        )
    return slice(45, 472), slice(43, 608)


def benchmark_region(height: int, width: int, path: Path) -> tuple[slice, slice]:
    """KITTI's 352 rows and 1216 columns at the bottom centre."""
    if height < 352 or width < 1216:
        raise SafedistError(
            f"{path} is {width}x{height}, which is smaller than KITTI's benchmark crop of 1216x352. "
            "Set data.benchmark_crop=false to use whole images."
        )
    left = (width - 1216) // 2
    return slice(height - 352, height), slice(left, left + 1216)
