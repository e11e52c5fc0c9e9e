"""Which images train and which validate: by lists, by folders, or else by holding some out."""

import filecmp
import os
import random
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from safedist import SafedistError
from safedist.tasks._folders.inventory import Inventory, stem_key
from safedist.tasks._folders.lists import Listing, find_listings, named_listing, path_readings
from safedist.tasks._folders.names import HELD_OUT, is_split_word, kind_of, kinds_of_paths, terms, words
from safedist.tasks._folders.notes import some
from safedist.tasks._warnings import warn

T = TypeVar("T")
Overlap = Literal["leave_out", "train"]
EVERYTHING = "."
_PLAIN_LISTS = ("train", "trainval", "val", "valid", "test")
NOT_LISTS = frozenset({"log", "logs", "loss", "metrics", "notes", "readme", "result", "results", "scores"})
_IMAGE_WORDS = frozenset({"image", "images", "img", "imgs", "rgb"})


@dataclass(frozen=True)
class SplitRule:
    """`train` and `val` name a list, a folder or a JSON file. Without a `seed`, the last images are held out.

    `keys` are the settings that hold those names, and `list_folder` is where Pascal VOC keeps this task's lists.
    `overlap` says whether a picture that validates may train too.
    """

    train: str | None
    val: str | None
    val_share: float
    seed: int | None
    keys: tuple[str, str] = ("data.train_split", "data.val_split")
    list_folder: str = "main"
    validates: bool = True
    overlap: Overlap = "leave_out"

    def __post_init__(self) -> None:
        if not 0 < self.val_share < 1:
            raise SafedistError(f"data.val_share is {self.val_share}. Give a share between 0 and 1, such as 0.2.")

    def hold_out(self, items: list[T], inventory: Inventory) -> tuple[list[T], list[T]]:
        inventory.notes.held_out = True
        if not self.validates:
            inventory.notes.split = "no validation"
            return items, []
        if len(items) < 2:
            raise SafedistError("data.root holds fewer than two images. One must train and one validate.")
        order = list(range(len(items)))
        if self.seed is not None:
            random.Random(self.seed).shuffle(order)
        cut = len(items) - min(max(round(len(items) * self.val_share), 1), len(items) - 1)
        which = "the last" if self.seed is None else "a random"
        inventory.notes.split = f"no validation split of its own: {which} {self.val_share:.0%} is held out"
        return [items[index] for index in sorted(order[:cut])], [items[index] for index in sorted(order[cut:])]


class Chosen(NamedTuple):
    """The names of folders or files. `unused` are held out too, but another split validates."""

    train: list[str]
    val: list[str]
    unused: list[str]


def choose_paths(paths: Iterable[str], rule: SplitRule) -> Chosen:
    kinds = kinds_of_paths(paths)

    def matching(name: str | None, key: str, wanted: Sequence[str], taken: Collection[str] = ()) -> list[str]:
        if name is None:
            by_kind = ([path for path in kinds if kinds[path] == kind and path not in taken] for kind in wanted)
            return next(filter(None, by_kind), [])
        if found := [path for path in kinds if set(words(name)) <= set(words(path))]:
            return found
        raise SafedistError(f"{key}: no list, folder or file is named {name!r}. There are: {some(sorted(kinds), 10)}.")

    train = matching(rule.train, rule.keys[0], ("train", "trainval"))
    val = matching(rule.val, rule.keys[1], HELD_OUT, set(train) if rule.train else ())
    if rule.train in (None, EVERYTHING):
        train = sorted(set(train) - set(val))
    used = {*train, *val}
    return Chosen(train, val, [path for path, kind in kinds.items() if kind in HELD_OUT and path not in used])


