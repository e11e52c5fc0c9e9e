"""The objects of a batch: a mapping for each image, or one mapping of tensors that are padded to fixed shapes."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

Boxes = dict[str, Tensor]
Targets = Boxes | Sequence[Boxes]
PADDING = -1


def padded(targets: Targets, slots: int = 1) -> Boxes:
    """`boxes` of shape (images, slots, 4), filled up with zeros, and `labels`, filled up with -1.

    Where an image has more objects, `slots` grows fourfold, so that a run meets few shapes.
    """
    if isinstance(targets, Mapping):
        return targets
    while slots < max(len(target["boxes"]) for target in targets):
        slots *= 4
    boxes = targets[0]["boxes"].new_zeros(len(targets), slots, 4)
    labels = boxes.new_full((len(targets), slots), PADDING, dtype=torch.int64)
    for image, target in enumerate(targets):
        count = len(target["boxes"])
        boxes[image, :count], labels[image, :count] = target["boxes"], target.get("labels", 0)
    return {"boxes": boxes, "labels": labels}


def unpadded(targets: Boxes) -> list[Boxes]:
    """A mapping for each image. The host waits for the device to learn how many objects each has."""
    counts = (targets["labels"] != PADDING).sum(dim=1).tolist()
    return [{key: values[image, :count] for key, values in targets.items()} for image, count in enumerate(counts)]
