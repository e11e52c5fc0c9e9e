"""Evaluation and prediction, image by image, for a task that predicts a map."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

from safedist import SafedistError
from safedist.tasks._dense.transforms import Size, network_input
from safedist.tasks._exporting import example_images
from safedist.tasks._files import input_images, output_stems
from safedist.tasks._images import read_rgb
from safedist.tasks._predicting import Map, PredictingTrainer


class MapTrainer(PredictingTrainer):
    def __init__(self, *args: Any, size: Size | None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._size = size

    @abstractmethod
    def _estimate(self, images: Tensor, size: Sequence[int]) -> Tensor:
        """The maps of a batch of images, at `size`."""

    @abstractmethod
    def _save(self, image: Image.Image, estimate: Tensor, out: Path, stem: str) -> None:
        """Writes the files for one image."""

    def eval_step(self, batch: list[tuple[Tensor, Tensor]]) -> None:
        for image, target in batch:
            estimate = self._estimate(image[None], target.shape)
            for metric in self.metrics.values():
                metric.update(estimate, target[None])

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