class SplitLists:
    """The lists of a folder that name its splits, and the images in each."""

    def __init__(self, inventory: Inventory, rule: SplitRule) -> None:
        self._inventory, self._rule = inventory, rule
        self.listings = find_listings(inventory)

    def choose(self) -> tuple[Listing | None, Listing | None]:
        rule = self._rule
        train = self._named(rule.train, rule.keys[0]) if rule.train else self.usual(("train", "trainval"), rule.keys[0])
        if not rule.validates:
            return train, None
        return train, self._named(rule.val, rule.keys[1]) if rule.val else self.usual(HELD_OUT, rule.keys[1], train)

    def _named(self, name: str, key: str) -> Listing | None:
        return self._only(named_listing(self._inventory, self.listings, name), key)

    def of_kind(self, *kinds: str) -> list[Listing]:
        found = [listing for listing in self.listings if kind_of(listing.name) in kinds]
        return [one for one in found if _is_plain(one) or (not self._is_for_one_class(one) and self._lists_images(one))]

    def _is_for_one_class(self, listing: Listing) -> bool:
        """As Pascal VOC's `cat_train.txt`, which marks every image with 1 or -1."""
        is_in_voc = listing.path.parent.name.lower() == "main" and not all(map(is_split_word, terms(listing.name)))
        return is_in_voc and all(re.fullmatch(r"\S+\s+(-?1|0)", line) for line in listing.first_lines)

    def usual(self, kinds: Sequence[str], key: str, taken: Listing | None = None) -> Listing | None:
        by_kind = [[listing for listing in self.of_kind(kind) if listing != taken] for kind in kinds]
        # Pascal VOC has lists of the same names for its other tasks.
        own = [[one for one in found if one.path.parent.name.lower() == self._rule.list_folder] for found in by_kind]
        plain = [list(filter(_is_plain, found)) for found in by_kind if "train" in kinds]
        return self._only(next(filter(None, own + plain + by_kind), []), key)

    def _only(self, found: list[Listing], key: str) -> Listing | None:
        for suits in (
            lambda listing: listing.path.parent.name.lower() == self._rule.list_folder,
            _is_plain,
            lambda listing: all(map(is_split_word, terms(listing.name))),
            lambda listing: all(is_split_word(term) or term in _IMAGE_WORDS for term in terms(listing.name)),
        ):
            found = list(filter(suits, found)) or found
        if any(listing.lines != found[0].lines for listing in found[1:]):
            names = [self._inventory.name_of(listing.path) for listing in found]
            raise SafedistError(
                f"data.root: {self._inventory.root} has several lists for one split: {some(names)}. "
                f"Name one, as in {key}={names[0]}, or give data.root one data set."
            )
        return found[0] if found else None

    def has_plain_list(self) -> bool:
        return any(map(_is_plain, self.listings))

    def refuse_unread(self) -> None:
        """A pair of lists that names no image still says that the set has a split of its own."""
        named = {
            kind_of(listing.name): listing.path
            for listing in self.listings
            if NOT_LISTS.isdisjoint(terms(listing.name))
        }
        if "train" in named and (others := [named[kind] for kind in HELD_OUT if kind in named]):
            raise SafedistError(
                f"{named['train']} and {others[0]} look like the lists of a split, but name no image or folder under "
                f"{self._inventory.root}. Put an image on each line, or set {self._rule.keys[0]}={EVERYTHING} to hold "
                "out a share of all the images."
            )

    def _lists_images(self, listing: Listing) -> bool:
        if not listing.first_lines:
            return NOT_LISTS.isdisjoint(terms(listing.name))  # Reading it will say that it is empty.
        return any(self._entry(listing, line) or self.images_below(line) for line in listing.first_lines)

    def _entry(self, listing: Listing, line: str) -> str | None:
        """What names an image on a line that may have other columns."""
        if self._inventory.has_image(line):
            return line
        paths = [path for reading in path_readings(line) for path in reading[:1]]
        return next(filter(self._inventory.has_image, paths or listing.cells(line)[:1]), None)

    @cached_property
    def _by_folder(self) -> dict[str, list[Path]]:
        """The images below each run of folder names, since a list may name whole videos or scenes."""
        in_folder, below = defaultdict(list), defaultdict[str, list[Path]](list)
        for image in self._inventory.images:
            in_folder[stem_key(self._inventory.folder_of(image))].append(image)
        for folder, images in in_folder.items():
            parts = folder.split("/")
            for run in {"/".join(parts[start:end]) for end in range(len(parts) + 1) for start in range(end)}:
                below[run] += images
        return below

    def images_below(self, line: str) -> list[Path]:
        return self._by_folder.get(stem_key(line).replace("\\", "/").removeprefix("./").strip("/"), [])

    def read(self, listing: Listing | None) -> list[Path]:
        if listing is None:
            return []
        near, images = f"{self._inventory.folder_of(listing.path)}/{listing.name}", []
        for number, line in listing.rows(lambda line: bool(self._entry(listing, line) or self.images_below(line))):
            entry = self._entry(listing, line)
            whole_folder = [] if entry else self.images_below(line)
            entry = entry or next(iter(next(path_readings(line))), line)
            images += whole_folder or [self._inventory.image(entry, near, f"{listing.path}, line {number}")]
        if not images:
            raise SafedistError(f"{listing.path} lists no images. Fill it, or remove it.")
        return list(dict.fromkeys(images))


def _is_plain(listing: Listing) -> bool:
    return listing.path.suffix.lower() == ".txt" and listing.part is None and listing.name.lower() in _PLAIN_LISTS


