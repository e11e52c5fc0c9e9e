"""Reading Pascal VOC: an XML file for each image."""

from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from safedist import SafedistError
from safedist.tasks._warnings import warn_about
from safedist.tasks.detection.inventory import Inventory
from safedist.tasks.detection.records import Box, Record, Splits, checked_size, class_name, make_record, numbers
from safedist.tasks.detection.splitting import SplitRule, split_images

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def read_voc(inventory: Inventory, rule: SplitRule, dropped: list[str]) -> Splits:
    trees = {path: tree for path in inventory.files(".xml") if (tree := _parse(path)).tag == "annotation"}
    # Files are renamed more often than the <filename> inside them is corrected.
    labels = inventory.pair(
        (path, path.stem if inventory.has_stem(path.stem) else _text(tree, "filename") or path.stem)
        for path, tree in trees.items()
    )
    names = sorted(
        {class_name(_text(item, "name")) for tree in trees.values() for item in tree.findall("object")} - {""}
    )

    # VOC has no list of classes to check against, so a slip of the shift key makes a new one.
    spellings = Counter(name.casefold() for name in names)
    alike = [name for name in names if spellings[name.casefold()] > 1]
    warn_about("these names differ only in case, and are taken as different classes", alike)

    def record(image: Path) -> Record:
        path = labels.get(image)
        tree = trees[path] if path else ElementTree.Element("annotation")
        size = checked_size(image, _text(tree, "size/width"), _text(tree, "size/height"), str(path))
        objects = enumerate(tree.findall("object"), start=1)
        return make_record(image, size, [_box(item, names, f"{path}, object {n}") for n, item in objects], dropped)

    train, val = split_images(inventory, labels, rule)
    unlabelled = [image for image in train + val if image not in labels]
    warn_about("these images have no XML file, and are taken to show no objects", unlabelled)
    return Splits(list(map(record, train)), list(map(record, val)), names, list(range(1, len(names) + 1)))


def _parse(path: Path) -> ElementTree.Element:
    try:
        tree = ElementTree.fromstring(path.read_bytes().lstrip())
    except (ElementTree.ParseError, OSError, LookupError, ValueError) as error:
        raise SafedistError(f"cannot read {path} as XML: {error}. Correct it, and save it as UTF-8.") from None
    for element in tree.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return tree


def _text(element: ElementTree.Element, path: str) -> str:
    return element.findtext(path, "").strip()


def _box(item: ElementTree.Element, names: list[str], place: str) -> Box:
    name = class_name(_text(item, "name"))
    if not name:
        raise SafedistError(f"{place} has no <name>. Give it its class, or remove it.")
    corners = numbers([_text(item, f"bndbox/{corner}") for corner in _CORNERS], place, ", ".join(_CORNERS))
    # VOC neither rewards nor punishes a difficult object, which is how COCO scores a crowd.
    return Box(corners, names.index(name), place, crowd=_text(item, "difficult").lower() in ("1", "1.0", "true"))
