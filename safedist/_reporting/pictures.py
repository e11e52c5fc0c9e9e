"""Pictures that are given to `log`: from a tensor, an array or an image to a PNG file in the run folder."""

import hashlib
import io
import json
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, PngImagePlugin
from torch import Tensor

from safedist._runtime.drafts import draft_of

_CHANNELS = (1, 3, 4)
_MOST_OF_A_BATCH = 16
_LONGEST_SIDE = 1024
_GAP = 2
_MOST_OF_A_NAME = 24
_FILE_NAME = re.compile(r"([0-9a-f]{16})-(\d+)\.png")


def as_batch(value: Any) -> Tensor | None:
    """A copy of shape NxCxHxW, still on its device. None if the value is no picture."""
    if isinstance(value, Image.Image):
        mode = "F" if value.mode[0] in "IF" else "RGBA" if value.has_transparency_data else "RGB"
        value = np.asarray(value.convert(mode))
    is_array = isinstance(value, np.ndarray)
    if is_array and value.dtype.kind in "biuf":
        value = torch.from_numpy(np.array(value, np.uint8 if value.dtype == np.uint8 else np.float32, order="C"))
    if not isinstance(value, Tensor) or value.is_complex() or value.layout != torch.strided or not 2 <= value.ndim <= 4:
        return None
    batch = value.detach()[(None,) * (4 - value.ndim)]
    # Where both orders fit, each library's own holds.
    if value.ndim > 2 and batch.shape[3] in _CHANNELS and (is_array or min(batch.shape[1:3]) > max(_CHANNELS)):
        batch = batch.permute(0, 3, 1, 2)
    # A single row or column is far more likely a number for each sample.
    is_picture = batch.shape[1] in _CHANNELS and min(batch.shape[2:]) > 1
    return batch[:_MOST_OF_A_BATCH].clone() if is_picture else None


def to_png(name: str, batch: Tensor) -> bytes:
    """The batch as one grid. The name travels inside the file, and so never becomes a path."""
    tiles = [Image.fromarray(tile.squeeze(2).numpy()) for tile in _as_bytes(batch.cpu()).permute(0, 2, 3, 1)]
    columns = math.ceil(math.sqrt(len(tiles)))
    width, height = tiles[0].width + _GAP, tiles[0].height + _GAP
    grid = Image.new("RGB", (columns * width - _GAP, math.ceil(len(tiles) / columns) * height - _GAP), "white")
    for number, tile in enumerate(tiles):
        grid.paste(tile, (number % columns * width, number // columns * height), tile if tile.mode == "RGBA" else None)
    grid.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    stream, notes = io.BytesIO(), PngImagePlugin.PngInfo()
    notes.add_text("name", json.dumps(name))
    grid.save(stream, "PNG", pnginfo=notes, compress_level=1)
    return stream.getvalue()


def _as_bytes(batch: Tensor) -> Tensor:
    """Values from 0 to 1 stay as they are. Any others, such as a normalised image or depths, are stretched to that."""
    if batch.dtype == torch.uint8:
        return batch
    values = batch.double()
    finite = values[values.isfinite()]
    low, high = (finite.min().item(), finite.max().item()) if len(finite) else (0.0, 1.0)
    if low < 0 or high > 1:
        values = (values - low) / (high - low or 1.0)
    return (255 * values.nan_to_num(0.0).clamp(0, 1)).round().to(torch.uint8)


def name_in(path: Path) -> str | None:
    try:
        with Image.open(path) as image:
            return str(json.loads(image.info["name"]))
    except (OSError, KeyError, ValueError, Image.DecompressionBombError):
        return None


class PictureLog:
    """A folder with a few pictures of each name, spread over the run."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def histories(self, pattern: str = "*") -> list[dict[int, Path]]:
        """For each name its files, by step and in order."""
        found: dict[str, dict[int, Path]] = defaultdict(dict)
        for path in self._folder.glob(pattern):
            if match := _FILE_NAME.fullmatch(path.name):
                found[match[1]][int(match[2])] = path
        return [dict(sorted(found[key].items())) for key in sorted(found)]

    def rewind(self, step: int) -> None:
        """Drops the pictures after the step, which the run is about to draw again."""
        for history in self.histories():
            for later in (own for own in history if own > step):
                history[later].unlink()

    def add(self, step: int, name: str, png: bytes) -> None:
        key = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:16]
        self._folder.mkdir(exist_ok=True)
        with draft_of(self._folder / f"{key}-{step:08d}.png") as draft:
            draft.write_bytes(png)
        for history in self.histories(f"{key}-*"):
            for dropped in history.keys() - spread(list(history), _MOST_OF_A_NAME):
                history[dropped].unlink()


def spread(steps: list[int], most: int) -> list[int]:
    """The first and the last, and others as far apart as may be."""
    kept = list(steps)
    while len(kept) > most:
        del kept[min(range(1, len(kept) - 1), key=lambda place: kept[place + 1] - kept[place - 1])]
    return kept
