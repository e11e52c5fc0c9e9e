"""Writing classes as a label map, and over the picture."""

from PIL import Image

from safedist.tasks._answers.writer import Item, Result, Writer
from safedist.tasks.segmentation.pictures import label_map, overlay


class SegmentationWriter(Writer):
    drawing = "overlay"

    def write(self, item: Item, picture: Image.Image, result: Result) -> tuple[Image.Image, None]:
        classes = result["classes"].numpy()
        self._save(label_map(classes), item, "labels")
        return overlay(picture, classes), None
