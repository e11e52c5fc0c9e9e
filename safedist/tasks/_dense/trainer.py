"""Evaluation and prediction for a task that predicts a map."""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from safedist import SafedistError
from safedist.tasks._dense.transforms import Size, network_input
from safedist.tasks._exporting import example_images
from safedist.tasks._files import input_images, output_stems
from safedist.tasks._images import read_rgb
from safedist.tasks._predicting import Map
from safedist.tasks._training import TaskTrainer


class MapTrainer(TaskTrainer):
    def __init__(self, *args: Any, size: Size | None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._size = size

    @abstractmethod
    def _estimate(self, images: Tensor, size: Sequence[int]) -> Tensor:
        """The maps of a batch of 8-bit images, at `size`."""

    @abstractmethod
    def _save(self, image: Image.Image, estimate: Tensor, out: Path, stem: str) -> None:
        """Writes the files for one image."""

    def eval_step(self, batch: list[tuple[Tensor, Tensor]]) -> None:
        for (_, size), group in groupby(batch, lambda pair: (pair[0].shape, pair[1].shape)):
            images, targets = zip(*group, strict=True)
            for estimate, target in zip(self._estimate(torch.stack(images), size), targets, strict=True):
                for metric in self.metrics.values():
                    metric.update(estimate[None], target[None])

    def _write_predictions(self, inputs: list[Path], out: Path, each: Map, is_first: bool) -> None:
        paths = input_images(inputs)
        stems = output_stems(paths)

        def write(number: int) -> None:
            image = read_rgb(paths[number])
            pixels = network_input(image, self._size).to(self.device)
            self._save(image, self._estimate(pixels[None], (image.height, image.width))[0].cpu(), out, stems[number])

        each(write, range(len(paths)))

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
