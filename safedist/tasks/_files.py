"""Finding and reading the folders and text files of a data set."""

import os
import re
import unicodedata
from collections.abc import Collection, Iterable
from pathlib import Path

from safedist import SafedistError
from safedist.tasks._folders.outputs import own_outputs

IMAGE_SUFFIXES = frozenset({".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"})
ARRAY_SUFFIXES = frozenset({".npy", ".npz", ".pfm"})


def data_root(root: str | Path) -> Path:
    folder = Path(root).expanduser()
    if not folder.is_dir():
        raise SafedistError(f"data.root: there is no folder {folder}. Give the folder that holds the data set.")
    return folder


def _is_litter(name: str) -> bool:
    """Whether a file manager or an archiver left this, such as `.DS_Store` or `._name.jpg`."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "lost+found")


def _entries(folder: Path) -> list[tuple[str, bool]]:
    """Each name in the folder besides litter, and whether it is a folder. Sorted, so every machine sees one order."""
    try:
        with os.scandir(folder) as found:
            entries = [(entry.name, _is_folder(entry)) for entry in found if not _is_litter(entry.name)]
    except OSError as error:
        raise SafedistError(f"cannot read the folder {folder}: {error.strerror}.") from None
    return sorted(entries, key=lambda entry: composed(entry[0]))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def composed(name: str) -> str:
    # macOS stores an accent apart from its letter, and other systems together with it.
    return unicodedata.normalize("NFC", name)


def suffix_of(name: str) -> str:
    return name[name.rfind(".") :].lower() if "." in name else ""


def list_folders(folder: Path) -> list[Path]:
    return [folder / name for name, is_folder in _entries(folder) if is_folder]


def list_files(folder: Path, suffixes: Collection[str] = IMAGE_SUFFIXES, *, recursive: bool = False) -> list[Path]:
    """The files with one of the suffixes, in any case, in sorted order."""
    found = []
    for name, is_folder in _entries(folder):
        if not is_folder and suffix_of(name) in suffixes:
            found.append(folder / name)
        elif is_folder and recursive and not _leads_back(folder / name):
            found += list_files(folder / name, suffixes, recursive=True)
    return found


def _leads_back(folder: Path) -> bool:
    """A link to a folder above it would list every file again and again."""
    return folder.is_symlink() and folder.parent.resolve().is_relative_to(folder.resolve())


def less_own_outputs(files: list[Path]) -> list[Path]:
    """A folder with no other pictures, such as one of fused images, is meant as it is."""
    outputs = own_outputs(files)
    others = [path for path in files if path not in outputs] if outputs else files
    return others if any(suffix_of(path.name) in IMAGE_SUFFIXES for path in others) else files


def input_images(inputs: Iterable[str | Path]) -> list[Path]:
    """The images that `predict` was given, with folders opened."""
    images = []
    for path in map(Path, inputs):
        if not path.exists():
            raise SafedistError(f"there is no file or folder {path}. Give images, or folders of images.")
        found = less_own_outputs(list_files(path, recursive=True)) if path.is_dir() else [path]
        if not found:
            raise SafedistError(f"{path} holds no images. Give images, or folders of images.")
        images += found
    return images


def output_stems(images: Iterable[Path]) -> list[str]:
    """A different name for each image's outputs, since `a/1.jpg` and `b/1.png` share a stem."""
    stems: dict[str, None] = {}
    for image in images:
        stem, copy = image.stem, 1
        while stem in stems:
            copy += 1
            stem = f"{image.stem}-{copy}"
        stems[stem] = None
    return list(stems)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise SafedistError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise SafedistError(f"cannot read {path}: {error.strerror}.") from None


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The number and stripped text of each line that is not blank."""
    lines = enumerate(read_text(path).splitlines(), start=1)
    return [(number, line.strip()) for number, line in lines if line.strip()]


def listed_path(root: Path, entry: str) -> Path | None:
    """The file that a list's entry means, or None.

    Published lists keep their maker's prefix, as in `/SegNet/CamVid/train/1.png`, so leading folders of an absolute
    path are dropped until the rest lies under the root.
    """
    entry = entry.strip().strip('"').replace("\\", "/")
    parts = [part for part in entry.split("/") if part]
    places = [(root, "/".join(parts))]
    if re.match(r"/|[A-Za-z]:/", entry):
        places += [(Path(), entry), *((root, "/".join(parts[start:])) for start in range(1, len(parts)))]
    for folder, name in places:
        for spelling in (name, composed(name), unicodedata.normalize("NFD", name)):
            # Path.is_file would raise for a name that is too long.
            if os.path.isfile(folder / spelling):
                return folder / spelling
    return None
