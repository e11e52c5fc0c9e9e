"""COCO's average precision."""

from collections.abc import Sequence
from typing import NamedTuple

import hotcoco
import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

IOU_50, IOU_75 = 0, 5
ANY_SIZE = (0.0, 1e10)
PLAIN, CROWD, DIFFICULT = 0, 1, 2
_FAR_AWAY = 2.0**17


class Rows(NamedTuple):
    """The boxes of some images. A row has the image's number, x, y, width, height, a value and the label.

    A detection's value is its score. An object's is `PLAIN`, `CROWD` or `DIFFICULT`.
    """

    images: int
    detections: np.ndarray
    objects: np.ndarray

    @classmethod
    def of(cls, counts: np.ndarray, detections: np.ndarray, objects: np.ndarray) -> "Rows":
        """`counts` has the numbers of detections and of objects for each image."""
        numbers, counts = np.arange(len(counts)), counts.reshape(-1, 2).astype(np.int64)
        found, truth = (
            np.column_stack([numbers.repeat(counts[:, side]), rows.reshape(-1, 6)])
            for side, rows in enumerate((detections, objects))
        )
        return cls(len(counts), found, truth)

    @property
    def labels_to_find(self) -> np.ndarray:
        return np.unique(self.objects[self.objects[:, 5] == PLAIN, 6]).astype(int)


class DetectionScores(Metric):
    """`ap`, `ap50`, `ap75`, and `ap/NAME` for each class that has an object to find, as pycocotools gives them.

    `update` takes a mapping for each image: detections with `boxes` (x1, y1, x2, y2), `labels` and `scores`, and
    targets with `boxes`, `labels` and perhaps `crowds` and `difficult`.
    """

    bare_keys = True
    full_state_update = False
    higher_is_better = True
    counts: list[Tensor]
    detections: list[Tensor]
    objects: list[Tensor]

    def __init__(self, class_names: Sequence[str]) -> None:
        super().__init__()
        self.class_names = list(class_names)
        # One entry of each for an update. `counts` says how many of the rows belong to each image.
        for state in ("counts", "detections", "objects"):
            self.add_state(state, [], dist_reduce_fx="cat")

    def update(self, detections: Sequence[dict[str, Tensor]], targets: Sequence[dict[str, Tensor]]) -> None:
        counts = [
            (len(found["labels"]), len(target["labels"])) for found, target in zip(detections, targets, strict=True)
        ]
        self.counts.append(torch.tensor(counts, device=targets[0]["labels"].device))
        self.detections.append(detection_rows(detections))
        self.objects.append(object_rows(targets))

    def compute(self) -> dict[str, Tensor]:
        rows = Rows.of(*(_joined(state) for state in (self.counts, self.detections, self.objects)))
        precision, labels = precisions(rows), rows.labels_to_find
        scores = averages(precision) if len(labels) else dict.fromkeys(("ap", "ap50", "ap75"), 0.0)
        scores |= {f"ap/{self.class_names[label]}": precision[..., place].mean() for place, label in enumerate(labels)}
        return {name: torch.tensor(score, dtype=torch.float64) for name, score in scores.items()}


def detection_rows(detections: Sequence[dict[str, Tensor]]) -> Tensor:
    return _rows(detections, [found["scores"] for found in detections])


def object_rows(targets: Sequence[dict[str, Tensor]]) -> Tensor:
    def kinds(target: dict[str, Tensor]) -> Tensor:
        plain = torch.zeros_like(target["labels"])
        return torch.maximum(CROWD * target.get("crowds", plain), DIFFICULT * target.get("difficult", plain))

    return _rows(targets, list(map(kinds, targets)))


def _rows(images: Sequence[dict[str, Tensor]], values: list[Tensor]) -> Tensor:
    """x, y, width, height, the value and the label."""
    boxes, labels = (torch.cat([image[key] for image in images]).double() for key in ("boxes", "labels"))
    return torch.column_stack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2], torch.cat(values).double(), labels])


def _joined(state: list[Tensor] | Tensor) -> np.ndarray:
    return (state if isinstance(state, Tensor) else torch.cat(state or [torch.empty(0)])).cpu().numpy()


def averages(precision: np.ndarray) -> dict[str, float]:
    means = precision.mean(), precision[IOU_50].mean(), precision[IOU_75].mean()
    return dict(zip(("ap", "ap50", "ap75"), map(float, means), strict=True))


