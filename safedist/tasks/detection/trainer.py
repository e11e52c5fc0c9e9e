"""Training, scoring and running a detector."""

from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from safedist import SafedistError
from safedist.tasks._answers.analysis import Sample, named, samples_of
from safedist.tasks._answers.writer import Result
from safedist.tasks._exporting import example_images, preprocessing
from safedist.tasks._images import read_rgb
from safedist.tasks._predicting import Map
from safedist.tasks._training import TaskTrainer
from safedist.tasks.detection.canvas import PADDING, Placement
from safedist.tasks.detection.heads import Boxes, TwoStage
from safedist.tasks.detection.model import DetectionModel
from safedist.tasks.detection.predict import DetectionWriter


class DetectionTrainer(TaskTrainer):
    """`size` and the classes are repeated here so that `predict` works without the data set."""

    def __init__(
        self,
        model: nn.Module,
        *args: Any,
        size: tuple[int, int],
        class_names: Sequence[str],
        category_ids: Sequence[int],
        draw_threshold: float = 0.5,
        **kwargs: Any,
    ) -> None:
        if isinstance(model, DetectionModel):
            model.name_classes(class_names)
        super().__init__(model, *args, **kwargs)
        self.size = size[0], size[1]
        self.class_names, self.category_ids = list(class_names), list(category_ids)
        self.draw_threshold = draw_threshold

    def compute_loss(self, batch: dict[str, Any]) -> Any:
        return self.model(batch["images"], batch["targets"])

    def eval_step(self, batch: dict[str, Any]) -> Any:
        outputs = self._outputs(batch)
        self.metrics["scores"].update(*outputs)
        return outputs

    def _outputs(self, batch: dict[str, Any]) -> tuple[Any, ...]:
        return self._to_score(self.model(batch["images"]), batch)

    def score_samples(self, batch: dict[str, Any], outputs: tuple[Any, ...] | None) -> list[Sample]:
        from safedist.tasks.detection import analysis  # Not at the top: `safedist.load` would wait for torchmetrics.

        return list(map(analysis.score_sample, *(outputs or self._outputs(batch))[:2]))

    def analyse(self, samples: list[Sample]) -> dict[str, Any]:
        from safedist.tasks.detection import analysis

        dataset = getattr(self.val_loader, "dataset", None)
        return analysis.analyse(named(samples, dataset), dataset, self.class_names, partial(self._backgrounds, dataset))

    def _backgrounds(self, dataset: Any, place: int) -> tuple[Image.Image, Image.Image] | None:
        records = samples_of(dataset)
        return (picture := read_rgb(records[place].image), picture) if records else None

    def export_metadata(self) -> dict[str, Any]:
        how = preprocessing(self.size, "fit", placement="top left", padding=PADDING / 255)
        return {"class_names": self.class_names, "category_ids": self.category_ids, "preprocessing": how}

    def example_input(self) -> Tensor:
        return example_images(self.size)

    def export_step(self, images: Tensor) -> dict[str, Tensor]:
        model: Any = self.model
        return model.before_suppression(255 * images)

    def unordered_outputs(self) -> tuple[str, ...]:
        """Faster R-CNN sorts its proposals by scores that may differ only by rounding."""
        return ("boxes", "scores") if isinstance(getattr(self.model, "detector", None), TwoStage) else ()

    @property
    def _input_size(self) -> tuple[int, int]:
        return self.size

    def _predict_batch(self, pictures: list[Any]) -> list[Result]:
        images, placements = self._on_canvases(pictures)
        return list(map(self._restored, placements, self.model(images)))

    def _on_canvases(self, pictures: list[Image.Image]) -> tuple[Tensor, list[Placement]]:
        placements = [Placement.fitted(picture, self.size) for picture in pictures]
        return torch.stack(list(map(Placement.image, placements, pictures))).to(self.device), placements

    @staticmethod
    def _restored(placement: Placement, found: Boxes) -> Result:
        restored = placement.restore(found)
        return restored | {"boxes": restored["boxes"].to(found["boxes"].dtype)}

    def _writer(self, out: Path, images: list[Path], each: Map) -> DetectionWriter:
        return DetectionWriter(out, self.class_names, self.category_ids, self.draw_threshold)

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
