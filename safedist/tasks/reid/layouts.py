"""Recognising a data set's layout, and listing its training, query and gallery images."""

import filecmp
import random
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from safedist import SafedistError
from safedist.tasks._files import list_files, listed_path, read_lines
from safedist.tasks._folders.inventory import Inventory
from safedist.tasks._folders.notes import brief
from safedist.tasks._folders.splits import Overlap, account_for, training_only
from safedist.tasks.reid.identities import (
    IdentityFrom,
    Naming,
    Seen,
    agree,
    are_cameras,
    clearly_named,
    folders_conflict,
)
from safedist.tasks.reid.parts import Parts, find_parts, split_lists
from safedist.tasks.reid.roles import Names, names_splits

MARKET_FOLDERS = ("bounding_box_train", "query", "bounding_box_test")
VERI_FOLDERS = ("image_train", "image_query", "image_test")
MSMT_LISTS = ("list_train.txt", "list_query.txt", "list_gallery.txt")
JUNK = -1

_IDENTITY_AND_CAMERA = re.compile(r"(-1|\d{1,18})_c(\d{1,9})", re.IGNORECASE)
_MSMT_LINE = re.compile(r'(.+?)[\s,;]+"?(\d{1,18})(?:\.0*)?"?')
_MSMT_CAMERA = re.compile(r"\d+_\d+_(\d{1,9})[_.]")


class Shot(NamedTuple):
    """One image of an identity."""

    path: Path
    identity: int
    camera: int

    @property
    def image(self) -> Path:
        return self.path


class Splits(NamedTuple):
    train: list[Shot]
    query: list[Shot]
    gallery: list[Shot]


def read_splits(
    inventory: Inventory,
    val_share: float,
    split_seed: int,
    names: Names,
    pattern: str | None,
    identity_from: IdentityFrom = None,
    overlap: Overlap = "leave_out",
) -> Splits:
    if not inventory.images:
        raise SafedistError(f"data.root: {inventory.root} holds no images. Give the folder that holds the data set.")
    naming = Naming(pattern, identity_from)
    splits = None if any(names) or pattern else _read_published(inventory, val_share, split_seed, naming)
    if splits is None:
        splits = _numbered(inventory, find_parts(inventory, names, naming), val_share, split_seed)
    scored = splits.query + splits.gallery
    train = training_only(inventory, splits.train, scored, lambda shot: shot.path, overlap, any(names[1:]))
    account_for(inventory, (shot.path for shot in train + scored))
    return splits._replace(train=train)


def _read_published(inventory: Inventory, val_share: float, split_seed: int, naming: Naming) -> Splits | None:
    """The layouts that lie directly in the root, whose numbering of identities and cameras runs depend on."""
    root, notes = inventory.root, inventory.notes
    for names in (MARKET_FOLDERS, VERI_FOLDERS):
        if _has_layout(root, names):
            parts = [list_files(root / name, recursive=True) for name in names]
            if not any(_IDENTITY_AND_CAMERA.match(path.name) for path in parts[0]):
                return None
            notes.layout, notes.split = "identities in the files' names", f"the folders {', '.join(names)}"
            return Splits(
                *(_read_named_images(inventory, root / name, part) for name, part in zip(names, parts, strict=True))
            )
    if (
        _has_layout(root, MSMT_LISTS)
        and any((root / name).is_dir() for name in ("test", "mask_test_v2"))
        and any(_MSMT_CAMERA.match(image.name) for image in inventory.images)
    ):
        notes.layout, notes.split = "lists of images with their identities", f"the lists {', '.join(MSMT_LISTS)}"
        return _read_msmt(root)
    if identities := _read_identity_folders(inventory, naming):
        notes.layout = "a folder for each identity"
        # With a camera of its own, every image counts as a match for the others.
        shots = [
            [Shot(path, identity, camera) for camera, path in enumerate(paths)]
            for identity, paths in enumerate(identities)
        ]
        return _split_by_identity(inventory, shots, val_share, split_seed)
    return None


def _has_layout(root: Path, names: tuple[str, ...]) -> bool:
    present = [name for name in names if (root / name).exists()]
    missing = [name for name in names if name not in present]
    if missing == [names[1]] and not any("query" in path.name.lower() for path in root.iterdir()):
        raise SafedistError(
            f"data.root: {root} has {' and '.join(present)} but no {names[1]}. Add it, or set data.gallery_split="
            f"{names[2]} to draw the queries from that."
        )
    return not missing


def _read_named_images(inventory: Inventory, folder: Path, paths: list[Path]) -> list[Shot]:
    shots = []
    for path in paths:
        name = _IDENTITY_AND_CAMERA.match(path.name)
        if name is None:
            raise SafedistError(
                f"the name of {path} does not start with an identity and a camera, as 0002_c1s1_000451_03.jpg does. "
                "Rename or remove it."
            )
        shots.append(Shot(path, int(name[1]), int(name[2])))
    inventory.notes.leave_out("junk images", [shot.path for shot in shots if shot.identity == JUNK])
    if all(shot.identity == JUNK for shot in shots):
        raise SafedistError(f"{folder} holds no images of an identity. Check that data.root is a whole data set.")
    return [shot for shot in shots if shot.identity != JUNK]


def _read_msmt(root: Path) -> Splits:
    blurred = (root / "mask_train_v2").is_dir()
    train_images, test_images = ("mask_train_v2", "mask_test_v2") if blurred else ("train", "test")
    train, query, gallery = (root / name for name in MSMT_LISTS)
    shots = _read_msmt_list(train, root / train_images)
    # The published training set is both lists: they hold the same identities.
    if (root / "list_val.txt").exists():
        shots += _read_msmt_list(root / "list_val.txt", root / train_images, may_be_empty=True)
    return Splits(shots, _read_msmt_list(query, root / test_images), _read_msmt_list(gallery, root / test_images))


