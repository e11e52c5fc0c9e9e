"""Images with label maps, from lists or Cityscapes' folders."""

from pathlib import Path

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from safedist.tasks._dense.loaders import train_loader, val_loader
from safedist.tasks._dense.pairs import read_pairs
from safedist.tasks._dense.transforms import Augmentation, Size
from safedist.tasks._files import data_root
from safedist.tasks.segmentation import cityscapes
from safedist.tasks.segmentation.classes import find_classes
from safedist.tasks.segmentation.labels import IGNORED, LabelReader


class SegmentationData:
    """The images that `train_list` and `val_list` name, a line for each (`image label`), or else Cityscapes."""

    def __init__(
        self,
        root: Path,
        *,
        train_list: str = "train.txt",
        val_list: str | None = "val.txt",
        num_classes: int | None = None,
        ignore_index: int | None = 255,
        size: Size | None = None,
        train_size: Size | None = None,
        zoom: tuple[float, float] = (1.0, 1.0),
        rotation: NonNegativeFloat = 0.0,
        flip: bool = True,
        colour_jitter: NonNegativeFloat = 0.2,
        batch_size: PositiveInt = 8,
        val_batch_size: PositiveInt = 8,
        workers: NonNegativeInt = 0,
    ) -> None:
        root = data_root(root)
        if cityscapes.has_folders(root) and train_list == "train.txt" and not (root / train_list).exists():
            train = cityscapes.read_split(root, "train")
            val = cityscapes.read_split(root, "val") if val_list else []
        else:
            train = read_pairs(root, train_list, "data.train_list")
            val = read_pairs(root, val_list, "data.val_list") if val_list else []
        self.class_names, classes = find_classes(root, train + val, num_classes, ignore_index)
        self.num_classes = len(self.class_names)

        read = LabelReader(classes)
        augment = Augmentation(size, train_size, zoom, rotation, flip, colour_jitter, blank=IGNORED)
        self.train_loader = train_loader(train, read, augment, batch_size, workers)
        self.val_loader = val_loader(val, read, size, val_batch_size, workers) if val else None
        self.samples = [pair.image for pair in (val or train)[:4]]
