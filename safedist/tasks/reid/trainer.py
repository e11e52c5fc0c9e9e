"""Training with an identity loss and a triplet loss."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import NonNegativeInt
from torch import Tensor, nn
from torch.nn import functional as F

from safedist import SafedistError
from safedist.tasks._exporting import example_images
from safedist.tasks._files import input_images
from safedist.tasks._images import read_rgb
from safedist.tasks._normalisation import normalised, standardised
from safedist.tasks._precision import at_least_float32
from safedist.tasks._predicting import Map
from safedist.tasks._training import TaskTrainer
from safedist.tasks._warnings import warn
from safedist.tasks.reid.data import Share, Shots, image_transform
from safedist.tasks.reid.losses import batch_hard_triplet
from safedist.tasks.reid.predict import gallery_of, write_matches

_PREDICT_BATCH_SIZE = 64


class ReidTrainer(TaskTrainer):
    """Trains a `ReidModel`.

    `size` is the height and width that `predict` scales images to. `triplet_margin=None` is the soft margin. The
    backbone and its batch-norm statistics stay as they are for the first `freeze_steps` steps.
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
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.size = size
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

    def eval_step(self, batch: dict[str, Tensor]) -> None:
        embedding = self.model(normalised(self.model, batch["image"])).embedding
        self.metrics["scores"].update(embedding, batch["identity"], batch["camera"], batch["is_query"])

    def _write_predictions(self, inputs: list[Path], out: Path, each: Map, is_first: bool) -> None:
        paths, val_set = input_images(inputs), self._val_set()
        embeddings = self._embed(paths, each)
        gallery_embeddings = self._embed(gallery_of(val_set), each) if val_set else embeddings
        if is_first:
            write_matches(paths, val_set, embeddings, gallery_embeddings, self.size, out)

    def example_input(self) -> Tensor:
        return example_images(self.size)

    def export_step(self, images: Tensor) -> dict[str, Tensor]:
        return {"embeddings": F.normalize(self.model(standardised(self.model, images)).embedding)}

    def _embed(self, paths: list[Path], each: Map) -> Tensor:
        transform = image_transform(self.size)

        def embed(start: int) -> Tensor:
            images = [transform(read_rgb(path)) for path in paths[start : start + _PREDICT_BATCH_SIZE]]
            return self.model(normalised(self.model, torch.stack(images).to(self.device))).embedding

        # Ranks take whole batches, since an image's rounding depends on the size of its batch.
        embeddings = torch.cat(each(embed, range(0, len(paths), _PREDICT_BATCH_SIZE)))
        return F.normalize(at_least_float32(embeddings.to(self.device)))

    def _val_set(self) -> Shots | None:
        try:
            dataset = getattr(self.val_loader, "dataset", None)
        except SafedistError as error:
            warn(f"the inputs are matched with each other, since the run's gallery cannot be read: {error}")
            return None
        return dataset if isinstance(dataset, Shots) else None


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
