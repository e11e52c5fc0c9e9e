"""Training, scoring and running a depth model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from PIL import Image
from pydantic import Field, PositiveFloat
from torch import Tensor

from safedist.tasks._dense.layers import resize
from safedist.tasks._dense.trainer import MapTrainer
from safedist.tasks._dense.transforms import Size
from safedist.tasks._normalisation import normalised, standardised
from safedist.tasks._precision import at_least_float32
from safedist.tasks.depth.losses import scale_invariant_loss
from safedist.tasks.depth.pictures import beside_colour_map, depth_map


class DepthTrainer(MapTrainer):
    """For a model that maps normalised images to metres, of shape (batch, 1, any height, any width)."""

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

    def _save(self, image: Image.Image, estimate: Tensor, out: Path, stem: str) -> None:
        depth_map(estimate.numpy(), self._depth_scale).save(out / f"{stem}-depth.png")
        beside_colour_map(image, estimate.numpy()).save(out / f"{stem}-colour.jpg", quality=90)
