"""Recognising a data set's layout, and listing its training, query and gallery images."""

import random
import re
from pathlib import Path
from typing import NamedTuple

from safedist import SafedistError
from safedist.tasks._files import list_files, list_folders, listed_path, read_lines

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


class Splits(NamedTuple):
    train: list[Shot]
    query: list[Shot]
    gallery: list[Shot]


def read_splits(root: Path, val_share: float, split_seed: int) -> Splits:
    for names in (MARKET_FOLDERS, VERI_FOLDERS):
        if _has_layout(root, names):
            return Splits(*(_read_named_images(root / name) for name in names))
    if _has_layout(root, MSMT_LISTS):
        return _read_msmt(root)
    return _split_by_identity(_read_identity_folders(root), val_share, split_seed)


def _has_layout(root: Path, names: tuple[str, ...]) -> bool:
    present = [name for name in names if (root / name).exists()]
    missing = [name for name in names if name not in present]
    if present and missing:
        raise SafedistError(
            f"data.root: {root} has {' and '.join(present)} but no {' or '.join(missing)}. This layout needs all three."
        )
    return bool(present)


def _read_named_images(folder: Path) -> list[Shot]:
    shots = []
    for path in list_files(folder, recursive=True):
        name = _IDENTITY_AND_CAMERA.match(path.name)
        if name is None:
            raise SafedistError(
                f"the name of {path} does not start with an identity and a camera, as 0002_c1s1_000451_03.jpg does. "
                "Rename or remove it."
            )
        if int(name[1]) != JUNK:
            shots.append(Shot(path, int(name[1]), int(name[2])))
    if not shots:
        raise SafedistError(f"{folder} holds no images of an identity. Check that data.root is a whole data set.")
    return shots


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
            raise SafedistError(f"{where}: {line!r} is not an image and the number of its identity. Mend the line.")
        path = listed_path(images, fields[1])
        if path is None:
            raise SafedistError(f"{where}: there is no image {fields[1]} in {images}. Mend or remove the line.")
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


def _read_identity_folders(root: Path) -> list[list[Path]]:
    identities = []
    for folder in list_folders(root):
        # Without this, train/ and test/ folders would pass for two identities.
        if nested := [inner for inner in list_folders(folder) if list_files(inner, recursive=True)]:
            raise _unknown_layout(root, f"{nested[0]} is too deep for the folder of an identity")
        if images := list_files(folder):
            identities.append(images)
    if len(identities) < 4:
        raise _unknown_layout(root, f"the number of folders with images is {len(identities)}")
    return identities


def _unknown_layout(root: Path, reason: str) -> SafedistError:
    return SafedistError(
        f"data.root: {root} is not a re-identification data set: {reason}. Give the folder that holds one of:\n"
        f"  {', '.join(MARKET_FOLDERS)} (Market-1501)\n"
        f"  {', '.join(VERI_FOLDERS)} (VeRi)\n"
        f"  {', '.join(MSMT_LISTS)} (MSMT17)\n"
        "  a folder of images for each of 4 or more identities"
    )


def _split_by_identity(identities: list[list[Path]], val_share: float, seed: int) -> Splits:
    draw = random.Random(seed)
    count = min(max(round(val_share * len(identities)), 2), len(identities) - 2)
    held_out = set(draw.sample(range(len(identities)), count))
    splits = Splits([], [], [])
    for identity, paths in enumerate(identities):
        # With a camera of its own, every image counts as a match for the others.
        shots = [Shot(path, identity, camera) for camera, path in enumerate(paths)]
        if identity not in held_out:
            splits.train.extend(shots)
            continue
        queries = set(draw.sample(shots, (len(shots) + 2) // 4))
        for shot in shots:
            (splits.query if shot in queries else splits.gallery).append(shot)
    return splits
