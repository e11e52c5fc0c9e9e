"""The YAML file of a YOLO set or the `.data` file of a Darknet set, and the split that it gives."""

import re
from pathlib import Path
from typing import Any

import yaml

from safedist import SafedistError
from safedist.tasks._files import read_lines, read_text
from safedist.tasks._folders.inventory import Inventory, stem_key
from safedist.tasks._folders.lists import Listing
from safedist.tasks._folders.names import kind_of
from safedist.tasks._folders.notes import brief, some
from safedist.tasks._folders.splits import SplitLists
from safedist.tasks.detection.records import Reading


def find_settings(inventory: Inventory) -> tuple[Path | None, dict[str, Any]]:
    """The data set's own YAML file, if it has one, and what that says."""
    for path in sorted(inventory.files(".yaml", ".yml"), key=lambda path: len(path.parts)):
        if re.search(rb"names|train", path.read_bytes()):
            try:
                # Only strings: a class may be called `no` or `007`.
                settings = yaml.load(read_text(path), yaml.BaseLoader)
            except (yaml.YAMLError, RecursionError) as error:
                raise SafedistError(f"cannot read {path} as YAML. Correct it:\n{error}") from None
            if isinstance(settings, dict) and isinstance(names := settings.get("names"), list | dict):
                if not all(isinstance(name, str) for name in (names.values() if isinstance(names, dict) else names)):
                    raise SafedistError(f"{path}: a class is not a plain name. Write `names: [cat, dog]`.")
                return path, settings
            if (
                isinstance(settings, dict)
                and "train" in settings
                and "data" not in settings
                and settings.keys() & {"nc", "kpt_shape", "val"}
            ):
                return path, settings | {"names": None}
    return _darknet_settings(inventory)


def _darknet_settings(inventory: Inventory) -> tuple[Path | None, dict[str, Any]]:
    """Darknet's folders keep the files of other sets too, so the one whose table and lists are there is meant."""
    texts = {stem_key(path.name) for path in inventory.files(".txt")}
    found: dict[Path, dict[str, Any]] = {}
    for path in inventory.files(".data"):
        with path.open("rb") as file:
            if not re.search(rb"\bnames\s*=", file.read(2**12)):
                continue
        rows = (line.partition("=") for _, line in read_lines(path))
        own = {key.strip(): value.strip() for key, _, value in rows}
        if table := _file_ending_as(inventory, own.get("names", "")):
            lists = {key: own[key] for key in ("train", "valid") if texts.intersection(_parts(own.get(key, ""))[-1:])}
            found[path] = {"names": [line for _, line in read_lines(table)], **lists}
    best = {path: own for path, own in found.items() if len(own) == max(map(len, found.values()))}
    first = next(iter(best), None)
    if first and any(own != best[first] for own in best.values()):
        raise SafedistError(f"{some(best)} each describe a set under {inventory.root}. Keep only one of them there.")
    return first, best[first] if first else {}


def _file_ending_as(inventory: Inventory, entry: str) -> Path | None:
    """The entry may start on another machine, so the file that shares the most of its end is meant."""
    parts, files = _parts(entry), inventory.files(".names", ".txt", ".labels", ".list")
    endings = ("/" + "/".join(parts[start:]) for start in range(len(parts)))
    return next(
        (path for ending in endings for path in files if stem_key(f"/{path.as_posix()}").endswith(ending)), None
    )


def own_split(
    reading: Reading, path: Path, settings: dict[str, Any], labelled: set[Path]
) -> tuple[list[Path], list[Path]] | None:
    """None where the usual rules find the same split, or a setting overrules the file. `labelled` holds folders."""
    inventory, rule, notes = reading.inventory, reading.rule, reading.inventory.notes
    val_key = next((key for key in ("val", "valid", "validation", "test") if settings.get(key)), "val")
    train_entries, val_entries = (_entries(settings.get(key)) for key in ("train", val_key))
    if rule.train or rule.val or not train_entries or train_entries == val_entries:
        return None
    lists, entries = SplitLists(inventory, rule), train_entries + val_entries
    found = {entry: _entry_images(inventory, lists, entry) for entry in entries}
    are_single = max(len(train_entries), len(val_entries)) == 1
    is_usual = are_single and all(_last_name(entry) in ("train", "val", "valid") for entry in entries)
    if is_usual and (not val_entries or not all(found.values()) or lists.has_plain_list()):
        return None
    for entry, images in found.items():
        if not images:
            raise SafedistError(
                f"{path} names {brief(entry)}, but there is no such folder or list under {inventory.root}. "
                f"Correct it, or set {rule.keys[0]} and {rule.keys[1]}."
            )
        if not entry.lower().endswith(".txt"):
            unlabelled = [image for image in images if image.parent not in labelled]
            notes.leave_out("images in folders without labels", unlabelled, warn=True)
            found[entry] = [image for image in images if image.parent in labelled]
    notes.split = f"{some(train_entries, 3)} for training, {some(val_entries, 3)} for validation, as {path.name} says"
    train, val = (
        dict.fromkeys(image for entry in side for image in found[entry]) for side in (train_entries, val_entries)
    )
    if not any(entry.lower().endswith(".txt") for entry in entries):
        # The validation folder may lie inside the training folder.
        train = dict.fromkeys(image for image in train if image not in val)
    return (list(train), list(val) if rule.validates else []) if val else rule.hold_out(list(train), inventory)


def _entries(written: Any) -> list[str]:
    return [
        entry for entry in (written if isinstance(written, list) else [written]) if entry and isinstance(entry, str)
    ]


def _parts(entry: str) -> list[str]:
    return [stem_key(part) for part in entry.replace("\\", "/").split("/") if part not in ("", ".", "..")]


def _last_name(entry: str) -> str:
    return next((part.removesuffix(".txt") for part in reversed(_parts(entry)) if part != "images"), "")


def _entry_images(inventory: Inventory, lists: SplitLists, entry: str) -> list[Path]:
    """The entry may start on another machine, so leading folders are dropped until the rest is found."""
    parts = _parts(entry)
    while parts:
        ending = "/" + "/".join(parts)
        for path in inventory.files(".txt") if ending.endswith(".txt") else ():
            if stem_key(f"/{inventory.name_of(path)}").endswith(ending):
                return lists.read(Listing(path, path.stem))
        images = lists.images_below("/".join(parts))
        if images or kind_of(parts[0]) or parts[0] == _last_name(entry):
            return images
        del parts[0]
    return []
