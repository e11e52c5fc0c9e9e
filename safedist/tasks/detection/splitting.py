"""Which images train and which validate: by lists, by folders, or else by holding some out."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from safedist import SafedistError
from safedist.tasks._files import read_lines
from safedist.tasks._warnings import warn_about
from safedist.tasks.detection.inventory import Inventory, split_kinds, words

T = TypeVar("T")


@dataclass(frozen=True)
class SplitRule:
    """`train` and `val` name a list, a folder or a JSON file. Without a `seed`, the last images are held out."""

    train: str | None
    val: str | None
    val_share: float
    seed: int | None

    def __post_init__(self) -> None:
        if not 0 < self.val_share < 1:
            raise SafedistError(f"data.val_share is {self.val_share}. Give a share between 0 and 1, such as 0.2.")

    def hold_out(self, items: list[T]) -> tuple[list[T], list[T]]:
        if len(items) < 2:
            raise SafedistError("data.root holds fewer than two images. One must train and one validate.")
        order = list(range(len(items)))
        if self.seed is not None:
            random.Random(self.seed).shuffle(order)
        cut = len(items) - min(max(round(len(items) * self.val_share), 1), len(items) - 1)
        return [items[index] for index in sorted(order[:cut])], [items[index] for index in sorted(order[cut:])]

    def choose(self, items: Sequence[T], describe: Callable[[T], str]) -> tuple[list[T], list[T]]:
        """The items whose description names the training split, and those that name the validation split."""

        def matching(name: str | None, key: str, kinds: Sequence[str]) -> list[T]:
            if name is None:
                by_kind = ([item for item in items if split_kinds(describe(item)) == {kind}] for kind in kinds)
                return next(filter(None, by_kind), [])
            found = [item for item in items if set(words(name)) <= set(words(describe(item)))]
            if not found:
                known = ", ".join(sorted({describe(item) or "." for item in items})[:10])
                raise SafedistError(f"data.{key}: no list, folder or file is named {name!r}. There are: {known}.")
            return found

        return matching(self.train, "train_split", ["train"]), matching(self.val, "val_split", ["val", "test"])


def split_images(inventory: Inventory, labelled: Iterable[Path], rule: SplitRule) -> tuple[list[Path], list[Path]]:
    train, val = _from_lists(inventory, rule)
    images = train or _beside_labelled(inventory, labelled)
    if not train and not val:
        train, val = rule.choose(images, inventory.folder_of)
    if not val:
        return rule.hold_out(train or images)
    held_out = set(val)
    return train or [image for image in images if image not in held_out], val


def _beside_labelled(inventory: Inventory, labelled: Iterable[Path]) -> list[Path]:
    """An image without labels shows no objects, but a folder of them is something else, such as earlier results."""
    folders = {image.parent for image in labelled}
    others = sorted({image.parent for image in inventory.images} - folders)
    warn_about("no image in these folders has a label file, so they are left out", others)
    return [image for image in inventory.images if image.parent in folders]


def _from_lists(inventory: Inventory, rule: SplitRule) -> tuple[list[Path], list[Path]]:
    # Pascal VOC has lists of the same names for its other tasks, beside Main.
    texts = sorted(inventory.files(".txt"), key=lambda path: path.parent.name != "Main")
    texts = [path for path in texts if not inventory.has_stem(path.stem)]

    def find(*names: str) -> Path | None:
        for name in names:
            found = [path for path in texts if path.stem.lower() == name.lower().removesuffix(".txt")]
            if len(found) > 1 and (found[0].parent.name == "Main") == (found[1].parent.name == "Main"):
                raise SafedistError(f"{found[0]} and {found[1]} both list a split. Give data.root one data set.")
            if found:
                return found[0]
        return None

    def read(path: Path | None) -> list[Path]:
        if path is None:
            return []
        near = f"{inventory.folder_of(path)}/{path.stem}"
        if not (entries := read_lines(path)):
            raise SafedistError(f"{path} lists no images. Fill it, or remove it.")
        return list(dict.fromkeys(inventory.image(line, near, f"{path}, line {number}") for number, line in entries))

    train_list = find(rule.train) if rule.train else find("train", "trainval")
    val_list = find(rule.val) if rule.val else find("val", "valid", "test")
    if train_list is None and val_list is None:
        return [], []
    for key, name, path in (("train_split", rule.train, train_list), ("val_split", rule.val, val_list)):
        if name and path is None:
            raise SafedistError(f"data.{key}: there is no list {name}.txt under {inventory.root}. Name one that is.")
    train, val = read(train_list), read(val_list)
    if rule.train is None and train_list is not None and train_list.stem.lower() == "trainval":
        held_out = set(val)
        train = [image for image in train if image not in held_out]
    return train, val
