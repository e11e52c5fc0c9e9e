"""Writing depth as a 16-bit map, and in colour."""

from pathlib import Path

from PIL import Image

from safedist.tasks._answers.writer import Item, Result, Writer
from safedist.tasks.depth.pictures import beside_colour_map, depth_map


class DepthWriter(Writer):
    drawing = "colour"

    def __init__(self, out: Path, depth_scale: float) -> None:
        super().__init__(out)
        self._depth_scale = depth_scale

    def write(self, item: Item, picture: Image.Image, result: Result) -> tuple[Image.Image, None]:
        metres = result["depth"].numpy()
        self._save(depth_map(metres, self._depth_scale), item, "depth")
        return beside_colour_map(picture, metres), None
