"""Recognising the format of a data set's labels, and reading them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from safedist import SafedistError
from safedist.tasks._folders.inventory import Inventory
from safedist.tasks._folders.splits import account_for, training_only
from safedist.tasks._warnings import warn_about
from safedist.tasks.detection import coco, cvat, labelme, tables, voc, yolo
from safedist.tasks.detection.records import Reading, Splits, without_ignored_classes

_Name = Literal["coco", "voc", "yolo", "cvat", "labelme", "csv"]
# Of a list, the first that the folder has is read.
Layout = Literal["auto"] | _Name | list[_Name]


class _Format(NamedTuple):
    title: str
    files: Callable[[Inventory], list[Path]]
    is_own: Callable[[Inventory, Path], bool]
    read: Callable[[Reading, list[Path]], Splits]


def _is_voc(inventory: Inventory, path: Path) -> bool:
    # A stray XML file, such as an editor's, does not make a data set VOC.
    return inventory.has_stem(path.stem)


def _is_yolo(inventory: Inventory, path: Path) -> bool:
    return inventory.has_stem(path.stem) and yolo.looks_like_labels(path)


def _is_coco(inventory: Inventory, path: Path) -> bool:
    return coco.mentions(path, b'"annotations"')


_FORMATS = {
    "voc": _Format("VOC XML files", lambda inventory: inventory.files(".xml"), _is_voc, voc.read_voc),
    "yolo": _Format("YOLO text files", yolo.label_files, _is_yolo, yolo.read_yolo),
    "coco": _Format("COCO JSON file", coco.annotation_files, _is_coco, coco.read_coco),
    "cvat": _Format("CVAT XML file", cvat.export_files, lambda *_: True, cvat.read_cvat),
    "labelme": _Format("LabelMe JSON files", labelme.shape_files, lambda *_: True, labelme.read_labelme),
    "csv": _Format("CSV file of boxes", tables.table_files, lambda *_: True, tables.read_tables),
}
_VOC_MASKS = ("segmentationclass", "segmentationobject")
WITH_OUTLINES = ("coco", "cvat", "labelme", "yolo")


def photographs(inventory: Inventory, pattern: str | None) -> list[Path]:
    """The pictures that `data.image_files` names, or else all but the masks that carry their images' names."""
    if pattern:
        return inventory.matching(inventory.pictures, pattern, "data.image_files")
    stems = {path.stem for path in inventory.pictures if not _is_mask_folder(path.parent.name)}
    masks = {
        path
        for path in inventory.pictures
        if path.stem in stems and path.suffix.lower() == ".png" and _is_mask_folder(path.parent.name)
    }
    masks |= {path for path in inventory.pictures if path.parent.name.lower().startswith(_VOC_MASKS)}
    inventory.notes.leave_out("masks", [path for path in inventory.pictures if path in masks])
    return [path for path in inventory.pictures if path not in masks]


def _is_mask_folder(name: str) -> bool:
    return name.lower() in ("masks", "segmentations")


def read_splits(reading: Reading, layout: Layout, among: Sequence[str] = tuple(_FORMATS)) -> Splits:
    inventory, root = reading.inventory, reading.inventory.root
    if not inventory.images:
        raise SafedistError(f"data.root: {root} holds no images. Give the folder that holds both images and labels.")
    if reading.columns:
        files = tables.table_files(inventory) or yolo.label_files(inventory)
        inventory.notes.layout = "rows in the order of data.columns"
        splits = tables.read_tables(reading, files)
    else:
        name, files = _recognise(inventory, layout, among)
        splits = _FORMATS[name].read(reading, files)
    if not reading.outlines:
        splits = without_ignored_classes(splits)
    rule = reading.rule
    train = training_only(inventory, splits.train, splits.val, lambda one: one.image, rule.overlap, bool(rule.val))
    splits = replace(splits, train=train)

    warn_about("these boxes have no area inside their image, and are dropped", reading.dropped)
    inventory.notes.leave_out("boxes without area", reading.dropped)
    if not splits.class_names or not any(len(record.labels) for record in splits.train):
        raise SafedistError(f"data.root: no training image under {root} has an object. Check the labels and the split.")
    if not splits.val and reading.rule.validates:
        raise SafedistError(f"data.root: the validation split under {root} has no images. Add some, or remove it.")
    if splits.val and all(record.crowds.all() for record in splits.val):
        warn_about("no validation image has an object, so every score will be 0", [root])
    account_for(inventory, (record.image for record in splits.train + splits.val))
    return splits


def require_labels(reading: Reading, layout: Layout) -> None:
    """Before the images are paired, since no choice among them would help without labels."""
    if not reading.columns:
        _nearest_format(reading.inventory, _wanted(layout, list(_FORMATS)))


def formats_in(inventory: Inventory, names: list[str]) -> dict[str, list[Path]]:
    """Those of the formats that the folder clearly has, with their files."""
    files = {name: _FORMATS[name].files(inventory) for name in names}
    return {name: own for name, own in files.items() if any(_FORMATS[name].is_own(inventory, path) for path in own)}


def _wanted(layout: Layout, among: Sequence[str]) -> list[str]:
    if not layout:
        raise SafedistError("data.layout is empty. Name a format, or set it to auto.")
    return list(among) if layout == "auto" else [layout] if isinstance(layout, str) else list(layout)


def _recognise(inventory: Inventory, layout: Layout, among: Sequence[str]) -> tuple[str, list[Path]]:
    wanted = _wanted(layout, among)
    found = formats_in(inventory, wanted) or _nearest_format(inventory, wanted)
    name, *others = found
    if others and layout == "auto":
        examples = {
            one: next(path for path in own if _FORMATS[one].is_own(inventory, path)) for one, own in found.items()
        }
        raise SafedistError(
            f"data.root: {inventory.root} has labels in {len(found)} formats, which need not agree. Choose one with "
            + " or ".join(f"data.layout={one} ({inventory.name_of(path)})" for one, path in examples.items())
            + "."
        )
    inventory.notes.layout = _FORMATS[name].title.removesuffix(" file").removesuffix(" files")
    return name, found[name]


def _nearest_format(inventory: Inventory, wanted: list[str]) -> dict[str, list[Path]]:
    """Its reader says what is wrong with the files."""
    present = {name: files for name in wanted if (files := _FORMATS[name].files(inventory))}
    if not present:
        missing = ", no ".join(_FORMATS[name].title for name in wanted)
        raise SafedistError(
            f"data.root: {inventory.root} has no labels: it holds no {missing}. "
            "Give the folder that holds both images and labels, or export the labels in one of those formats."
        )
    named_after_images = (name for name, files in present.items() if any(inventory.has_stem(one.stem) for one in files))
    name = next(named_after_images, list(present)[-1])
    return {name: present[name]}
