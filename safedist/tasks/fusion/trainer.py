"""Training fusion and detection together, with their gradients balanced."""

from pathlib import Path
from typing import Any

import torch
from PIL import Image
from pydantic import NonNegativeFloat, NonNegativeInt
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor, to_pil_image

from safedist.tasks._exporting import example_images
from safedist.tasks._files import input_images
from safedist.tasks._images import read_rgb
from safedist.tasks._predicting import Map
from safedist.tasks.detection.canvas import Placement
from safedist.tasks.detection.heads import Boxes
from safedist.tasks.detection.trainer import DetectionTrainer
from safedist.tasks.fusion.balance import aligned_sum
from safedist.tasks.fusion.losses import fusion_losses
from safedist.tasks.fusion.model import brightness
from safedist.tasks.fusion.pairs import find_pairs, with_infrared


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

    def eval_step(self, batch: dict[str, Any]) -> None:
        fused, detections = self._fuse(batch["images"], batch["originals"], batch["placements"])
        sources = [brightness(original, fused[0].dtype) for original in batch["originals"]]
        self.metrics["scores"].update(*self._to_score(detections, batch), fused, sources)

    def _write_predictions(self, inputs: list[Path], out: Path, each: Map, is_first: bool) -> None:
        pairs = find_pairs(input_images(inputs), ", ".join(map(str, inputs[:3])))

        def detect(path: Path, stem: str) -> tuple[Image.Image, Boxes]:
            return self._save_fused(path, pairs[path], out / f"{stem}-fused.png")

        self._write_boxes(list(pairs), detect, out, each, is_first)

    def example_input(self) -> Tensor:
        return example_images(self.size, channels=4)

    def _save_fused(self, path: Path, infrared: Path, file: Path) -> tuple[Image.Image, Boxes]:
        visible = read_rgb(path)
        pair, placement = with_infrared(visible, infrared), Placement.fitted(visible, self.size)
        images, original = placement.image(pair)[None].to(self.device), pil_to_tensor(pair).to(self.device)
        (fused,), (found,) = self._fuse(images, [original], [placement])
        # Infrared has no colour, so the visible image's goes with the fused luminance.
        luminance = to_pil_image((255 * fused).round().to("cpu", torch.uint8))
        picture = Image.merge("YCbCr", [luminance, *visible.convert("YCbCr").split()[1:]]).convert("RGB")
        picture.save(file)
        return picture, placement.restore(found)

    def _fuse(
        self, images: Tensor, originals: list[Tensor], placements: list[Placement]
    ) -> tuple[list[Tensor], list[Boxes]]:
        model: Any = self.model
        return model.fuse_originals(images, originals, [placement.scaled for placement in placements])
