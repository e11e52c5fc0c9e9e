"""Training, scoring and running a depth model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PositiveFloat
from torch import Tensor

from safedist.tasks._answers.analysis import Sample, named
from safedist.tasks._dense.layers import resize
from safedist.tasks._dense.trainer import MapTrainer
from safedist.tasks._dense.transforms import Size
from safedist.tasks._normalisation import normalised, standardised
from safedist.tasks._precision import at_least_float32
from safedist.tasks._predicting import Map
from safedist.tasks.depth.losses import scale_invariant_loss
from safedist.tasks.depth.predict import DepthWriter


class DepthTrainer(MapTrainer):
    """For a model that maps normalised images to metres, of shape (batch, 1, any height, any width)."""

    _map_name = "depth"

    def __init__(
        self,
        *args: Any,
        size: Size | None = None,
        depth_scale: PositiveFloat = 1000.0,
        variance_focus: Annotated[float, Field(ge=0, le=1)] = 0.85,
        flip_average: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, size=size, **kwargs)
        self._depth_scale, self._variance_focus, self._flip_average = depth_scale, variance_focus, flip_average

    def compute_loss(self, batch: Sequence[Tensor]) -> dict[str, Tensor]:
        images, truth = batch
        depth = self._depth(images, truth.shape[-2:])
        return {"scale_invariant": scale_invariant_loss(depth, truth, self._variance_focus)}

    def export_step(self, images: Tensor) -> dict[str, Tensor]:
        return {"depth": self._estimate(standardised(self.model, images), images.shape[-2:])[:, None]}

    def _depth(self, images: Tensor, size: Sequence[int]) -> Tensor:
        return resize(at_least_float32(self.model(normalised(self.model, images))), size)[:, 0]

    def _estimate(self, images: Tensor, size: Sequence[int]) -> Tensor:
        depth = self._depth(images, size)
        return (depth + self._depth(images.flip(-1), size).flip(-1)) / 2 if self._flip_average else depth

    def _writer(self, out: Path, images: list[Path], each: Map) -> DepthWriter:
        return DepthWriter(out, self._depth_scale)

    def score_samples(self, batch: list[tuple[Tensor, Tensor]], outputs: list[Tensor] | None) -> list[Sample]:
        from safedist.tasks.depth import analysis  # Not at the top: `safedist.load` would wait for torchmetrics.

        pairs = zip(outputs or self._estimates(batch), batch, strict=True)
        return [analysis.score_sample(estimate, truth, self._max_depth) for estimate, (_, truth) in pairs]

    def analyse(self, samples: list[Sample]) -> dict[str, Any]:
        from safedist.tasks.depth import analysis

        dataset = getattr(self.val_loader, "dataset", None)
        return analysis.analyse(named(samples, dataset), dataset, self._each_estimate, self._max_depth)

    @property
    def _max_depth(self) -> float:
        return next(part.max_depth for part in (*self.metrics.values(), self.model) if hasattr(part, "max_depth"))
