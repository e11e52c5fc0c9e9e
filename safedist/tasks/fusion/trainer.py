"""Training fusion and detection together, with their gradients balanced."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image
from pydantic import NonNegativeFloat, NonNegativeInt
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor, to_pil_image

from safedist.tasks._answers.analysis import Sample
from safedist.tasks._answers.writer import Result
from safedist.tasks._exporting import example_images
from safedist.tasks._files import input_images
from safedist.tasks._predicting import Map
from safedist.tasks.detection.canvas import Placement
from safedist.tasks.detection.heads import Boxes
from safedist.tasks.detection.trainer import DetectionTrainer
from safedist.tasks.fusion.balance import aligned_sum
from safedist.tasks.fusion.losses import fusion_losses
from safedist.tasks.fusion.model import brightness
from safedist.tasks.fusion.pairs import find_pairs, with_infrared
from safedist.tasks.fusion.predict import FusionWriter, Pair, open_pair, pair_videos


class FusionTrainer(DetectionTrainer):
    """Balances the two tasks at every `balance_every`-th step, and at 0 never. Other steps add their gradients."""

    def __init__(
        self,
        *args: Any,
        balance_every: NonNegativeInt = 1,
        fusion_weight: NonNegativeFloat = 1.0,
        box_weight: NonNegativeFloat = 5.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.balance_every, self.fusion_weight, self.box_weight = balance_every, fusion_weight, box_weight

    def compute_loss(self, batch: dict[str, Any]) -> dict[str, Any]:
        fused, detection = self.model(batch["images"], batch["targets"])
        fusion = fusion_losses(fused, brightness(batch["images"], fused.dtype), batch["targets"], self.box_weight)
        # Two groups, so that the tasks are balanced and not each of their terms.
        return {"detection": detection, "fusion": {name: self.fusion_weight * term for name, term in fusion.items()}}

    def train_step(self, batches: Any) -> None:
        due = self.balance_every > 0 and (self.step + 1) % self.balance_every == 0
        self.optimize(self.compute_loss, batches, combine=self._balance if due else None)

    def _balance(self, gradients: Tensor) -> Tensor:
        update, cosine = aligned_sum(gradients)
        if cosine is not None:
            self.log("task_cosine", cosine)
        return update

    def _outputs(self, batch: dict[str, Any]) -> tuple[Any, ...]:
        fused, detections = self._fuse(batch["images"], batch["originals"], batch["placements"])
        sources = [brightness(original, fused[0].dtype) for original in batch["originals"]]
        return *self._to_score(detections, batch), fused, sources

    def score_samples(self, batch: dict[str, Any], outputs: tuple[Any, ...] | None) -> list[Sample]:
        from safedist.tasks.fusion.metrics import QUALITIES, qualities_of

        outputs = outputs or self._outputs(batch)
        pairs = zip(super().score_samples(batch, outputs), qualities_of(*outputs[2:]).tolist(), strict=True)
        return [sample | dict(zip(QUALITIES, own, strict=True)) for sample, own in pairs]

    def _backgrounds(self, dataset: Any, place: int) -> tuple[Image.Image, Image.Image]:
        """The truth is shown on the visible picture, and the detections on the infrared."""
        visible, infrared = dataset[place]["originals"].split([3, 1])
        return to_pil_image(visible), to_pil_image(infrared).convert("RGB")

    def export_metadata(self) -> dict[str, Any]:
        metadata = super().export_metadata()
        metadata["preprocessing"]["channels"].append("infrared")
        return metadata

    def example_input(self) -> Tensor:
        return example_images(self.size, channels=4)

    def _open(self, item: Any) -> Pair:
        return open_pair(item)

    def _find_images(self, inputs: list[Path]) -> dict[Path, Any]:
        pairs = find_pairs(input_images(inputs), ", ".join(map(str, inputs[:3])))
        return {visible: (visible, infrared) for visible, infrared in pairs.items()}

    def _find_videos(self, inputs: list[Path]) -> dict[Path, Iterator[Any]]:
        return pair_videos(inputs)

    def _predict_batch(self, pictures: list[Any]) -> list[Result]:
        pairs = [with_infrared(*pair) for pair in pictures]
        images, placements = self._on_canvases(pairs)
        fused, detections = self._fuse(images, [pil_to_tensor(pair).to(self.device) for pair in pairs], placements)
        found = map(self._restored, placements, detections)
        return [boxes | {"fused": luminance} for boxes, luminance in zip(found, fused, strict=True)]

    def _writer(self, out: Path, images: list[Path], each: Map) -> FusionWriter:
        return FusionWriter(out, self.class_names, self.category_ids, self.draw_threshold)

    def _fuse(
        self, images: Tensor, originals: list[Tensor], placements: list[Placement]
    ) -> tuple[list[Tensor], list[Boxes]]:
        model: Any = self.model
        return model.fuse_originals(images, originals, [placement.scaled for placement in placements])
