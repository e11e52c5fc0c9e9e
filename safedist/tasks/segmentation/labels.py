"""Reading label maps: as numbers, as colours, or as black and white."""

from collections import Counter
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from safedist import SafedistError
from safedist.tasks._dense.pairs import Pair
from safedist.tasks._folders.class_tables import Colour
from safedist.tasks._images import read_map

IGNORED = -1
MAX_CLASSES = 2**15 - 1
_UNKNOWN = -2
_CURE = "Save it as a grey PNG in which each pixel is the number of its class."
_TABLE_CURE = "List each class as `name red green blue` in classes.txt, or name such a file with data.class_file."


class LabelReader:
    """Gives an image and the class of each pixel, by a mapping from stored value to class or `IGNORED`."""

    def __init__(self, classes: Mapping[int, int]) -> None:
        self.table = np.full(2**16, _UNKNOWN, np.int16)
        self.table[list(classes)] = list(classes.values())

    def __call__(self, pair: Pair, top: float = 1.0) -> tuple[Image.Image, Tensor]:
        image, label = pair.open(top)
        return image, torch.from_numpy(self.classes(label, pair.target))

    def labels(self, pair: Pair) -> np.ndarray:
        return self.classes(read_map(pair.target), pair.target)

    def classes(self, label: Image.Image, path: Path) -> np.ndarray:
        values = stored_values(label, path)
        classes = self.table[values]
        if (unknown := values[classes == _UNKNOWN]).size:
            raise SafedistError(
                f"{path} holds the value {unknown[0]}, but the classes are 0 to {self.table.max()}. "
                f"Set data.ignore_index={unknown[0]} if it marks unlabelled pixels, or raise data.num_classes."
            )
        return classes


class BlackAndWhiteReader(LabelReader):
    """For masks whose edges were blurred by resizing or by JPEG: whatever is nearer to white is class 1."""

    def __init__(self) -> None:
        super().__init__({})

    def classes(self, label: Image.Image, path: Path) -> np.ndarray:
        return (np.asarray(label.convert("L")) >= 128).astype(np.int16)


class ColourReader(LabelReader):
    def __init__(self, classes: Mapping[Colour, int], source: object) -> None:
        super().__init__({})
        by_code = dict(sorted((int(_codes(np.array(colour))), label) for colour, label in classes.items()))
        self._codes, self._classes, self._source = (
            np.array(list(by_code)),
            np.array([*by_code.values()], np.int16),
            source,
        )

    def classes(self, label: Image.Image, path: Path) -> np.ndarray:
        _refuse_jpeg(label, path)
        colours = np.asarray(label.convert("RGB"))
        codes = _codes(colours)
        places = np.searchsorted(self._codes, codes).clip(max=len(self._codes) - 1)
        if (unknown := colours[self._codes[places] != codes]).size:
            raise SafedistError(
                f"{path} holds the colour {', '.join(map(str, unknown[0]))}, which is not in {self._source}. "
                "Add it to the table of classes, under the name __ignore__ if it marks unlabelled pixels."
            )
        return self._classes[places]


def _codes(colours: np.ndarray) -> np.ndarray:
    return colours.astype(np.int32) @ np.array([2**16, 2**8, 1], np.int32)


@dataclass
class Survey:
    """What some label maps hold. `flat` counts the greys between black and white that equal their neighbours."""

    values: Counter[int] = field(default_factory=Counter)
    colours: set[Colour] = field(default_factory=set)
    flat: int = 0
    coloured: Path | None = None
    lossy: Path | None = None
    has_palette: bool = False
    errors: list[SafedistError] = field(default_factory=list)

    def add(self, other: "Survey") -> None:
        self.values.update(other.values)
        self.colours |= other.colours
        self.flat += other.flat
        self.coloured, self.lossy = self.coloured or other.coloured, self.lossy or other.lossy
        self.has_palette |= other.has_palette
        self.errors += other.errors[: not self.errors]

    @property
    def is_blurred_black_and_white(self) -> bool:
        """Classes cover areas, where the greys of a blurred edge change from each pixel to the next."""
        between = sum(count for value, count in self.values.items() if 0 < value < 255)
        ends = sum(count for value, count in self.values.items() if not 32 <= value < 224)
        if self.coloured or self.has_palette or max(self.values, default=0) not in range(224, 256):
            return False
        is_blurred = self.lossy or any(128 <= value < 255 for value in self.values)
        middle = self.values.total() - ends if self.lossy else between
        return bool(is_blurred) and 2 * ends > self.values.total() and 4 * self.flat <= middle


