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
        self.confusion += confusion_of(estimates, labels, len(self.class_names))

    def compute(self) -> dict[str, Tensor]:
        if not self.confusion.any():
            warn("every validation pixel is ignored, so there are no scores. Check data.ignore_index.")
            return {}
        return scores_of(self.confusion, self.class_names)


def confusion_of(estimates: Tensor, labels: Tensor, classes: int) -> Tensor:
    """The number of pixels by their label, in rows, and their estimate."""
    cells = (labels.long() * classes + estimates)[labels != IGNORED]
    return torch.bincount(cells, minlength=classes**2).view(classes, classes)


def scores_of(confusion: Tensor, class_names: Sequence[str]) -> dict[str, Tensor]:
    right = confusion.diagonal().double()
    unions = confusion.sum(0) + confusion.sum(1) - right
    present = unions.nonzero()[:, 0]
    ious = right[present] / unions[present]
    by_class = {f"iou/{class_names[label]}": iou for label, iou in zip(present.tolist(), ious, strict=True)}
    return {"miou": ious.mean(), "pixel_accuracy": right.sum() / confusion.sum(), **by_class}
