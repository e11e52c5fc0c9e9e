"""Reading label maps, and finding the classes that they hold."""

from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from safedist import SafedistError
from safedist.tasks._dense.pairs import Pair
from safedist.tasks._images import read_raw

IGNORED = -1
MAX_CLASSES = 2**15 - 1
_UNKNOWN = -2
_CURE = "Save it as a grey PNG in which each pixel is the number of its class."


class LabelReader:
    """Gives an image and the class of each pixel, by a mapping from stored value to class or `IGNORED`."""

    def __init__(self, classes: Mapping[int, int]) -> None:
        self.table = np.full(2**16, _UNKNOWN, np.int16)
        self.table[list(classes)] = list(classes.values())

    def __call__(self, pair: Pair) -> tuple[Image.Image, Tensor]:
        image, label = pair.open()
        values = _stored_values(label, pair.target)
        classes = self.table[values]
        if (unknown := values[classes == _UNKNOWN]).size:
            raise SafedistError(
                f"{pair.target} holds the value {unknown[0]}, but the classes are 0 to {self.table.max()}. "
                f"Set data.ignore_index={unknown[0]} if it marks unlabelled pixels, or raise data.num_classes."
            )
        return image, torch.from_numpy(classes)


def values_in(paths: Iterable[Path]) -> set[int]:
    """Every value that the label files hold."""

    def values_of(path: Path) -> list[int]:
        return np.bincount(_stored_values(read_raw(path), path).ravel()).nonzero()[0].tolist()

    with ThreadPoolExecutor(8) as pool:
        return set().union(*pool.map(values_of, paths))


def _stored_values(label: Image.Image, path: Path) -> np.ndarray:
    if "jfif" in label.info or "adobe" in label.info:
        raise SafedistError(f"the label map {path} is a JPEG, whose compression changes the values. {_CURE}")
    values = np.asarray(label)
    if label.mode == "P":
        greys = np.asarray(label.convert("RGB"))
        # Image optimisers turn grey files into palettes in any order. Black and white alone is a plain mask.
        if (greys == greys[..., :1]).all() and (greys[..., 0] != values).any() and (greys % 255).any():
            raise SafedistError(f"{path} has a grey palette: its classes could be the indices or the greys. {_CURE}")
    elif values.ndim == 3:
        colours = values[..., :-1] if label.mode.endswith("A") else values
        if (colours != colours[..., :1]).any():
            raise SafedistError(f"the label map {path} holds colours (mode {label.mode}), not class numbers. {_CURE}")
        values = values[..., 0]
    stored = values.astype(np.uint16)
    if (stored != values).any():
        raise SafedistError(f"the label map {path} holds values that are not whole numbers below 65,536. {_CURE}")
    return stored
