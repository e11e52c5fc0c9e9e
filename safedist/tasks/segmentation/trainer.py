"""Training, scoring and running a segmentation model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from pydantic import NonNegativeFloat
from torch import Tensor

from safedist import Mean
from safedist.tasks._dense.layers import resize
from safedist.tasks._dense.trainer import MapTrainer
from safedist.tasks._dense.transforms import Size
from safedist.tasks._normalisation import normalised, standardised
from safedist.tasks._precision import at_least_float32
from safedist.tasks.segmentation.labels import IGNORED
from safedist.tasks.segmentation.losses import hard_pixel_weights, pixel_losses
from safedist.tasks.segmentation.pictures import label_map, overlay

_LOGITS_AT_ONCE = 2**26


class SegmentationTrainer(MapTrainer):
    """For a model that maps normalised images to a dict of logits: `out` is the main head's, the rest auxiliary."""

    def __init__(
        self,
        *args: Any,
        size: Size | None = None,
        aux_weight: NonNegativeFloat = 1.0,
        hard_pixels: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, size=size, **kwargs)
        self._aux_weight, self._hard_pixels = aux_weight, hard_pixels

    def compute_loss(self, batch: Sequence[Tensor]) -> dict[str, Mean]:
        images, labels = batch
        valid = labels != IGNORED
        logits = self.model(normalised(self.model, images))
        factors = {head: 1.0 if head == "out" else self._aux_weight for head in logits}
        # A head at weight zero is left out, not multiplied by zero, so that weight decay spares it too.
        losses = {head: pixel_losses(logits[head], labels) for head, factor in factors.items() if factor}
        kept = hard_pixel_weights(losses, valid) if self._hard_pixels else dict.fromkeys(losses, valid)
        return {head: Mean(factors[head] * (losses[head] * kept[head]).sum(), kept[head].sum()) for head in losses}

    def export_step(self, images: Tensor) -> dict[str, Tensor]:
        return {"logits": resize(self.model(standardised(self.model, images))["out"], images.shape[-2:])}

    def _estimate(self, images: Tensor, size: Sequence[int]) -> Tensor:
        logits = at_least_float32(self.model(normalised(self.model, images))["out"])
        best = logits.new_full((len(images), *size), -torch.inf)
        classes = torch.zeros_like(best, dtype=torch.int64)
        # A few classes at a time: 150 of them at a photograph's size would take gigabytes.
        step = max(_LOGITS_AT_ONCE // best.numel(), 1)
        for first in range(0, logits.shape[1], step):
            values, indices = resize(logits[:, first : first + step], size).max(dim=1)
            classes, best = torch.where(values > best, indices + first, classes), torch.maximum(values, best)
        return classes

    def _save(self, image: Image.Image, estimate: Tensor, out: Path, stem: str) -> None:
        label_map(estimate.numpy()).save(out / f"{stem}-labels.png")
        overlay(image, estimate.numpy()).save(out / f"{stem}-overlay.jpg", quality=90)
