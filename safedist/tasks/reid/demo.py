"""Draws the small data set of the `demo` recipe: figures in coloured clothes, seen by four cameras."""

import random
import tempfile
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageEnhance

from safedist import SafedistError
from safedist.tasks.reid.layouts import MARKET_FOLDERS

_CLOTHES = ("crimson", "orange", "gold", "forestgreen", "royalblue", "darkviolet", "white", "black")
_BRIGHTNESS = {1: 0.7, 2: 0.85, 3: 1.0, 4: 1.15}
_WIDTH, _HEIGHT = 32, 64
_TRAIN_IDENTITIES, _TEST_IDENTITIES = 48, 24


class _Outfit(NamedTuple):
    shirt: str
    trousers: str
    stripe: str


def draw_demo_set(folder: str | Path) -> Path:
    """Fills the folder in the Market-1501 layout, unless it already holds something, and returns it."""
    root = Path(folder).expanduser()
    if _is_filled(root):
        return root
    try:
        root.parent.mkdir(parents=True, exist_ok=True)
        # Ranks and jobs may all be here at once. Each draws the same images aside, and the first rename wins.
        with tempfile.TemporaryDirectory(prefix=".drawing-", dir=root.parent) as aside:
            drawn = Path(aside, "set")
            _draw_set(drawn)
            drawn.rename(root)
    except OSError as error:
        if not _is_filled(root):
            raise SafedistError(
                f"cannot draw the demo's images in {root.absolute()}: {error.strerror}. "
                "Set data.root.folder to a place where you can write."
            ) from None
    return root


def _is_filled(root: Path) -> bool:
    return root.is_dir() and any(root.iterdir())


def _draw_set(root: Path) -> None:
    train, query, gallery = folders = [root / name for name in MARKET_FOLDERS]
    for folder in folders:
        folder.mkdir(parents=True)
    (root / ".gitignore").write_text("*\n")
    draw = random.Random(0)
    outfits = [_Outfit(a, b, c) for a in _CLOTHES for b in _CLOTHES for c in _CLOTHES]
    for identity, outfit in enumerate(draw.sample(outfits, _TRAIN_IDENTITIES + _TEST_IDENTITIES), start=1):
        places = [train] * 4 if identity <= _TRAIN_IDENTITIES else [query, gallery, gallery]
        for camera, brightness in _BRIGHTNESS.items():
            for frame, place in enumerate(places):
                picture = ImageEnhance.Brightness(_draw_figure(outfit, draw)).enhance(brightness)
                picture.save(place / f"{identity:04}_c{camera}s1_{frame:06}_00.jpg", quality=90)


def _draw_figure(outfit: _Outfit, draw: random.Random) -> Image.Image:
    # The background changes with every image, so an untrained model matches the wrong thing.
    picture = Image.new("RGB", (_WIDTH, _HEIGHT), tuple(draw.randbytes(3)))
    pen = ImageDraw.Draw(picture)
    pen.rectangle((0, draw.randint(20, 50), _WIDTH, _HEIGHT), tuple(draw.randbytes(3)))
    x, y, stride = draw.randint(12, 20), draw.randint(1, 7), draw.randint(0, 4)
    for side in (-1, 1):
        pen.line((x + 4 * side, y + 30, x + (4 + stride) * side, y + 55), outfit.trousers, width=7)
    pen.rounded_rectangle((x - 9, y + 10, x + 9, y + 32), 3, outfit.shirt)
    pen.rectangle((x - 9, y + 18, x + 9, y + 24), outfit.stripe)
    pen.ellipse((x - 4, y, x + 4, y + 10), "tan")
    return picture