def split_images(
    inventory: Inventory,
    labelled: Callable[[], list[Path]],
    rule: SplitRule,
    *,
    folder_of: Callable[[Path], str] | None = None,
    class_names: Collection[str] = (),
) -> tuple[list[Path], list[Path]]:
    """`labelled` gives the images that take part unless a list says otherwise."""
    lists = SplitLists(inventory, rule)
    train_list, val_list = (None, None) if rule.train == EVERYTHING and not rule.val else lists.choose()
    folders = _SplitFolders(inventory, labelled, folder_of or inventory.folder_of)
    if train_list or val_list:
        train, val = _by_lists(inventory, lists, train_list, val_list, folders, rule)
    else:
        train, val = folders.split(rule, class_names)
        if not val and not rule.train and rule.validates:
            lists.refuse_unread()
    return (train, val if rule.validates else []) if val else rule.hold_out(train, inventory)


def _by_lists(
    inventory: Inventory,
    lists: SplitLists,
    train_list: Listing | None,
    val_list: Listing | None,
    folders: "_SplitFolders",
    rule: SplitRule,
) -> tuple[list[Path], list[Path]]:
    train, val = lists.read(train_list), lists.read(val_list)
    used = [listing for listing in (train_list, val_list) if listing]
    is_unusual = not all(_is_plain(listing) for listing in used) and not (rule.train or rule.val)
    if is_unusual and (same := folders.agreeing(train, val, rule, exactly=used[0].path.suffix.lower() != ".csv")):
        return same
    inventory.notes.split = f"the lists {some(inventory.name_of(listing.path) for listing in used)}"
    for key, name, listing in zip(rule.keys, (rule.train, rule.val), (train_list, val_list), strict=True):
        if name and listing is None and not folders.named(name):
            raise SafedistError(
                f"{key}: there is no list {name.removesuffix('.txt')}.txt under {inventory.root}. Name one that is."
            )
    is_test = val_list is not None and not rule.val and kind_of(val_list.name) == "test"
    if is_test and train and set(val).isdisjoint(folders.named(EVERYTHING)):
        val = []  # Its images have no labels.
    if rule.validates and (val_list is None or is_test):
        listed, kinds = set(train), ("val", "eval") if val_list else HELD_OUT
        in_folders = folders.named(rule.val) if rule.val else folders.held_out(kinds)
        if unlisted := [image for image in in_folders if image not in listed]:
            val = unlisted
            inventory.notes.split += f", and {some(map(inventory.folder_of, val), 3)} for validation"
    if train_list is None:
        others = {image for listing in lists.of_kind(*HELD_OUT) for image in lists.read(listing)}
        rest = folders.named(rule.train) if rule.train else folders.not_held_out(set(val) | others)
        train = [image for image in rest if image not in others]
    if train_list is None or (rule.train is None and kind_of(train_list.name) == "trainval"):
        held_out = set(val)
        train = [image for image in train if image not in held_out]
    return train, val