def precisions(rows: Rows) -> np.ndarray:
    """Precision by IoU threshold, recall, and class among those to find."""
    labels = rows.labels_to_find
    detections = rows.detections[np.isin(rows.detections[:, 6], labels)]
    if not len(detections):
        return np.zeros((10, 101, len(labels)))
    scored = rows._replace(detections=detections, objects=rows.objects[np.isin(rows.objects[:, 6], labels)])
    # The sizes of object that COCO also reports would take most of the time.
    return precisions_by_size(scored, labels, [ANY_SIZE])[..., 0]


def precisions_by_size(
    rows: Rows, labels: Sequence[int] | np.ndarray, sizes: Sequence[Sequence[float]], areas: np.ndarray | None = None
) -> np.ndarray:
    """Precision by IoU threshold, recall, class and range of areas. It is -1 where there is nothing to find."""
    evaluation = coco_evaluation(rows, labels, sizes, areas)
    evaluation.evaluate()
    evaluation.accumulate()
    assert evaluation.eval is not None
    return np.asarray(evaluation.eval["precision"])[..., 0]


def coco_evaluation(
    rows: Rows, labels: Sequence[int] | np.ndarray, sizes: Sequence[Sequence[float]], areas: np.ndarray | None = None
) -> hotcoco.COCOeval:
    """Detections get the ids 1, 2 and so on. `areas` are the objects' own, in place of their boxes'."""
    areas = rows.objects[:, 3] * rows.objects[:, 4] if areas is None else areas
    detections, copies = _set_aside(rows)
    kept = rows.objects[:, 5] != DIFFICULT
    objects = np.concatenate([rows.objects[kept], copies])
    truth = hotcoco.COCO.from_arrays(
        [{"id": number, "width": 0, "height": 0} for number in range(rows.images)],
        [{"id": int(label), "name": str(label)} for label in labels],
        objects[:, 0].astype(np.int64),
        objects[:, 6].astype(np.int64),
        np.ascontiguousarray(objects[:, 1:5]),
        # COCO ignores an object whose area is out of range, and the detection that matches it.
        area=np.concatenate([areas[kept], np.full(len(copies), -1.0)]),
        iscrowd=objects[:, 5] == CROWD,
    )
    evaluation = hotcoco.COCOeval(truth, truth.load_res(np.ascontiguousarray(detections)), "bbox")
    evaluation.params.area_rng = [list(size) for size in sizes]
    evaluation.params.area_rng_lbl = ["all", *map(str, range(1, len(sizes)))]
    evaluation.params.max_dets = [100]
    return evaluation


def _set_aside(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Puts Pascal VOC's rule for difficult objects in COCO's terms.

    A detection whose nearest object is difficult is ignored if it overlaps that enough, however many others do too, and
    is false otherwise. So each such detection moves to a place of its own, with a copy of that object. This gives the
    detections and the copies.
    """
    objects, detections, copies = rows.objects, rows.detections.copy(), [np.empty((0, 7))]
    for image in np.unique(objects[objects[:, 5] == DIFFICULT, 0]):
        own = objects[slice(*objects[:, 0].searchsorted([image, image + 1]))]
        own = own[own[:, 5] != CROWD]
        found = detections[slice(*detections[:, 0].searchsorted([image, image + 1]))]
        overlaps = _overlaps(found[:, 1:5], own[:, 1:5]) * (found[:, 6, None] == own[:, 6])
        nearest = own[overlaps.argmax(axis=1)]
        moved = (nearest[:, 5] == DIFFICULT) & (overlaps.max(axis=1) >= 0.5)
        for side in (found, nearest):
            side[:, 1] += _FAR_AWAY * moved * moved.cumsum()
        copies.append(nearest[moved])
    return detections, np.concatenate(copies)


def _overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The IoU of each pair of boxes, which are given as x, y, width and height."""
    first = first[:, None]
    ends = np.minimum(first[..., :2] + first[..., 2:], second[:, :2] + second[:, 2:])
    shared = (ends - np.maximum(first[..., :2], second[:, :2])).clip(0).prod(axis=-1)
    return shared / (first[..., 2:].prod(axis=-1) + second[:, 2:].prod(axis=-1) - shared)
