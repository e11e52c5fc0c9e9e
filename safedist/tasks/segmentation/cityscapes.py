"""The folders and the 19 scored classes of Cityscapes."""

from pathlib import Path

from torchvision.datasets import Cityscapes

from safedist import SafedistError
from safedist.tasks._dense.pairs import Pair
from safedist.tasks._dense.sources import TRAIN_LIST, Pairs
from safedist.tasks._files import list_files
from safedist.tasks._folders.inventory import Inventory
from safedist.tasks._folders.splits import SplitRule
from safedist.tasks.segmentation.labels import IGNORED

CLASS_NAMES = [label.name for label in Cityscapes.classes if not label.ignore_in_eval]
CLASS_OF_ID = {
    label.id: IGNORED if label.ignore_in_eval else label.train_id for label in Cityscapes.classes if label.id >= 0
}


def read_folders(inventory: Inventory, rule: SplitRule) -> Pairs | None:
    """None unless the set is Cityscapes as it unpacks, and has no list."""
    folders = (f"{folder}/" for folder in dict.fromkeys(map(inventory.folder_of, inventory.pictures)))
    tops = {folder.partition("leftImg8bit/")[0] for folder in folders if "/leftImg8bit/" in f"/{folder}"}
    top = inventory.root / min(tops, default="")
    if not tops or rule.train or (inventory.root / TRAIN_LIST).exists() or not (top / "gtFine").is_dir():
        return None
    if not any(path.stem.endswith("_gtFine_labelIds") for path in inventory.pictures):
        return None
    inventory.notes.layout, inventory.notes.split = "Cityscapes", "train for training, val for validation"
    pairs = Pairs(_read_split(top, "train"), _read_split(top, "val") if rule.validates else [])
    used = {path for pair in pairs.train + pairs.val for path in pair}
    inventory.notes.leave_out("other splits and maps", [path for path in inventory.pictures if path not in used])
    return pairs


def holds_ids(pair: Pair) -> bool:
    return pair.target.stem.endswith(("_gtFine_labelIds", "_gtCoarse_labelIds"))


def _read_split(root: Path, split: str) -> list[Pair]:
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
