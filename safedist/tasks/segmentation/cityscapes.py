"""The folders and the 19 scored classes of Cityscapes."""

from pathlib import Path

from torchvision.datasets import Cityscapes

from safedist import SafedistError
from safedist.tasks._dense.pairs import Pair
from safedist.tasks._files import list_files
from safedist.tasks.segmentation.labels import IGNORED

CLASS_NAMES = [label.name for label in Cityscapes.classes if not label.ignore_in_eval]
CLASS_OF_ID = {
    label.id: IGNORED if label.ignore_in_eval else label.train_id for label in Cityscapes.classes if label.id >= 0
}


def has_folders(root: Path) -> bool:
    return (root / "leftImg8bit").is_dir()


def holds_ids(pair: Pair) -> bool:
    return pair.target.stem.endswith(("_gtFine_labelIds", "_gtCoarse_labelIds"))


def read_split(root: Path, split: str) -> list[Pair]:
    folder = root / "leftImg8bit" / split
    pairs = []
    for image in list_files(folder, recursive=True) if folder.is_dir() else []:
        name = image.stem.removesuffix("_leftImg8bit") + "_gtFine_labelIds.png"
        label = root / "gtFine" / split / image.parent.relative_to(folder) / name
        if not label.is_file():
            raise SafedistError(f"{image} has no label map {label}. Unpack gtFine beside leftImg8bit.")
        pairs.append(Pair(image, label))
    if not pairs:
        raise SafedistError(f"there are no images in {folder}. Unpack Cityscapes' leftImg8bit into {root}.")
    return pairs
