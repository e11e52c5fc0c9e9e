"""Training, scoring and running a detector."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from safedist import SafedistError
from safedist.tasks._exporting import example_images
from safedist.tasks._files import input_images, output_stems
from safedist.tasks._images import read_rgb
from safedist.tasks._predicting import Map
from safedist.tasks._training import TaskTrainer
from safedist.tasks.detection.canvas import Placement
from safedist.tasks.detection.heads import Boxes, TwoStage
from safedist.tasks.detection.predict import coco_results, draw_boxes, write_results


class DetectionTrainer(TaskTrainer):
    """`size` and the classes are repeated here so that `predict` works without the data set."""

    def __init__(
        self,
        *args: Any,
        size: tuple[int, int],
        class_names: Sequence[str],
        category_ids: Sequence[int],
        draw_threshold: float = 0.5,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.size = size[0], size[1]
        self.class_names, self.category_ids = list(class_names), list(category_ids)
        self.draw_threshold = draw_threshold

    def compute_loss(self, batch: dict[str, Any]) -> Any:
        return self.model(batch["images"], batch["targets"])

    def eval_step(self, batch: dict[str, Any]) -> None:
        self.metrics["scores"].update(*self._to_score(self.model(batch["images"]), batch))

    def _write_predictions(self, inputs: list[Path], out: Path, each: Map, is_first: bool) -> None:
        self._write_boxes(input_images(inputs), lambda path, _: self._detect(path), out, each, is_first)

    def example_input(self) -> Tensor:
        return example_images(self.size)

    def export_step(self, images: Tensor) -> dict[str, Tensor]:
        model: Any = self.model
        return model.before_suppression(255 * images)

    def unordered_outputs(self) -> tuple[str, ...]:
        """Faster R-CNN sorts its proposals by scores that may differ only by rounding."""
        return ("boxes", "scores") if isinstance(getattr(self.model, "detector", None), TwoStage) else ()

    def _write_boxes(
        self,
        images: list[Path],
        detect: Callable[[Path, str], tuple[Image.Image, Boxes]],
        out: Path,
        each: Map,
        is_first: bool,
    ) -> None:
        """Writes `STEM-boxes.jpg` for each image, and the results of all. `detect` gets a path and its stem."""
        stems = output_stems(images)

        def write(number: int) -> list[dict[str, Any]]:
            path, stem = images[number], stems[number]
            picture, found = detect(path, stem)
            draw_boxes(picture, found, self.class_names, self.draw_threshold).save(
                out / f"{stem}-boxes.jpg", quality=92
            )
            return coco_results(path, stem, found, self.class_names, self.category_ids)

        by_image = each(write, range(len(images)))
        if is_first:
            write_results([result for results in by_image for result in results], out)

    def _detect(self, path: Path) -> tuple[Image.Image, Boxes]:
        image = read_rgb(path)
        placement = Placement.fitted(image, self.size)
        (found,) = self.model(placement.image(image)[None].to(self.device))
        return image, placement.restore(found)

    def _to_score(self, detections: list[Boxes], batch: dict[str, Any]) -> tuple[list[Boxes], list[Boxes]]:
        """Detections in the original images' pixels, and targets with the model's numbers for their classes."""
        restored = [placement.restore(found) for placement, found in zip(batch["placements"], detections, strict=True)]
        return restored, [target | {"labels": self._model_labels[target["labels"]]} for target in batch["targets"]]

    @cached_property
    def _model_labels(self) -> Tensor:
        # A run may be scored on another data set, which numbers its classes in its own way.
        names = getattr(getattr(self.val_loader, "dataset", None), "class_names", self.class_names)
        if names == self.class_names:
            return torch.arange(len(names), device=self.device)
        if unknown := [name for name in names if name not in self.class_names]:
            raise SafedistError(
                f"data.root has the classes {unknown}, but the model knows {self.class_names}. "
                "Rename or remove them in the labels."
            )
        return torch.tensor([self.class_names.index(name) for name in names], device=self.device)
