"""Recognising a data set's layout, and reading it."""

from typing import Literal

from safedist import SafedistError
from safedist.tasks._warnings import warn_about
from safedist.tasks.detection import coco, voc, yolo
from safedist.tasks.detection.inventory import Inventory
from safedist.tasks.detection.records import Splits
from safedist.tasks.detection.splitting import SplitRule

Layout = Literal["auto", "coco", "voc", "yolo"]
_READERS = {"voc": voc.read_voc, "yolo": yolo.read_yolo, "coco": coco.read_coco}
_EXPECTED = {"voc": "VOC XML files", "yolo": "YOLO text files", "coco": "COCO JSON file"}


def read_splits(inventory: Inventory, layout: Layout, rule: SplitRule) -> Splits:
    root = inventory.root
    if not inventory.images:
        raise SafedistError(f"data.root: {root} holds no images. Give the folder that holds both images and labels.")
    dropped: list[str] = []
    splits = _READERS[_recognise(inventory, layout)](inventory, rule, dropped)

    warn_about("these boxes have no area inside their image, and are dropped", dropped)
    if not splits.class_names or not any(len(record.labels) for record in splits.train):
        raise SafedistError(f"data.root: no training image under {root} has an object. Check the labels and the split.")
    if not splits.val:
        raise SafedistError(f"data.root: the validation split under {root} has no images. Add some, or remove it.")
    if all(record.crowds.all() for record in splits.val):
        warn_about("no validation image has an object, so every score will be 0", [root])
    trained = {record.image for record in splits.train}
    seen = [record.image for record in splits.val if record.image in trained]
    warn_about("these validation images also train, which flatters the scores", seen)
    return splits


def _recognise(inventory: Inventory, layout: Layout) -> str:
    files = {
        "voc": inventory.files(".xml"),
        "yolo": yolo.label_files(inventory),
        "coco": coco.annotation_files(inventory),
    }
    wanted = list(_READERS) if layout == "auto" else [layout]
    present = [name for name in wanted if files[name]]
    if not present:
        missing = ", no ".join(_EXPECTED[name] for name in wanted)
        raise SafedistError(
            f"data.root: {inventory.root} holds no {missing}. Give the folder that holds both images and labels."
        )
    # A stray XML file, such as an editor's, does not make a data set VOC.
    named_after_images = (name for name in present if any(inventory.has_stem(path.stem) for path in files[name]))
    return next(named_after_images, present[-1])
