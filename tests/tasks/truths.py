"""Reading a folder for a task, and comparing what was read with a layout's truth."""

import warnings
from functools import partial

import pytest

from safedist.tasks.depth import DepthData
from safedist.tasks.detection import DetectionData
from safedist.tasks.fusion import FusionData
from safedist.tasks.reid import ReidData
from safedist.tasks.segmentation import SegmentationData

DATA = {
    "detection": DetectionData,
    "fusion": FusionData,
    "reid": ReidData,
    "depth": partial(DepthData, size=(48, 64)),
    "segmentation": partial(SegmentationData, size=(48, 64)),
}


def read(task, root, truth=(), **settings):
    """The data, read with the settings that the truth says are needed, and the warnings that it gave."""
    needed = {key.removeprefix("data."): value for key, value in dict(truth).get("settings", {}).items()}
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        return DATA[task](root, **needed | settings), [str(warning.message) for warning in heard]


def assert_true(summary, truth):
    found = summary | {"total": summary["train"] + summary["val"], "num_classes": len(summary.get("classes", ()))}
    margins = {"mean_box": {"abs": 1}, "pixel_shares": {"rel": 0.15}, "depth_range": {"abs": 0.02}}
    for key, expected in truth.items():
        if key == "infrared_spread":
            assert found[key] >= expected
        elif key in margins:
            assert found[key] == pytest.approx(expected, **margins[key]), key
        elif key != "settings":
            assert found[key] == expected, key
