"""torchvision's detectors, run on features that are already computed.

Their own `forward` resizes, pads to the local batch's largest image and calls the backbone. Here the data decides the
size, and another head may share the features.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection import FCOS, FasterRCNN, RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.fcos import FCOSHead
from torchvision.models.detection.image_list import ImageList

from safedist import Mean
from safedist.tasks._precision import at_least_float32
from safedist.tasks.detection.losses import fcos_losses, retinanet_losses
from safedist.tasks.detection.norms import ChannelsLastGroupNorm
from safedist.tasks.detection.targets import Boxes, unpadded

Losses = dict[str, Tensor | Mean]

# COCO scores the best 100 of an image, however low, so a higher threshold only loses recall.
_SCORE_THRESHOLD = 0.05
_MAX_DETECTIONS = 100
_SHAPES = (0.5, 1.0, 2.0)
_ONE_STAGE_ROWS = ("head.classification_head.cls_logits.weight", "head.classification_head.cls_logits.bias")


class _Anchors(AnchorGenerator):
    """Anchors at the true strides and in the model's type.

    torchvision derives strides from sizes, which is off unless they divide, and takes the features' type, in which
    bf16 moves an anchor by up to 4 pixels.
    """

    def __init__(self, strides: Sequence[int], scales: Sequence[float], shapes: Sequence[float]) -> None:
        sizes = tuple(tuple(int(stride * scale) for scale in scales) for stride in strides)
        super().__init__(sizes, (tuple(shapes),) * len(strides))
        self.strides = [(stride, stride) for stride in strides]
        # As a buffer they move with the model. Copying them over in `forward` would wait for the device.
        self.register_buffer("cells", torch.stack(self.cell_anchors), persistent=False)

    def by_level(self, features: list[Tensor]) -> list[Tensor]:
        anchors = []
        for level, (stride, _), cells in zip(features, self.strides, at_least_float32(self.cells), strict=True):
            rows, columns = (torch.arange(side, device=cells.device) * stride for side in level.shape[-2:])
            ys, xs = torch.meshgrid(rows, columns, indexing="ij")
            anchors.append((torch.stack([xs, ys, xs, ys], dim=-1).view(-1, 1, 4) + cells).view(-1, 4))
        return anchors

    def forward(self, images: ImageList, features: list[Tensor]) -> list[Tensor]:
        return [torch.cat(self.by_level(features))] * len(images.image_sizes)


def _no_backbone(channels: int) -> nn.Module:
    backbone: Any = nn.Identity()
    backbone.out_channels = channels
    return backbone


def _widen(outputs: Any) -> Any:
    """Half precision cannot hold a box's corners, nor the sum of a loss over all anchors."""
    if isinstance(outputs, Tensor):
        return at_least_float32(outputs)
    if isinstance(outputs, dict):
        return {name: _widen(output) for name, output in outputs.items()}
    return [_widen(output) for output in outputs]


def _widen_hook(module: nn.Module, inputs: Any, outputs: Any) -> Any:
    return _widen(outputs)


def _detect_by_level(detector: FCOS | RetinaNet, images: ImageList, features: list[Tensor]) -> list[Boxes]:
    counts = _anchor_counts(detector, features)
    outputs = {name: output.split(counts, dim=1) for name, output in _widen(detector.head(features)).items()}
    anchors = [anchors.split(counts) for anchors in detector.anchor_generator(images, features)]
    return detector.postprocess_detections(outputs, anchors, images.image_sizes)


def _anchor_counts(detector: FCOS | RetinaNet, features: list[Tensor]) -> list[int]:
    per_place = detector.anchor_generator.num_anchors_per_location()[0]
    return [level.shape[-2] * level.shape[-1] * per_place for level in features]


