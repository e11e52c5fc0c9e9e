"""Training, scoring and running a segmentation model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from safedist import Mean
from safedist.tasks._answers.analysis import Sample, named
from safedist.tasks._dense.layers import resize
from safedist.tasks._dense.trainer import MapTrainer
from safedist.tasks._dense.transforms import Size
from safedist.tasks._normalisation import normalised, standardised
from safedist.tasks._precision import at_least_float32
from safedist.tasks._predicting import Map
from safedist.tasks.segmentation.labels import IGNORED
from safedist.tasks.segmentation.losses import hard_pixel_weights, pixel_losses
from safedist.tasks.segmentation.predict import SegmentationWriter

_LOGITS_AT_ONCE = 2**26


class SegmentationTrainer(MapTrainer):
    """For a model that maps normalised images to a dict of logits: `out` is the main head's, the rest auxiliary."""

    _map_name = "classes"

    def __init__(
        self,
        model: Any,
        *args: Any,
        size: Size | None = None,
        aux_weight: NonNegativeFloat = 1.0,
        hard_pixels: bool = True,
        class_names: Sequence[str] | None = None,
        **kwargs: Any,
    ) -> None:
        if class_names is not None and hasattr(model, "class_rows"):
            # With their names, `init_from` gives each class the weights of its namesake.
            model.class_names = list(class_names)
        super().__init__(model, *args, size=size, **kwargs)
        self.class_names = None if class_names is None else list(class_names)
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

    def _writer(self, out: Path, images: list[Path], each: Map) -> SegmentationWriter:
        return SegmentationWriter(out)

    def score_samples(self, batch: list[tuple[Tensor, Tensor]], outputs: list[Tensor] | None) -> list[Sample]:
        from safedist.tasks.segmentation import analysis  # Not at the top: `safedist.load` would wait for torchmetrics.

        pairs = zip(outputs or self._estimates(batch), batch, strict=True)
        return [analysis.score_sample(estimate, labels, self._scored_names) for estimate, (_, labels) in pairs]

    def analyse(self, samples: list[Sample]) -> dict[str, Any]:
        from safedist.tasks.segmentation import analysis

        dataset = getattr(self.val_loader, "dataset", None)
        return analysis.analyse(named(samples, dataset), dataset, self._each_estimate, self._scored_names)

    @property
    def _scored_names(self) -> Any:
        return next(part.class_names for part in (*self.metrics.values(), self) if hasattr(part, "class_names"))
