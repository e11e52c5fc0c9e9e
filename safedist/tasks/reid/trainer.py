"""Training with an identity loss and a triplet loss."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import NonNegativeInt
from torch import Tensor, nn
from torch.nn import functional as F

from safedist.tasks._answers.analysis import Sample, named
from safedist.tasks._answers.writer import Result
from safedist.tasks._exporting import example_images, preprocessing
from safedist.tasks._normalisation import normalised, standardised
from safedist.tasks._precision import at_least_float32
from safedist.tasks._predicting import Map
from safedist.tasks._training import TaskTrainer
from safedist.tasks.reid.data import Share, image_transform
from safedist.tasks.reid.losses import batch_hard_triplet
from safedist.tasks.reid.predict import Gallery, MatchWriter, gallery_of


class ReidTrainer(TaskTrainer):
    """Trains a `ReidModel`.

    `size` is the height and width that `predict` scales images to. `triplet_margin=None` is the soft margin. The
    backbone and its batch-norm statistics stay as they are for the first `freeze_steps` steps. With `match_inputs`,
    `predict` matches its inputs with each other, and not with the gallery.
    """

    model: Any

    def __init__(
        self,
        *args: Any,
        size: tuple[int, int] = (256, 128),
        label_smoothing: Share = 0.1,
        triplet_margin: float | None = 0.3,
        triplet_features: Literal["pooled", "embedding"] = "pooled",
        freeze_steps: NonNegativeInt = 0,
        match_inputs: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.size, self.match_inputs = size, match_inputs
        self.label_smoothing = label_smoothing
        self.triplet_margin = triplet_margin
        self.triplet_features = triplet_features
        self.freeze_steps = freeze_steps
        if freeze_steps:
            # Only then: a trainer with a `train_step` of its own waits for the device in every step.
            self.train_step = self._train_step_with_freeze  # type: ignore[method-assign]

    def _train_step_with_freeze(self, batches: list[Any]) -> Any:
        with _frozen(self.model.backbone) if self.step < self.freeze_steps else nullcontext():
            return type(self).train_step(self, batches)

    def compute_loss(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        images, identities = normalised(self.model, batch["image"]), batch["identity"]
        features = self.model(_erased(images, batch["erased"]) if "erased" in batch else images)
        logits = self.model.classifier(features.embedding, identities)
        return {
            "identity": F.cross_entropy(logits, identities, label_smoothing=self.label_smoothing),
            "triplet": batch_hard_triplet(getattr(features, self.triplet_features), identities, self.triplet_margin),
        }

    def eval_step(self, batch: dict[str, Tensor]) -> Any:
        embedding = self._embed(batch["image"])
        self.metrics["scores"].update(embedding, batch["identity"], batch["camera"], batch["is_query"])
        return embedding

    def score_samples(self, batch: dict[str, Tensor], outputs: Tensor | None) -> list[Sample]:
        from safedist.tasks.reid import analysis  # Not at the top: `safedist.load` would wait for torchmetrics.

        return analysis.score_samples(self._embed(batch["image"]) if outputs is None else outputs, batch)

    def analyse(self, samples: list[Sample]) -> dict[str, Any]:
        from safedist.tasks.reid import analysis

        dataset = getattr(self.val_loader, "dataset", None)
        return analysis.analyse(named(samples, dataset), dataset, self.size)

    def export_metadata(self) -> dict[str, Any]:
        return {"preprocessing": preprocessing(self.size, "stretch", "bicubic")}

    def example_input(self) -> Tensor:
        return example_images(self.size)

    def export_step(self, images: Tensor) -> dict[str, Tensor]:
        return {"embeddings": F.normalize(self.model(standardised(self.model, images)).embedding)}

    def _embed(self, images: Tensor) -> Tensor:
        return self.model(normalised(self.model, images)).embedding

    @property
    def _input_size(self) -> tuple[int, int]:
        return self.size

    def _predict_batch(self, pictures: list[Any]) -> list[Result]:
        images = torch.stack(list(map(image_transform(self.size), pictures))).to(self.device)
        return [{"embedding": row} for row in F.normalize(at_least_float32(self._embed(images)))]

    def _writer(self, out: Path, images: list[Path], each: Map) -> MatchWriter:
        gallery = Gallery(images, {}) if self.match_inputs else gallery_of(self.val_loader)
        embeddings = each(lambda paths: [one["embedding"].numpy() for one in self.predict_step(paths)], gallery.paths)
        return MatchWriter(out, gallery, embeddings, self.size)


def _erased(images: Tensor, boxes: Tensor) -> Tensor:
    """The normalised images with zero, which is the mean colour, inside each one's box."""
    rows, columns = (torch.arange(side, device=images.device) for side in images.shape[-2:])
    left, top, right, bottom = boxes[:, :, None, None, None].unbind(1)
    inside = ((top <= rows[:, None]) & (rows[:, None] < bottom)) & ((left <= columns) & (columns < right))
    return images.masked_fill(inside, 0)


@contextmanager
def _frozen(module: nn.Module) -> Iterator[None]:
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    training = [inner for inner in module.modules() if inner.training]
    module.requires_grad_(False).eval()
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)
        for inner in training:
            inner.training = True
