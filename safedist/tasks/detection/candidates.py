"""A detector's boxes and scores before suppression, for an exported model.

torchvision loops over the images, makes tensors whose sizes depend on their values, and has operators of its own. This
does the same arithmetic on the whole batch, at fixed sizes and with torch's operators alone.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.models.detection import FCOS, FasterRCNN
from torchvision.ops import MultiScaleRoIAlign


def candidates(detector: Any, features: list[Tensor], size: Sequence[int]) -> dict[str, Tensor]:
    """Corners in pixels, and a score for each class. Faster R-CNN has corners for each class too."""
    if isinstance(detector, FasterRCNN):
        return _second_stage(detector.roi_heads, features, *_proposals(detector.rpn, features, size), size)
    outputs, anchors = detector.head(features), torch.cat(_anchors(detector.anchor_generator, features))
    scores = outputs["cls_logits"].sigmoid()
    if isinstance(detector, FCOS):
        scores = (scores * outputs["bbox_ctrness"].sigmoid()).sqrt()
        boxes = detector.box_coder.decode(outputs["bbox_regression"], anchors)
    else:
        boxes = _decoded(detector.box_coder, outputs["bbox_regression"], anchors)
    return {"boxes": _clipped(boxes, size), "scores": scores}


def _anchors(generator: Any, features: list[Tensor]) -> list[Tensor]:
    by_level = generator.grid_anchors([level.shape[-2:] for level in features], generator.strides)
    return [anchors.to(features[0]) for anchors in by_level]


def _decoded(coder: Any, codes: Tensor, anchors: Tensor) -> Tensor:
    codes, sides = codes / codes.new_tensor(coder.weights), anchors[..., 2:] - anchors[..., :2]
    centres = anchors[..., :2] + (0.5 + codes[..., :2]) * sides
    halves = 0.5 * codes[..., 2:].clamp(max=coder.bbox_xform_clip).exp() * sides
    return torch.cat([centres - halves, centres + halves], dim=-1)


def _clipped(boxes: Tensor, size: Sequence[int]) -> Tensor:
    return torch.minimum(boxes.clamp(min=0), boxes.new_tensor([size[1], size[0]] * 2))


def _rows(values: Tensor, indices: Tensor) -> Tensor:
    return values.gather(1, indices[..., None].expand(-1, -1, values.shape[-1]))


def _proposals(rpn: Any, features: list[Tensor], size: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The same number for each image, and which of them are real."""
    anchors = _anchors(rpn.anchor_generator, features)
    count = min(rpn.pre_nms_top_n(), len(anchors[0]))
    scores, chosen = [], []
    for logits, codes, level in zip(*rpn.head(features), anchors, strict=True):
        logits, best = logits.permute(0, 2, 3, 1).flatten(1).topk(min(count, len(level)))
        codes = _rows(codes.permute(0, 2, 3, 1).reshape(-1, len(level), 4), best)
        # A coarse level is filled up to the others' length.
        scores.append(F.pad(logits, (0, count - best.shape[1]), value=-torch.inf))
        chosen.append(F.pad(torch.cat([codes, level[best]], dim=-1), (0, 0, 0, count - best.shape[1])))
    logits = torch.stack(scores, dim=1)
    boxes = _clipped(_decoded(rpn.box_coder, *torch.stack(chosen, dim=1).split(4, dim=-1)), size)
    eligible = ((boxes[..., 2:] - boxes[..., :2]).amin(-1) >= rpn.min_size) & (logits.sigmoid() >= rpn.score_thresh)
    kept = _unsuppressed(boxes.flatten(0, 1), eligible.flatten(0, 1), rpn.nms_thresh).reshape(logits.shape)
    logits, best = (
        logits.masked_fill(~kept, -torch.inf).flatten(1).topk(min(rpn.post_nms_top_n(), sum(map(len, anchors))))
    )
    return _rows(boxes.flatten(1, 2), best), logits > -torch.inf


