"""Predicting from Python, or into files alone or on all ranks, by one path."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch.utils.data import DataLoader

from safedist import SafeTrainer
from safedist.tasks._answers import video
from safedist.tasks._answers.inputs import open_rgb
from safedist.tasks._answers.workers import map_in_workers, own_cores
from safedist.tasks._answers.writer import Item, Result, Writer
from safedist.tasks._files import input_images, output_stems
from safedist.tasks._folders.outputs import save_picture

Map = Callable[[Callable[[list[Any]], list[Any]], Sequence[Any]], list[Any]]
"""Gives a result for each item, in order, from a function of batches. These are the same on any number of ranks."""

_PIXELS_AT_ONCE, _PIXELS_AT_ONCE_ON_A_CPU, _LARGEST_BATCH = 2**23, 2**19, 64
_PHOTOGRAPH = (1024, 1024)
_BATCHES_BETWEEN_MEETINGS = 256


class PredictingTrainer(SafeTrainer, ABC):
    @property
    @abstractmethod
    def _input_size(self) -> Sequence[int] | None:
        """The height and width that pictures are scaled to, if they are."""

    @abstractmethod
    def _predict_batch(self, pictures: list[Any]) -> list[Result]:
        """The result for each picture that `_open` gave."""

    @abstractmethod
    def _writer(self, out: Path, images: list[Path], each: Map) -> Writer:
        """Every rank that predicts calls this."""

    def _open(self, item: Any) -> Any:
        return open_rgb(item)

    def _find_images(self, inputs: list[Path]) -> dict[Path, Any]:
        """For each image that names outputs, what `_open` takes."""
        return {path: path for path in input_images(inputs)}

    def _find_videos(self, inputs: list[Path]) -> dict[Path, Iterator[Any]]:
        """For each video that names outputs, its frames as `_open` takes them."""
        return {path: video.read_frames(path) for path in inputs}

    def predict_step(self, inputs: list[Any]) -> list[Result]:
        """A result on the CPU for each path, PIL image or array, in the picture's own pixels."""
        results = []
        # Whatever precision the run was trained in.
        with torch.autocast(self.device.type, enabled=False):
            for batch in self._batches(inputs):
                found = self._predict_batch(self._for_each(self._open, batch))
                results += [{key: value.cpu() for key, value in result.items()} for result in found]
        return results

    def predict(self, inputs: list[Path], out: Path) -> None:
        def each(function: Callable[[list[Any]], list[Any]], items: Sequence[Any]) -> list[Any]:
            return [result for batch in self._batches(items) for result in function(batch)]

        self._write_predictions(inputs, out, each, workers=1, is_first=True)

    def predict_on_all_ranks(self, inputs: list[Path], out: Path) -> None:
        workers = own_cores() if self.device.type == "cpu" and self.config.shard != "model" else 1
        self._write_predictions(inputs, out, partial(self._on_all_ranks, workers), workers, is_first=self.rank == 0)

    def _write_predictions(self, inputs: list[Path], out: Path, each: Map, workers: int, is_first: bool) -> None:
        inputs = list(map(Path, inputs))
        rates = {path: video.frame_rate(path) for path in inputs if video.is_video(path)}
        others = [path for path in inputs if path not in rates]
        images, videos = self._find_images(others) if others else {}, self._find_videos(list(rates))
        stems = dict(zip([*images, *videos], output_stems([*images, *videos]), strict=True))
        items = [Item(path, stems[path]) for path in images]
        writer = self._writer(out, list(images), each)
        write = partial(self._write_batch, writer)
        written = each(write, list(zip(items, images.values(), strict=True)))
        if not is_first:
            return
        with writer.shared_files() as add:
            for item, _, entry in written:
                add(item, entry)
            for path, frames in videos.items():
                numbered = ((Item(path, stems[path], number), frame) for number, frame in enumerate(frames))
                drawings = _drawings(map_in_workers(write, self._batches(numbered), workers), add)
                video.write_frames(drawings, out / f"{stems[path]}-{writer.drawing}.mp4", rates[path])

    def _write_batch(self, writer: Writer, batch: list[tuple[Item, Any]]) -> list[tuple[Item, Image.Image | None, Any]]:
        """For each item: its drawing, if that is a frame and so not saved yet, and its entry in the shared files."""
        items, pictures = [item for item, _ in batch], self._for_each(self._open, [source for _, source in batch])
        results = writer.prepare(items, self.predict_step(pictures))

        def write(number: int) -> tuple[Item, Image.Image | None, Any]:
            item = items[number]
            drawing, entry = writer.write(item, pictures[number], results[number])
            if item.frame is not None:
                return item, drawing, entry
            save_picture(drawing, writer.out / f"{item.stem}-{writer.drawing}.jpg")
            return item, None, entry

        return self._for_each(write, range(len(items)))

    def _batches(self, items: Iterable[Any]) -> Iterator[list[Any]]:
        height, width = self._input_size or _PHOTOGRAPH
        pixels = _PIXELS_AT_ONCE_ON_A_CPU if self.device.type == "cpu" else _PIXELS_AT_ONCE
        size, rest = min(max(pixels // (height * width), 1), _LARGEST_BATCH), iter(items)
        while batch := list(islice(rest, size)):
            yield batch

    def _for_each(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        """Decoding and encoding on one core would keep an accelerator waiting."""
        if self.device.type == "cpu" or len(items) < 2:
            return list(map(function, items))
        with ThreadPoolExecutor(own_cores()) as pool:
            return list(pool.map(function, items))

    def _on_all_ranks(
        self, workers: int, function: Callable[[list[Any]], list[Any]], items: Sequence[Any]
    ) -> list[Any]:
        # Ranks take whole batches, since a picture's rounding depends on the size of its batch.
        batches = list(self._batches(items))
        if not batches:
            return []
        length = min(-(-len(batches) // self.world_size), _BATCHES_BETWEEN_MEETINGS)

        def apply(starts: torch.Tensor) -> list[Any]:
            shares = (batches[start : start + length] for start in starts.tolist())
            return [list(map_in_workers(function, share, min(workers, len(share)))) for share in shares]

        starts: Any = range(0, len(batches), length)
        shares = SafeTrainer.collect(self, apply, DataLoader(starts, batch_size=self.world_size))
        return [result for share in shares for batch in share for result in batch]


def _drawings(batches: Iterable[list[Any]], add: Callable[[Item, Any], None]) -> Iterator[Image.Image]:
    for batch in batches:
        for item, drawing, entry in batch:
            add(item, entry)
            yield drawing
