"""Every shipped recipe at its smallest, with drawn data. Only sizes change: optimizers and layouts stay as shipped."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from tests.tasks.boxes import SCENES, draw, write, write_yolo, yolo_text
from tests.tasks.drawn import blocks, write_market, write_set

_FOLDER = Path(__file__).parents[2] / "recipes"
RECIPES = sorted(path.relative_to(_FOLDER).with_suffix("").as_posix() for path in _FOLDER.rglob("*.yaml"))


def _write_maps(root, values, dtype):
    maps = [blocks(values, (48, 64), seed, dtype) for seed in range(12)]
    write_set(root, maps, maps[:2])


def _write_boxes(root, images="images/{}", labels="labels/{}"):
    size, objects = SCENES["train"]["a1"]
    draw(root / images.format("train") / "a6.png", size, objects)
    write(root / labels.format("train") / "a6.txt", yolo_text(size, objects))
    return write_yolo(root, images, labels)


def _write_pairs(root):
    for path in list(_write_boxes(root, "{}/vi", "{}/labels").rglob("*.png")):
        (path.parents[1] / "ir").mkdir(exist_ok=True)
        Image.open(path).getchannel("B").save(path.parents[1] / "ir" / path.name)


class Task(NamedTuple):
    write: Callable[[Path], object]
    """Draws a set that makes three batches an epoch."""
    settings: list[str]
    inputs: str
    """Something in that set to predict."""
    prediction: str
    """A file that predicting it writes."""
    many_inputs: str = "rgb"
    """A folder in that set with several things to predict."""


_BACKBONE = ["model.backbone=test_resnet", "model.pretrained=false"]
_MAPS = ["data.size=[64,64]", "data.train_size=[64,64]", "data.batch_size=4"]
_BOXES = [*_BACKBONE, "model.channels=64", "model.head_convs=1", "data.size=[64,64]", "data.batch_size=2"]
_TASKS = {
    "reid": Task(
        lambda root: write_market(root, 6),
        [*_BACKBONE, "data.size=[32,32]", "data.batch_size=4", "data.images_per_identity=2"],
        "query/0001_c1s1_000000_00.png",
        "0001_c1s1_000000_00-matches.jpg",
        ".",
    ),
    "depth": Task(
        lambda root: _write_maps(root, [0, 700, 2500, 4000], np.uint16),
        [*_BACKBONE, *_MAPS, "model.channels=8", "data.eval_crop=null", "data.benchmark_crop=false"],
        "rgb/val0.png",
        "val0-depth.png",
    ),
    "segmentation": Task(
        lambda root: _write_maps(root, [0, 1, 2, 255], np.uint8),
        [*_BACKBONE, *_MAPS, "model.channels=8"],
        "rgb/val0.png",
        "val0-labels.png",
    ),
    "detection": Task(_write_boxes, _BOXES, "images/val/b1.png", "b1-boxes.jpg", "images"),
    "fusion": Task(_write_pairs, _BOXES, "val", "b1-fused.png", "train"),
}
_TASKS["demo"] = _TASKS["reid"]
_TASKS["segmentation/bisenetv2"] = _TASKS["segmentation"]._replace(settings=_MAPS)


def task_of(recipe):
    return _TASKS.get(recipe) or _TASKS[recipe.split("/")[0]]


def write_data(recipe, root):
    """Draws a set for the recipe's task, and gives the settings that make the recipe quick on it."""
    task_of(recipe).write(root)
    return task_of(recipe).settings