def _unsuppressed(boxes: Tensor, eligible: Tensor, threshold: float) -> Tensor:
    """Greedy suppression of boxes in falling order of score, as a fixed point (Cluster-NMS, Zheng et al. 2021)."""
    left, top, right, bottom = boxes.unbind(-1)
    width = torch.minimum(right[:, None], right[..., None]) - torch.maximum(left[:, None], left[..., None])
    height = torch.minimum(bottom[:, None], bottom[..., None]) - torch.maximum(top[:, None], top[..., None])
    shared, areas = width.clamp(min=0) * height.clamp(min=0), (right - left) * (bottom - top)
    beats = (shared > threshold * (areas[:, None] + areas[..., None] - shared)).to(boxes.dtype).triu(1)
    start = eligible.to(boxes.dtype)

    def has_changed(kept: Tensor, before: Tensor) -> Tensor:
        return (kept - before).abs().sum() > 0

    def suppress(kept: Tensor, before: Tensor) -> tuple[Tensor, Tensor]:
        return start * ((kept[:, None] @ beats)[:, 0] == 0), kept.clone()

    state = start.clone(), start - 1
    if torch.compiler.is_exporting():
        return torch.while_loop(has_changed, suppress, state)[0] > 0
    # Outside an export, torch.while_loop would take seconds to compile its functions.
    while has_changed(*state):
        state = suppress(*state)
    return state[0] > 0


def _second_stage(
    heads: Any, features: list[Tensor], proposals: Tensor, is_real: Tensor, size: Sequence[int]
) -> dict[str, Tensor]:
    pooled = _pooled(heads.box_roi_pool, features, proposals, size)
    logits, codes = heads.box_predictor(heads.box_head(pooled.flatten(0, 1)))
    count, classes = proposals.shape[1], logits.shape[-1]
    # Class 0 is the background.
    scores = logits.reshape(-1, count, classes).softmax(-1)[..., 1:]
    boxes = _decoded(heads.box_coder, codes.reshape(-1, count, classes, 4)[:, :, 1:], proposals[:, :, None])
    return {"boxes": _clipped(boxes, size) * is_real[..., None, None], "scores": scores * is_real[..., None]}


def _pooled(pool: MultiScaleRoIAlign, features: list[Tensor], boxes: Tensor, size: Sequence[int]) -> Tensor:
    """What `pool` gives, by image and box. The levels lie one below the other, so that one look-up serves all boxes."""
    levels = features[: len(pool.featmap_names)]
    sheet = torch.cat([F.pad(level, (0, levels[0].shape[3] - level.shape[3])) for level in levels], dim=2)
    exponents = [round(math.log2(size[0] / level.shape[2])) for level in levels]
    tops = [sum(level.shape[2] for level in levels[:index]) for index in range(len(levels))]
    table = [
        (2.0**-e, level.shape[3], level.shape[2], 0, top) for e, level, top in zip(exponents, levels, tops, strict=True)
    ]

    sides = boxes[..., 2:] - boxes[..., :2]
    fitting = pool.canonical_level + ((sides[..., 0] * sides[..., 1]).sqrt() / pool.canonical_scale).log2() + 1e-6
    chosen = fitting.floor().clamp(exponents[0], exponents[-1]).long() - exponents[0]
    scale, extent, corner = (part[:, :, None] for part in boxes.new_tensor(table)[chosen].split([1, 2, 2], dim=-1))

    count = pool.output_size[0] * pool.sampling_ratio
    shares = (torch.arange(count).to(boxes)[:, None] + 0.5) / count
    points = boxes[:, :, None, :2] * scale + shares * (sides[:, :, None] * scale).clamp(min=1)
    # A point more than a cell outside its level counts as zero, and a nearer one moves to the edge.
    is_inside = points <= extent
    places = (2 * (torch.minimum(points, extent - 1) + corner) + 1) / boxes.new_tensor(sheet.shape[:1:-1]) - 1
    xs, ys = torch.where(is_inside, places, 3.0).unbind(-1)
    grid = torch.stack(torch.broadcast_tensors(xs[:, :, None], ys[..., None]), dim=-1).flatten(1, 2)
    means = F.avg_pool2d(F.grid_sample(sheet, grid, align_corners=False), pool.sampling_ratio)
    return means.unflatten(2, (-1, pool.output_size[0])).transpose(1, 2)
