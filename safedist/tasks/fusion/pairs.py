"""Finding the infrared image that belongs to a visible one, and reading the two."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path

from PIL import Image

from safedist import SafedistError
from safedist.tasks._files import list_files, list_folders
from safedist.tasks._images import image_size, read_rgb

VISIBLE = ("vi", "vis", "visible", "rgb")
INFRARED = ("ir", "infrared", "thermal")
_LAYOUT = "Put each pair under one name in two folders side by side, vi/ and ir/."


def camera_folder(path: Path) -> Path | None:
    """The folder of one camera that holds the image: `ir` for both `ir/train/1.png` and `train/ir/1.png`."""
    return next((folder for folder in path.absolute().parents[:2] if folder.name.lower() in VISIBLE + INFRARED), None)


def is_visible(path: Path) -> bool:
    folder = camera_folder(path)
    return folder is not None and folder.name.lower() in VISIBLE


def find_pairs(images: Iterable[Path], source: str) -> dict[Path, Path]:
    """The infrared image of each visible one, given either or both. Images of neither camera are passed over."""

    @cache
    def other_camera(folder: Path, subfolder: Path) -> dict[str, list[Path]]:
        names = INFRARED if folder.name.lower() in VISIBLE else VISIBLE
        by_stem: dict[str, list[Path]] = {}
        for other in list_folders(folder.parent):
            if other.name.lower() in names and (other / subfolder).is_dir():
                for path in list_files(other / subfolder):
                    by_stem.setdefault(path.stem, []).append(path)
        return by_stem

    pairs = {}
    for image in map(Path.absolute, images):
        if (folder := camera_folder(image)) is None:
            continue
        partners = other_camera(folder, image.parent.relative_to(folder)).get(image.stem, [])
        if not partners:
            missing = "infrared" if is_visible(image) else "visible"
            raise SafedistError(f"{image} has no {missing} image of the same name. {_LAYOUT}")
        if len(partners) > 1:
            raise SafedistError(f"{image} could go with {partners[0]} or {partners[1]}. Remove one of them.")
        visible, infrared = (image, partners[0]) if is_visible(image) else (partners[0], image)
        pairs[visible] = infrared
    if not pairs:
        raise SafedistError(f"{source}: there are no folders of visible and infrared images. {_LAYOUT}")
    for visible, infrared in pairs.items():
        _check_aligned(visible, infrared)
    return pairs


def _check_aligned(visible: Path, infrared: Path) -> None:
    ours, theirs = image_size(visible), image_size(infrared)
    if ours != theirs:
        raise SafedistError(
            f"{visible} is {ours[0]}x{ours[1]}, but {infrared} is {theirs[0]}x{theirs[1]}. "
            "Align the two, so that a pixel shows the same place in both."
        )


def with_infrared(visible: Image.Image, infrared: Path) -> Image.Image:
    """Red, green, blue and infrared as the four bands of one image, so that they are scaled and mirrored as one."""
    # Pillow treats CMYK's bands alike; it would multiply RGBA's by the fourth while resizing.
    return Image.merge("CMYK", [*visible.split(), read_rgb(infrared).convert("L")])