class Fcos(FCOS):
    class_rows = _ONE_STAGE_ROWS

    def __init__(self, channels: int, strides: Sequence[int], num_classes: int, convs: int) -> None:
        super().__init__(
            _no_backbone(channels),
            num_classes,
            anchor_generator=_Anchors(strides, [1], [1.0]),
            head=FCOSHead(channels, 1, num_classes, convs),
            score_thresh=_SCORE_THRESHOLD,
            detections_per_img=_MAX_DETECTIONS,
        )
        # The distances pass a ReLU. From torchvision's zero, half start dead, and a box without area has no gradient.
        nn.init.ones_(self.head.regression_head.bbox_reg.bias)
        for tower in (self.head.classification_head.conv, self.head.regression_head.conv):
            for place, layer in enumerate(tower):
                if isinstance(layer, nn.GroupNorm):
                    tower[place] = ChannelsLastGroupNorm(layer.num_groups, channels)

    def forward(self, images: ImageList, features: list[Tensor], targets: Boxes | None = None) -> Any:
        if targets is None:
            return _detect_by_level(self, images, features)
        return fcos_losses(_widen(self.head(features)), self.anchor_generator.by_level(features), targets)


class Retina(RetinaNet):
    class_rows = _ONE_STAGE_ROWS

    def __init__(self, channels: int, strides: Sequence[int], num_classes: int, convs: int) -> None:
        super().__init__(
            _no_backbone(channels),
            num_classes,
            anchor_generator=_Anchors(strides, [4 * 2 ** (third / 3) for third in range(3)], _SHAPES),
            score_thresh=_SCORE_THRESHOLD,
            detections_per_img=_MAX_DETECTIONS,
        )
        for tower in (self.head.classification_head, self.head.regression_head):
            tower.conv = tower.conv[:convs]

    def forward(self, images: ImageList, features: list[Tensor], targets: Boxes | None = None) -> Any:
        if targets is None:
            return _detect_by_level(self, images, features)
        return retinanet_losses(
            _widen(self.head(features)), torch.cat(self.anchor_generator.by_level(features)), targets
        )


class _CountingSampler:
    """Notes how many anchors or proposals it chose. An image may have fewer than its quota."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self._counts: list[Tensor] = []

    def __call__(self, matches: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        positive, negative = self._sampler(matches)
        self._counts = [torch.cat([*positive, *negative]).sum()]
        return positive, negative

    def as_means(self, losses: dict[str, Tensor]) -> Losses:
        """torchvision has divided them by this rank's count."""
        count = self._counts.pop()
        return {name.removeprefix("loss_"): Mean(loss * count, count) for name, loss in losses.items()}


class TwoStage(FasterRCNN):
    """Faster R-CNN, whose class 0 is the background."""

    class_rows = ("roi_heads.box_predictor.cls_score.weight", "roi_heads.box_predictor.cls_score.bias")
    adjacent_class_rows = ("roi_heads.box_predictor.bbox_pred.weight", "roi_heads.box_predictor.bbox_pred.bias")

    def __init__(self, channels: int, strides: Sequence[int], num_classes: int) -> None:
        super().__init__(
            _no_backbone(channels),
            num_classes + 1,
            rpn_anchor_generator=_Anchors(strides, [8], _SHAPES),
            box_score_thresh=_SCORE_THRESHOLD,
            box_detections_per_img=_MAX_DETECTIONS,
        )
        for stage in (self.rpn, self.roi_heads):
            stage.fg_bg_sampler = _CountingSampler(stage.fg_bg_sampler)
        self.rpn.head.register_forward_hook(_widen_hook)
        self.roi_heads.box_predictor.register_forward_hook(_widen_hook)

    # The number of proposals follows the data. So the backbone and the pyramid are compiled, and this is not.
    @torch.compiler.disable
    def forward(self, images: ImageList, features: list[Tensor], targets: Boxes | None = None) -> Any:
        levels = {str(index): level for index, level in enumerate(features)}
        objects = None if targets is None else [one | {"labels": one["labels"] + 1} for one in unpadded(targets)]
        proposals, proposal_losses = self.rpn(images, levels, objects)
        detections, box_losses = self.roi_heads(levels, proposals, images.image_sizes, objects)
        if targets is None:
            return [found | {"labels": found["labels"] - 1} for found in detections]
        return self.rpn.fg_bg_sampler.as_means(proposal_losses) | self.roi_heads.fg_bg_sampler.as_means(box_losses)
