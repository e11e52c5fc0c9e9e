"""Finding the images of each split with their maps: in lists of pairs, or by pairing the files."""

from pathlib import Path
from typing import NamedTuple

from safedist import SafedistError
from safedist.tasks._dense.pairs import Pair, lists_pairs, read_pairs
from safedist.tasks._folders.inventory import UNREAD_SUFFIXES, Inventory, collector_paused
from safedist.tasks._folders.lists import Listing, find_listings, named_listing
from safedist.tasks._folders.names import HELD_OUT, kinds_in
from safedist.tasks._folders.notes import some
from safedist.tasks._folders.pairing import Sides, describe_pairing, pair_files
from safedist.tasks._folders.splits import (
    EVERYTHING,
    Overlap,
    SplitLists,
    SplitRule,
    account_for,
    split_images,
    training_only,
)

TRAIN_LIST, VAL_LIST = "train.txt", "val.txt"


class Pairs(NamedTuple):
    """`train_source` is the list of the training pairs, if they come from one."""

    train: list[Pair]
    val: list[Pair]
    train_source: Path | None = None


def split_rule(
    train_list: str, val_list: str | None, val_share: float, seed: int | None, overlap: Overlap = "leave_out"
) -> SplitRule:
    """The default names stand for the set's own split, whatever that is called."""
    train, val = (None if name == usual else name for name, usual in ((train_list, TRAIN_LIST), (val_list, VAL_LIST)))
    keys = "data.train_list", "data.val_list"
    return SplitRule(train, val, val_share, seed, keys, "segmentation", bool(val_list), overlap)


@collector_paused()
def find_pairs(inventory: Inventory, sides: Sides, rule: SplitRule, target_root: Path | None = None) -> Pairs | None:
    """None if the folder has no maps."""
    # The usual case needs no search, and nothing else in the folder may get in its way.
    named = (rule.train or TRAIN_LIST, rule.val or VAL_LIST)[: 1 + rule.validates]
    plain = [named_listing(inventory, [], name) for name in named]
    if all(found and lists_pairs(found[0]) for found in plain):
        return _from_lists(inventory, sides, rule, target_root, *(found[0] for found in plain))
    lists = SplitLists(inventory, rule)
    folders = set(map(inventory.folder_of, inventory.pictures))
    held_out = lists.of_kind(*HELD_OUT) or any(kinds_in(folder).intersection(HELD_OUT) for folder in folders)
    lists.listings = [listing for listing in lists.listings if lists_pairs(listing)]
    train, val = lists.choose() if rule.train != EVERYTHING else (None, None)
    # A training list alone is split at random only where nothing else is held out.
    is_whole = lists_pairs(val) if val else not rule.validates or not (held_out or rule.val)
    if train and lists_pairs(train) and is_whole:
        return _from_lists(inventory, sides, rule, target_root, train, val)
    if pairs := _from_files(inventory, sides, rule):
        return pairs
    for key, name, listing in zip(rule.keys, (rule.train, rule.val), (train, val), strict=True):
        if name and name != EVERYTHING and lists.listings and listing is None:
            raise SafedistError(f"{key}: there is no list {inventory.root / name}. Name one that is.")
    if len(lists.listings) == 1 and not held_out:
        return _from_lists(inventory, sides, rule, target_root, lists.listings[0])
    return None


def _from_lists(
    inventory: Inventory,
    sides: Sides,
    rule: SplitRule,
    target_root: Path | None,
    train_list: Listing,
    val_list: Listing | None = None,
) -> Pairs:
    notes = inventory.notes
    notes.layout = f"lists of an image and its {sides.noun}"
    train = read_pairs(inventory, train_list, sides, target_root)
    if val_list:
        val = read_pairs(inventory, val_list, sides, target_root)
        notes.split = f"the lists {some(inventory.name_of(one.path) for one in (train_list, val_list))}"
        if not rule.train and "trainval" in train_list.name.lower().replace("_", ""):
            held_out = set(val)
            train = [pair for pair in train if pair not in held_out]
    else:
        train, val = rule.hold_out(train, inventory)
    train = training_only(inventory, train, val, lambda pair: pair.image, rule.overlap, bool(rule.val))
    account_for(inventory, (path for pair in train + val for path in pair), "pictures in neither list")
    return Pairs(train, val, train_list.path)


def _from_files(inventory: Inventory, sides: Sides, rule: SplitRule) -> Pairs | None:
    notes, pairing = inventory.notes, pair_files(inventory, sides)
    if not (targets := pairing.pairs):
        return None
    notes.layout = describe_pairing(inventory, pairing, sides)
    inventory.keep([*targets, *pairing.lone_images], lambda image: [targets[image].stem] if image in targets else [])
    # Either side's folder may hold the split, as where all the images lie together and only the maps are sorted.
    folders: dict[tuple[str, str], str] = {}

    def folder_of(image: Path) -> str:
        both = inventory.folder_of(image), inventory.folder_of(targets[image])
        if both not in folders:
            folders[both] = both[1] if kinds_in(both[1]) - kinds_in(both[0]) and not kinds_in(both[0]) else both[0]
        return folders[both]

    sides_of_split = split_images(inventory, lambda: list(targets), rule, folder_of=folder_of)
    train, val = ([Pair(image, targets[image]) for image in side if image in targets] for side in sides_of_split)
    if not train or (rule.validates and not val):
        raise SafedistError(
            f"data.root: no image of the {'validation' if train else 'training'} split ({notes.split}) has a "
            f"{sides.noun}. Choose other splits with {rule.keys[0]} and {rule.keys[1]}."
        )
    lone = set(pairing.lone_images)
    # Where lists choose the images, the others need no map.
    wanted = [image for side in sides_of_split for image in side if image in lone]
    are_wanted = bool(wanted) or not notes.split.startswith("the lists")
    notes.leave_out(f"images without a {sides.noun}", pairing.lone_images, warn=are_wanted)
    notes.leave_out(f"{sides.noun}s without an image", pairing.lone_targets, warn=True)
    notes.leave_out("other pictures", pairing.spare)
    train = training_only(inventory, train, val, lambda pair: pair.image, rule.overlap, bool(rule.val))
    if len(train) + len(val) != len(targets) or not notes.held_out:
        account_for(inventory, (pair.image for pair in train + val))
    return Pairs(train, val)


def no_pairs(inventory: Inventory, sides: Sides, more: str = "") -> SafedistError:
    unread = inventory.files(*UNREAD_SUFFIXES)
    convert = f" Files such as {unread[0]} are not read: save them as PNG or NumPy files." if unread else ""
    lists = [inventory.name_of(listing.path) for listing in find_listings(inventory) if lists_pairs(listing)]
    choose = (
        f"Choose among {some(lists)} with data.train_list and data.val_list."
        if lists
        else (
            f"Or write train.txt and val.txt, with an image and its {sides.noun} on each line, or name such lists with "
            "data.train_list and data.val_list."
        )
    )
    return SafedistError(
        f"data.root: no image under {inventory.root} has a {sides.noun}{more}. {inventory.contents()}{convert}\n"
        f"{sides.cure()} {choose}"
    )
