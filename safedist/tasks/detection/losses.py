"""The matching and losses of FCOS and RetinaNet, with torchvision's values.

They mask where torchvision selects. So their shapes are fixed, and the host never waits for the device.
"""

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import sigmoid_focal_loss

from safedist import Mean
from safedist.tasks.detection.targets import PADDING, Boxes

_CENTRE_RADIUS = 1.5
_LARGEST_AREA = 1e8
_BACKGROUND_IOU, _FOREGROUND_IOU = 0.4, 0.5
_EPSILON = 1e-7


def fcos_losses(outputs: dict[str, Tensor], anchors_by_level: list[Tensor], targets: Boxes) -> dict[str, Mean]:
    """Each term is divided by the foreground count of the global batch."""
    anchors = torch.cat(anchors_by_level)
    centres, sides = _centres(anchors), _sides(anchors)
    foreground, matches = _match_by_place(anchors_by_level, targets)
    boxes, labels = _matched(targets, matches, foreground, anchors)

    distances = outputs["bbox_regression"]
    found = torch.cat([centres - distances[..., :2] * sides, centres + distances[..., 2:] * sides], dim=-1)
    before, after = centres - boxes[..., :2], boxes[..., 2:] - centres
    across, down = (torch.minimum(before, after) / torch.maximum(before, after)).unbind(-1)
    centreness = F.binary_cross_entropy_with_logits(
        outputs["bbox_ctrness"][..., 0], (across * down).sqrt(), reduction="none"
    )
    # An image without objects counts as one, so that a batch of them still teaches what is background.
    count = foreground.sum(dim=1).clamp(min=1).sum()
    return {
        "classification": Mean(_focal(outputs["cls_logits"], labels).sum(), count),
        "bbox_regression": Mean(((1 - _generalised_iou(found, boxes)) * foreground).sum(), count),
        "bbox_ctrness": Mean((centreness * foreground).sum(), count),
    }


def _match_by_place(anchors_by_level: list[Tensor], targets: Boxes) -> tuple[Tensor, Tensor]:
    """Whether each anchor has an object, and which: the smallest whose centre is near and that suits its level."""
    boxes = targets["boxes"][:, None]
    left, top, right, bottom = boxes.unbind(-1)
    centre_x, centre_y = _centres(boxes).unbind(-1)
    # Padding has no inside, so nothing matches it.
    priority, best = _LARGEST_AREA - _area(boxes), []
    for level, anchors in enumerate(anchors_by_level):
        (x, y), size = _centres(anchors)[..., None].unbind(1), _sides(anchors)[:, :1]
        fits = torch.maximum((x - centre_x).abs(), (y - centre_y).abs()) < _CENTRE_RADIUS * size
        fits = fits & (x > left) & (x < right) & (y > top) & (y < bottom)
        reach = torch.maximum(torch.maximum(x - left, right - x), torch.maximum(y - top, bottom - y))
        if level > 0:
            fits = fits & (reach > 4 * size)
        if level < len(anchors_by_level) - 1:
            fits = fits & (reach < 8 * size)
        best.append((fits * priority).max(dim=2))
    return torch.cat([one[0] for one in best], dim=1) > 0, torch.cat([one[1] for one in best], dim=1)


def retinanet_losses(outputs: dict[str, Tensor], anchors: Tensor, targets: Boxes) -> dict[str, Tensor]:
    """Each image's terms are divided by its own foreground count, and averaged."""
    # An image at a time: the overlaps of a whole batch with 200,000 anchors would take gigabytes.
    by_image = [
        _match_by_overlap(anchors, boxes, labels)
        for boxes, labels in zip(targets["boxes"], targets["labels"], strict=True)
    ]
    foreground, counted, matches = (torch.stack([one[place] for one in by_image]) for place in range(3))
    boxes, labels = _matched(targets, matches, foreground, anchors)

    sides = _sides(anchors)
    codes = torch.cat([(_centres(boxes) - _centres(anchors)) / sides, (_sides(boxes) / sides).log()], dim=-1)
    count = foreground.sum(dim=1).clamp(min=1)
    return {
        "classification": ((_focal(outputs["cls_logits"], labels).sum(dim=2) * counted).sum(dim=1) / count).mean(),
        "bbox_regression": (
            (((outputs["bbox_regression"] - codes).abs().sum(dim=2)) * foreground).sum(dim=1) / count
        ).mean(),
    }


def _match_by_overlap(anchors: Tensor, boxes: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each anchor: whether it has an object, whether it counts at all, and the object that it overlaps most."""
    shared, united = _intersection_and_union(boxes[:, None], anchors)
    is_real = (labels != PADDING)[:, None]
    overlaps = (shared / united).masked_fill(~is_real, -1)
    most, matches = overlaps.max(dim=0)
    # Every object gets its best anchors, however little they overlap it.
    foreground = (most >= _FOREGROUND_IOU) | (is_real & (overlaps == overlaps.amax(dim=1, keepdim=True))).any(dim=0)
    return foreground, foreground | (most < _BACKGROUND_IOU), matches


def _matched(targets: Boxes, matches: Tensor, foreground: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
    """Each anchor's box and label. In the background the box is the anchor itself, which keeps masked terms finite."""
    boxes = targets["boxes"].gather(1, matches[..., None].expand(-1, -1, 4))
    return boxes.where(foreground[..., None], anchors), targets["labels"].gather(1, matches).masked_fill(
        ~foreground, PADDING
    )


def _focal(logits: Tensor, labels: Tensor) -> Tensor:
    is_own = labels[..., None] == torch.arange(logits.shape[-1], device=labels.device)
    return sigmoid_focal_loss(logits, is_own.to(logits.dtype))


def _generalised_iou(first: Tensor, second: Tensor) -> Tensor:
    shared, united = _intersection_and_union(first, second)
    across, down = (
        torch.maximum(first[..., 2:], second[..., 2:]) - torch.minimum(first[..., :2], second[..., :2])
    ).unbind(-1)
    return shared / (united + _EPSILON) - (across * down - united) / (across * down + _EPSILON)


def _intersection_and_union(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    across, down = (
        (torch.minimum(first[..., 2:], second[..., 2:]) - torch.maximum(first[..., :2], second[..., :2]))
        .relu()
        .unbind(-1)
    )
    shared = across * down
    return shared, _area(first) + _area(second) - shared


def _centres(boxes: Tensor) -> Tensor:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def _sides(boxes: Tensor) -> Tensor:
    return boxes[..., 2:] - boxes[..., :2]


def _area(boxes: Tensor) -> Tensor:
    # Not `prod`, whose backward pass waits for the device to look for zeros.
    across, down = _sides(boxes).unbind(-1)
    return across * down