class _SplitFolders:
    def __init__(
        self, inventory: Inventory, labelled: Callable[[], list[Path]], folder_of: Callable[[Path], str]
    ) -> None:
        self._inventory, self._labelled, self._folder_of = inventory, labelled, folder_of

    @cached_property
    def _places(self) -> list[tuple[Path, str]]:
        """Each image with its folder, or with the split in its own name where all have one and no folder has."""
        places = [(image, self._folder_of(image)) for image in self._labelled()]
        if any(kinds_of_paths({folder for _, folder in places}).values()):
            return places
        named = []
        for image, folder in places:
            if not (kind := kind_of(re.sub(r"\d+", "_", image.stem))):
                return places
            named.append((image, f"{folder}/*{kind}*".lstrip("/")))
        kinds = set(kinds_of_paths({folder for _, folder in named}).values())
        return named if "train" in kinds and len(kinds) > 1 else places

    @cached_property
    def _kinds(self) -> dict[str, str | None]:
        return kinds_of_paths(dict.fromkeys(folder for _, folder in self._places))

    def _in(self, folders: Iterable[str]) -> list[Path]:
        wanted = set(folders)
        return [image for image, folder in self._places if folder in wanted]

    def named(self, name: str) -> list[Path]:
        return self._in(folder for folder in self._kinds if set(words(name)) <= set(words(folder)))

    def held_out(self, kinds: Sequence[str]) -> list[Path]:
        by_kind = (self._in(folder for folder, own in self._kinds.items() if own == kind) for kind in kinds)
        return next(filter(None, by_kind), [])

    def not_held_out(self, listed: set[Path]) -> list[Path]:
        return [image for image, folder in self._places if self._kinds[folder] not in HELD_OUT and image not in listed]

    def agreeing(
        self, train: list[Path], val: list[Path], rule: SplitRule, exactly: bool
    ) -> tuple[list[Path], list[Path]] | None:
        """The folders' split, if the lists only repeat it. A table of boxes has no row for an empty image."""
        chosen = choose_paths(self._kinds, rule)
        ours = self._in(chosen.train), self._in(chosen.val)
        agrees = set.__eq__ if exactly else set.__le__
        if all(ours) and all(
            not listed or agrees(set(listed), set(own)) for listed, own in zip((train, val), ours, strict=True)
        ):
            return self.split(rule, ())
        return None

    def split(self, rule: SplitRule, class_names: Collection[str]) -> tuple[list[Path], list[Path]]:
        notes, everything = self._inventory.notes, list(self._kinds)
        if rule.train == EVERYTHING and not rule.val:
            return self._in(everything), []
        train, val, unused = choose_paths(everything, rule)
        classes = {tuple(words(name)) for name in class_names}
        is_class = all(any(tuple(words(part)) in classes for part in path.split("/")) for path in train or val)
        taken = {*train, *val, *unused}
        others = [folder for folder in everything if folder not in taken]
        if not (rule.train or rule.val) and bool(train) != bool(val) and others:
            if is_class:
                return self._in(everything), []
            if train and rule.validates:
                raise SafedistError(
                    f"data.root: {self._inventory.root} has labelled images in {some(train)}, and in {some(others)}, "
                    f"which is not the name of a split. Set {rule.keys[1]}={others[0] or 'NAME'} if those validate, "
                    f"{rule.keys[0]}=train to leave them out, or {rule.keys[0]}={EVERYTHING} to split all at random."
                )
        if not taken:
            self._refuse_only_tests(rule)
        train = train or others
        if not train:
            raise SafedistError(
                f"data.root: {self._inventory.root} has labelled images only in {some(everything)}, and those are held "
                f"out. Add a training split, or name one with {rule.keys[0]}."
            )
        notes.split = f"{some(train, 3)} for training, {some(val, 3)} for validation"
        notes.leave_out("test images", self._in(unused))
        notes.leave_out(
            "images in neither split", self._in(set(others) - set(train)), warn=not (rule.train or rule.val)
        )
        return self._in(train), self._in(val)

    def _refuse_only_tests(self, rule: SplitRule) -> None:
        if all("test" in folder.lower().split("/") for folder in self._kinds):
            raise SafedistError(
                f"data.root: every labelled image under {self._inventory.root} is in a test split, which never trains. "
                f"Add a training split, or set {rule.keys[0]}={EVERYTHING} to hold out a share of these."
            )


def training_only(
    inventory: Inventory, train: list[T], val: list[T], image_of: Callable[[T], Path], overlap: Overlap, is_named: bool
) -> list[T]:
    """The training samples whose pictures do not validate. `is_named` says that a setting chose those that do."""
    inventory.notes.may_overlap = overlap == "train"
    shared = _in_both(list(map(image_of, train)), list(map(image_of, val)), not inventory.notes.held_out)
    if not shared:
        return train
    kept = [sample for sample in train if image_of(sample) not in shared]
    # Naming the training split for validation asks for the scores on it.
    if overlap == "train" or (is_named and not kept):
        warn(f"these validation images also train, which flatters the scores ({len(shared):,}): {some(shared)}.")
        return train
    if not kept:
        raise SafedistError(
            f"data.root: every training image under {inventory.root} also validates ({inventory.notes.split}). "
            "Give the two splits different images, or set data.overlap=train to score the images that trained."
        )
    inventory.notes.leave_out("training images that also validate", shared)
    return kept


def _in_both(train: list[Path], val: list[Path], copies: bool) -> dict[Path, None]:
    """The training images that validate, and with `copies` those of which a copy of the same name does."""
    validating, names = set(val), {path.name for path in val}
    suspects = [path for path in train if path.name in names]
    twins, wanted = defaultdict(list), {path.name for path in suspects}
    for path in val:
        if copies and path.name in wanted and (size := size_of(path)):
            twins[path.name, size].append(path)
    return dict.fromkeys(
        path
        for path in suspects
        if path in validating
        or any(filecmp.cmp(path, twin, shallow=False) for twin in twins.get((path.name, size_of(path)), ()))
    )


def size_of(path: Path) -> int:
    try:
        return os.stat(path).st_size
    except OSError:
        return 0  # Its reader will say what is wrong.


def account_for(inventory: Inventory, used: Iterable[Path], what: str = "images in neither split") -> None:
    """Notes the images that are neither used nor yet noted as left out."""
    seen = set[object](used).union(*inventory.notes.left_out.values())
    inventory.notes.leave_out(what, [image for image in inventory.images if image not in seen])
