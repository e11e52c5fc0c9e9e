"""What the error analyses of all tasks share."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from safedist.tasks._folders.names import below_common_folder

Sample = dict[str, Any]
SHOWN = 12
_PANEL_HEIGHT, _GAP = 320, 6


def samples_of(dataset: Any) -> Sequence[Any]:
    """What a shipped task's data set holds for each sample. A user's own holds nothing that is known here."""
    return next((getattr(dataset, name) for name in ("records", "pairs", "shots") if hasattr(dataset, name)), ())


def named(samples: list[Sample], dataset: Any) -> list[Sample]:
    """With `sample` first: the image's path from the folder that holds them all, or else its place in the set."""
    paths: list[Path] = [sample.image for sample in samples_of(dataset) if hasattr(sample, "image")]
    names = list(map(str, range(len(samples))))
    if len(paths) == len(samples):
        below = below_common_folder(path.parent.as_posix() for path in paths)
        names = ["/".join([*below[path.parent.as_posix()], path.name]) for path in paths]
    return [{"sample": name} | sample for name, sample in zip(names, samples, strict=True)]


def worst(samples: Sequence[Sample], key: str, *, higher_is_better: bool) -> list[int]:
    """The places of the samples with the worst scores, the very worst first."""
    scored = [place for place, sample in enumerate(samples) if not math.isnan(sample.get(key, math.nan))]
    return sorted(scored, key=lambda place: samples[place][key] * (1 if higher_is_better else -1))[:SHOWN]


def panel_size(height: int, width: int) -> tuple[int, int]:
    """The width and height at which a picture is shown."""
    scale = _PANEL_HEIGHT / max(height, width / 2)
    return max(round(width * scale), 1), max(round(height * scale), 1)


def in_a_row(*panels: Image.Image) -> Image.Image:
    size = panel_size(panels[0].height, panels[0].width)
    row = Image.new("RGB", (len(panels) * (size[0] + _GAP) - _GAP, size[1]), "white")
    for column, panel in enumerate(panels):
        row.paste(panel.resize(size), (column * (size[0] + _GAP), 0))
    return row
