"""Opening a caller's pairs of pictures or videos, and writing the fused picture with its boxes."""

from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

from PIL import Image

from safedist import SafedistError
from safedist.tasks._answers.inputs import open_raw, open_rgb
from safedist.tasks._answers.video import read_frames
from safedist.tasks._answers.writer import Item, Result
from safedist.tasks._folders.names import terms
from safedist.tasks.detection.predict import DetectionWriter
from safedist.tasks.fusion.pairs import CAMERAS, as_infrared

Pair = tuple[Image.Image, Image.Image]


def open_pair(item: Any) -> Pair:
    if not isinstance(item, list | tuple) or len(item) != 2:
        raise SafedistError("fusion takes pairs. Give a list such as [(visible, infrared)].")
    visible, infrared = open_rgb(item[0]), as_infrared(open_raw(item[1], may_be_grey=True))
    if visible.size != infrared.size:
        raise SafedistError(
            f"a visible picture is {visible.width}x{visible.height}, but its infrared one is {infrared.width}x"
            f"{infrared.height}. Align the two, so that a pixel shows the same place in both."
        )
    return visible, infrared


def pair_videos(paths: list[Path]) -> dict[Path, Iterator[Pair]]:
    """Each visible video is followed by its infrared one, unless their names say that it is the other way round."""
    if len(paths) % 2:
        raise SafedistError(f"{paths[-1]} has no partner. Give each visible video, and after it its infrared video.")
    pairs = {}
    for first, second in zip(paths[::2], paths[1::2], strict=True):
        own = set(terms(str(first))) - set(terms(str(second)))
        visible, infrared = (second, first) if own & CAMERAS.targets and not own & CAMERAS.cameras else (first, second)
        pairs[visible] = _frames(visible, infrared)
    return pairs


def _frames(visible: Path, infrared: Path) -> Iterator[Pair]:
    for number, (ours, theirs) in enumerate(zip_longest(read_frames(visible), read_frames(infrared))):
        if ours is None or theirs is None:
            short, long = (visible, infrared) if ours is None else (infrared, visible)
            raise SafedistError(f"{short} ends after {number} frames, and {long} goes on. Cut them to one length.")
        yield ours, theirs


class FusionWriter(DetectionWriter):
    def write(self, item: Item, picture: Any, result: Result) -> tuple[Image.Image, list[dict[str, Any]]]:
        # Infrared has no colour, so the visible image's goes with the fused luminance.
        luminance = Image.fromarray((255 * result["fused"]).round().byte().numpy())
        fused = Image.merge("YCbCr", [luminance, *picture[0].convert("YCbCr").split()[1:]]).convert("RGB")
        self._save(fused, item, "fused")
        return super().write(item, fused, result)