def survey(paths: Iterable[Path]) -> Survey:
    total = Survey()
    with ThreadPoolExecutor(8) as pool:
        for one in pool.map(_survey_of, paths):
            total.add(one)
    return total


def _survey_of(path: Path) -> Survey:
    label = read_map(path)
    found = Survey(lossy=path if _is_jpeg(label) else None, has_palette=label.mode == "P")
    if label.mode in ("P", "L", "RGB", "RGBA") and not found.lossy:
        counted = label.convert("RGB").getcolors(2**12) or []
        found.colours = {colour for _, colour in counted}  # type: ignore[misc]
    if label.mode.startswith("RGB") or found.lossy:
        # JPEG gives black and white a tinge.
        extremes = np.asarray(label.convert("RGB"), np.int16)
        red, green, blue = np.moveaxis(extremes, -1, 0)
        found.coloured = (
            path if max(abs(red - green).max(), abs(green - blue).max()) > (48 if found.lossy else 0) else None
        )
    try:
        values = np.asarray(label.convert("L")) if found.lossy else stored_values(label, path)
    except SafedistError as error:
        found.errors.append(error)
        return found
    counts = np.bincount(values.ravel())
    found.values.update({int(value): int(counts[value]) for value in counts.nonzero()[0]})
    if found.lossy:
        found.errors.append(_jpeg_error(path))
    low, high = (32, 224) if found.lossy else (1, 255)
    inner = values[:-1, :-1]
    found.flat = int(((inner >= low) & (inner < high) & (inner == values[1:, :-1]) & (inner == values[:-1, 1:])).sum())
    return found


def _is_jpeg(label: Image.Image) -> bool:
    return "jfif" in label.info or "adobe" in label.info


def _jpeg_error(path: Path) -> SafedistError:
    return SafedistError(f"the label map {path} is a JPEG, whose compression changes the values. {_CURE}")


def _refuse_jpeg(label: Image.Image, path: Path) -> None:
    if _is_jpeg(label):
        raise _jpeg_error(path)


def stored_values(label: Image.Image, path: Path) -> np.ndarray:
    _refuse_jpeg(label, path)
    values = np.asarray(label)
    if label.mode == "P":
        greys = np.asarray(label.convert("RGB"))
        # Image optimisers turn grey files into palettes in any order. Black and white alone is a plain mask.
        if (greys == greys[..., :1]).all() and (greys[..., 0] != values).any() and (greys % 255).any():
            raise SafedistError(f"{path} has a grey palette: its classes could be the indices or the greys. {_CURE}")
        # A GIF's palette holds only the colours that it uses, so in an all-white mask white has index 0.
        if (
            path.suffix.lower() == ".gif"
            and values.max() < 2
            and not (greys % 255).any()
            and (greys == greys[..., :1]).all()
        ):
            values = greys[..., 0] // 255
    elif values.ndim == 3:
        colours = values[..., :-1] if label.mode.endswith("A") else values
        if (colours != colours[..., :1]).any():
            raise SafedistError(
                f"the label map {path} holds colours (mode {label.mode}), not class numbers. {_TABLE_CURE}"
            )
        values = values[..., 0]
    stored = values.astype(np.uint16)
    if (stored != values).any():
        raise SafedistError(f"the label map {path} holds values that are not whole numbers below 65,536. {_CURE}")
    return stored
