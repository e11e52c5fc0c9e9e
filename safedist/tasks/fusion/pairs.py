"""Finding the infrared image that belongs to a visible one, and reading the two."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from safedist import SafedistError
from safedist.tasks._files import list_files, list_folders
from safedist.tasks._folders.inventory import Inventory
from safedist.tasks._folders.names import terms
from safedist.tasks._folders.pairing import Pairing, Sides, pair_files, vocabulary
from safedist.tasks._images import as_rgb, image_size, read_raw

CAMERAS = Sides(
    "infrared image",
    ("data.image_files", "data.infrared_files"),
    cameras=vocabulary("vi vis visible visual rgb color colour co optical eo v w"),
    # PreviewData is what FLIR's cameras call the thermal picture.
    targets=vocabulary("ir inf infra infrared thermal therm thermo lwir mwir swir nir tir fir t imgr preview"),
    never=vocabulary("mask label seg segmentation depth fused"),
    second=frozenset(),
)
_CAMERA_WORDS = CAMERAS.cameras | CAMERAS.targets
_LAYOUT = "Put each pair under one name in two folders side by side, vi/ and ir/."


def pair_cameras(inventory: Inventory, sides: Sides, source: str) -> Pairing:
    """A picture that lacks its partner is refused, unless pairs go by time or it belongs to neither camera."""
    pairing = pair_files(inventory, sides, arrays=False)
    if not pairing.pairs:
        raise SafedistError(
            f"{source}: there are no folders of visible and infrared images with the same names. "
            f"{inventory.contents()} {_LAYOUT} {sides.cure()}"
        )
    if not pairing.by_time:
        _refuse_lone(pairing, {path.parent for pair in pairing.pairs.items() for path in pair})
    inventory.notes.leave_out(
        "pictures without a partner", pairing.lone_images + pairing.lone_targets, warn=pairing.by_time
    )
    inventory.notes.leave_out("other pictures", pairing.spare)
    return pairing


def _refuse_lone(pairing: Pairing, folders: set[Path]) -> None:
    for lone, missing in ((pairing.lone_images, "infrared"), (pairing.lone_targets, "visible")):
        for path in lone:
            if path.parent in folders and not CAMERAS.never.intersection(terms(path.stem)):
                raise SafedistError(f"{path} has no {missing} image of the same name. Add that, or remove this.")


def find_pairs(images: Iterable[Path], source: str) -> dict[Path, Path]:
    """The infrared image of each visible one, given either or both. Images of neither camera are passed over."""
    given = dict.fromkeys(map(Path.absolute, images))
    pairs: dict[Path, Path] = {}
    for top, folders in dict.fromkeys(map(_surroundings, dict.fromkeys(image.parent for image in given))):
        pairing = pair_files(
            Inventory(top, [path for folder in folders for path in list_files(folder)]), CAMERAS, arrays=False
        )
        pairs |= {
            visible: infrared for visible, infrared in pairing.pairs.items() if visible in given or infrared in given
        }
    paired = {*pairs, *pairs.values()}
    for image in given:
        if (
            image not in paired
            and (own := _CAMERA_WORDS.intersection(terms("/".join(image.parts[-3:]))))
            and _camera_folder(image.parent)
        ):
            missing = "visible" if own & CAMERAS.targets else "infrared"
            raise SafedistError(f"{image} has no {missing} image of the same name. {_LAYOUT}")
    if not pairs:
        raise SafedistError(f"{source}: there are no folders of visible and infrared images. {_LAYOUT}")
    check_aligned(pairs)
    return pairs


def _camera_folder(folder: Path) -> Path | None:
    """`ir` for both `ir/train` and `train/ir`."""
    return next((one for one in (folder, folder.parent) if _CAMERA_WORDS.intersection(terms(one.name))), None)


def _surroundings(folder: Path) -> tuple[Path, tuple[Path, ...]]:
    """The folders in which the partners of a folder's images may lie, and the folder above them all."""
    camera = _camera_folder(folder) or folder
    if CAMERAS.roles.isdisjoint(terms(camera.name)):
        return folder, (folder,)
    cameras = [other for other in list_folders(camera.parent) if not CAMERAS.roles.isdisjoint(terms(other.name))]
    return camera.parent, tuple(one for other in cameras if (one := other / folder.relative_to(camera)).is_dir())


def check_aligned(pairs: dict[Path, Path]) -> None:
    for visible, infrared in pairs.items():
        ours, theirs = image_size(visible), image_size(infrared)
        if ours != theirs:
            raise SafedistError(
                f"{visible} is {ours[0]}x{ours[1]}, but {infrared} is {theirs[0]}x{theirs[1]}. "
                "Align the two, so that a pixel shows the same place in both."
            )


def read_infrared(path: Path) -> Image.Image:
    return as_infrared(read_raw(path))


def as_infrared(raw: Image.Image) -> Image.Image:
    """8-bit grey. A sensor's raw counts or temperatures fill a narrow band, which is stretched over all the greys."""
    if raw.mode[0] not in "IF":
        return as_rgb(raw).convert("L")
    values = np.nan_to_num(np.asarray(raw, np.float64))
    # A few dead pixels must not set the range.
    low, high = np.percentile(values, (0.1, 99.9))
    if raw.mode != "F" and high - low >= 2**15:
        return as_rgb(raw).convert("L")
    low, high = (low, high) if high > low else (values.min(), values.max())
    return Image.fromarray((255 * (values - low) / ((high - low) or 1)).round().clip(0, 255).astype(np.uint8))


def with_infrared(visible: Image.Image, infrared: Path | Image.Image) -> Image.Image:
    """Red, green, blue and infrared as the four bands of one image, so that they are scaled and mirrored as one."""
    grey = read_infrared(infrared) if isinstance(infrared, Path) else infrared
    # Pillow treats CMYK's bands alike; it would multiply RGBA's by the fourth while resizing.
    return Image.merge("CMYK", [*visible.split(), grey])