def _read_msmt_list(listing: Path, images: Path, may_be_empty: bool = False) -> list[Shot]:
    shots = []
    for number, line in read_lines(listing):
        where = f"{listing}, line {number}"
        fields = _MSMT_LINE.fullmatch(line)
        if fields is None:
            raise SafedistError(
                f"{where}: {brief(line)!r} is not an image and the number of its identity. Mend the line."
            )
        path = listed_path(images, fields[1])
        if path is None:
            raise SafedistError(f"{where}: there is no image {brief(fields[1])} in {images}. Mend or remove the line.")
        camera = _MSMT_CAMERA.match(path.name)
        if camera is None:
            raise SafedistError(
                f"{where}: {path.name} has no camera as its third number, as 0000_000_01_0303morning_0015_0.jpg has. "
                "Rename the image."
            )
        shots.append(Shot(path, int(fields[2]), int(camera[1])))
    if not shots and not may_be_empty:
        raise SafedistError(f"{listing} lists no images. Give an image and its identity on each line.")
    return shots


def _read_identity_folders(inventory: Inventory, naming: Naming) -> list[list[Path]]:
    """Nothing unless the root holds four or more folders of images, which are not splits or cameras."""
    by_folder = defaultdict(list)
    for image in inventory.images:
        by_folder[inventory.folder_of(image)].append(image)
    by_folder.pop("", None)
    if (
        len(by_folder) < 4
        or any("/" in folder for folder in by_folder)
        or names_splits(by_folder)
        or are_cameras(by_folder)
    ):
        return []
    if split_lists(inventory):
        return []
    images = [image for own in by_folder.values() for image in own]
    is_in_doubt = (named := clearly_named(images)) and not agree(named, [image.parent for image in images])
    if is_in_doubt and naming.believes_names("folders", folders_conflict(inventory, images[0])):
        return []
    return list(by_folder.values())


def _numbered(inventory: Inventory, parts: Parts, val_share: float, seed: int) -> Splits:
    junk = [seen for part in parts for seen in part if seen.identity in (str(JUNK), "junk")]
    inventory.notes.leave_out("junk images", [seen.path for seen in junk])
    labels = {seen.identity or "" for part in parts for seen in part} - {seen.identity for seen in junk}
    numbers = {
        label: number
        for number, label in enumerate(
            sorted(labels, key=lambda label: (not label.isdecimal(), len(label) * label.isdecimal(), label))
        )
    }
    cameras = _cameras(inventory, parts)
    train, query, gallery = (
        [Shot(seen.path, numbers[seen.identity], cameras[seen.path]) for seen in part if seen.identity in numbers]
        for part in parts
    )
    if not gallery:
        identities = by_identity(train)
        if len(identities) < 4:
            raise SafedistError(
                f"data.root: {inventory.root} has no split and shows {len(identities)} identities, but 2 must train "
                "and 2 validate. Give the folder that holds the whole set, with a folder for each identity."
            )
        return _split_by_identity(inventory, identities, val_share, seed)
    return (
        Splits(train, query, gallery)
        if query
        else Splits(train, *_draw_queries(by_identity(gallery), random.Random(seed)))
    )


def _cameras(inventory: Inventory, parts: Parts) -> dict[Path, int]:
    """Where cameras are unknown, each image has its own, and so counts as a match for all but its copies."""
    scored = [*parts.query, *parts.gallery] or parts.train
    every: list[Seen] = [seen for part in parts for seen in part]
    if all(seen.camera for seen in scored) and len({seen.camera for seen in scored}) > 1:
        numbers = {name: number for number, name in enumerate(sorted({seen.camera or "" for seen in every}))}
        return {seen.path: numbers[seen.camera or ""] for seen in every}
    inventory.notes.layout += ", without cameras"
    cameras = {seen.path: number for number, seen in enumerate(every)}
    queries = {(seen.identity, seen.path.name): seen.path for seen in parts.query}
    for seen in parts.gallery:
        if (query := queries.get((seen.identity, seen.path.name))) and filecmp.cmp(query, seen.path, shallow=False):
            cameras[seen.path] = cameras[query]
    return cameras


def by_identity(shots: list[Shot]) -> list[list[Shot]]:
    groups = defaultdict(list)
    for shot in shots:
        groups[shot.identity].append(shot)
    return [groups[identity] for identity in sorted(groups)]


def _split_by_identity(inventory: Inventory, identities: list[list[Shot]], val_share: float, seed: int) -> Splits:
    draw = random.Random(seed)
    count = min(max(round(val_share * len(identities)), 2), len(identities) - 2)
    held_out = set(draw.sample(range(len(identities)), count))
    inventory.notes.held_out = True
    inventory.notes.split = f"no split of its own: {count} of {len(identities)} identities are held out"
    train = [shot for identity, shots in enumerate(identities) if identity not in held_out for shot in shots]
    return Splits(train, *_draw_queries([identities[identity] for identity in sorted(held_out)], draw))


def _draw_queries(identities: list[list[Shot]], draw: random.Random) -> tuple[list[Shot], list[Shot]]:
    """A quarter of each identity's images, and the rest."""
    query: list[Shot] = []
    gallery: list[Shot] = []
    for shots in identities:
        queries = set(draw.sample(shots, (len(shots) + 2) // 4))
        for shot in shots:
            (query if shot in queries else gallery).append(shot)
    return query, gallery
