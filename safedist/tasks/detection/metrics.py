"""COCO's average precision."""

from collections.abc import Sequence

import hotcoco
import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

_IOU_50, _IOU_75 = 0, 5


class DetectionScores(Metric):
    """`ap`, `ap50`, `ap75`, and `ap/NAME` for each class that has an object to find, as pycocotools gives them.

    `update` takes a mapping for each image: detections with `boxes` (x1, y1, x2, y2), `labels` and `scores`, and
    targets with `boxes`, `labels` and perhaps `crowds`.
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
        targets = [{"crowds": torch.zeros_like(target["labels"])} | target for target in targets]
        self.counts.append(torch.tensor(counts, device=targets[0]["labels"].device))
        self.detections.append(_rows(detections, "scores"))
        self.objects.append(_rows(targets, "crowds"))

    def compute(self) -> dict[str, Tensor]:
        counts, detections, objects = (_joined(state) for state in (self.counts, self.detections, self.objects))
        if len(detections) and len(objects):
            precision = _precision(counts, detections, objects, len(self.class_names))
        else:
            precision = np.zeros((10, 1, len(self.class_names)))
        present = np.unique(objects[objects[:, 4] == 0, 5] if len(objects) else []).astype(int)
        scored = precision[..., present] if len(present) else np.zeros((10, 1))
        scores = {"ap": scored.mean(), "ap50": scored[_IOU_50].mean(), "ap75": scored[_IOU_75].mean()}
        scores |= {f"ap/{self.class_names[label]}": precision[..., label].mean() for label in present}
        return {name: torch.tensor(score, dtype=torch.float64) for name, score in scores.items()}


def _rows(images: Sequence[dict[str, Tensor]], extra: str) -> Tensor:
    """x, y, width, height, the extra value and the label."""
    boxes, values, labels = (torch.cat([image[key] for image in images]).double() for key in ("boxes", extra, "labels"))
    return torch.column_stack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2], values, labels])


def _joined(state: list[Tensor] | Tensor) -> np.ndarray:
    return (state if isinstance(state, Tensor) else torch.cat(state or [torch.empty(0)])).cpu().numpy()


def _precision(counts: np.ndarray, detections: np.ndarray, objects: np.ndarray, num_classes: int) -> np.ndarray:
    """Precision by IoU threshold, recall and class."""
    image_ids = np.arange(len(counts))
    truth = hotcoco.COCO.from_arrays(
        [{"id": image_id, "width": 0, "height": 0} for image_id in range(len(counts))],
        [{"id": label, "name": str(label)} for label in range(num_classes)],
        image_ids.repeat(counts[:, 1]),
        objects[:, 5].astype(np.int64),
        objects[:, :4],
        iscrowd=objects[:, 4].astype(bool),
    )
    found = truth.load_res(np.column_stack([image_ids.repeat(counts[:, 0]), detections]))
    evaluation = hotcoco.COCOeval(truth, found, "bbox")
    # The sizes of object and the lower limits that COCO also reports would take most of the time.
    evaluation.params.area_rng, evaluation.params.area_rng_lbl = [[0.0, 1e10]], ["all"]
    evaluation.params.max_dets = [100]
    evaluation.evaluate()
    evaluation.accumulate()
    assert evaluation.eval is not None
    return np.asarray(evaluation.eval["precision"])[..., 0, 0]
