"""Evaluation and prediction for a task that predicts a map."""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from safedist import SafedistError
from safedist.tasks._answers.writer import Result
from safedist.tasks._dense.transforms import Size, network_input
from safedist.tasks._exporting import example_images, preprocessing
from safedist.tasks._training import TaskTrainer


class MapTrainer(TaskTrainer):
    _map_name: str
    """The key of the map in a prediction."""

    def __init__(self, *args: Any, size: Size | None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._size = size

    @abstractmethod
    def _estimate(self, images: Tensor, size: Sequence[int]) -> Tensor:
        """The maps of a batch of 8-bit images, at `size`."""

    def eval_step(self, batch: list[tuple[Tensor, Tensor]]) -> Any:
        estimates = self._estimates(batch)
        for estimate, (_, target) in zip(estimates, batch, strict=True):
            for metric in self.metrics.values():
                metric.update(estimate[None], target[None])
        return estimates

    def _estimates(self, batch: list[tuple[Tensor, Tensor]]) -> list[Tensor]:
        return self._each_estimate([(image, target.shape) for image, target in batch])

    def _each_estimate(self, images: list[tuple[Tensor, Sequence[int]]]) -> list[Tensor]:
        """Each image's map at the size that comes with it. Neighbours of one size run as a batch."""
        estimates: list[Tensor] = []
        for (_, size), group in groupby(images, lambda pair: (pair[0].shape, pair[1])):
            estimates += self._estimate(torch.stack([image for image, _ in group]).to(self.device), size).unbind()
        return estimates

    @property
    def _input_size(self) -> Size | None:
        return self._size

    def _predict_batch(self, pictures: list[Image.Image]) -> list[Result]:
        images = [(network_input(picture, self._size), picture.size[::-1]) for picture in pictures]
        return [{self._map_name: estimate} for estimate in self._each_estimate([*images])]

    def export_metadata(self) -> dict[str, Any]:
        return {"preprocessing": preprocessing(self.example_input().shape[-2:], "stretch")}

    def example_input(self) -> Tensor:
        return example_images(self._size or self._size_of_first_image())

    def _size_of_first_image(self) -> Sequence[int]:
        loader: Any = self.val_loader
        try:
            return loader.dataset[0][0].shape[-2:]
        except (SafedistError, AttributeError) as error:
            raise SafedistError(
                f"the recipe has no size, and no validation image can be read to give one: {error}\n"
                "Add trainer.size=[HEIGHT,WIDTH] to the command."
            ) from None
