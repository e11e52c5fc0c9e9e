"""Intersection over union and pixel accuracy, from one confusion matrix of the whole set."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchmetrics import Metric

from safedist.tasks._warnings import warn
from safedist.tasks.segmentation.labels import IGNORED


class SegmentationScores(Metric):
    """Takes maps of class numbers. A class that is neither labelled nor predicted anywhere has no score."""

    bare_keys = True
    full_state_update = False
    higher_is_better = True
    confusion: Tensor

    def __init__(self, class_names: Sequence[str]) -> None:
        super().__init__()
        self.class_names = list(class_names)
        classes = len(self.class_names)
        self.add_state("confusion", torch.zeros(classes, classes, dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, estimates: Tensor, labels: Tensor) -> None:
        cells = (labels.long() * len(self.class_names) + estimates)[labels != IGNORED]
        self.confusion += torch.bincount(cells, minlength=self.confusion.numel()).view_as(self.confusion)

    def compute(self) -> dict[str, Tensor]:
        if not self.confusion.any():
            warn("every validation pixel is ignored, so there are no scores. Check data.ignore_index.")
            return {}
        right = self.confusion.diagonal().double()
        unions = self.confusion.sum(0) + self.confusion.sum(1) - right
        ious = {
            f"iou/{name}": overlap / union
            for name, overlap, union in zip(self.class_names, right, unions, strict=True)
            if union
        }
        miou = torch.stack(list(ious.values())).mean()
        return {"miou": miou, "pixel_accuracy": right.sum() / self.confusion.sum(), **ious}
