"""Deciding a data set's classes from its settings, its list of names and its label maps."""

from pathlib import Path

from safedist import SafedistError
from safedist.tasks._dense.pairs import Pair
from safedist.tasks._files import read_lines
from safedist.tasks.segmentation import cityscapes
from safedist.tasks.segmentation.labels import IGNORED, MAX_CLASSES, values_in


def find_classes(
    root: Path, pairs: list[Pair], num_classes: int | None, ignore_index: int | None
) -> tuple[list[str], dict[int, int]]:
    """The names of the classes, and the class that each stored value means."""
    if all(map(cityscapes.holds_ids, pairs)):
        if num_classes not in (None, len(cityscapes.CLASS_NAMES)):
            raise SafedistError(f"data.num_classes is {num_classes}, but Cityscapes has 19 classes. Leave it null.")
        return cityscapes.CLASS_NAMES, cityscapes.CLASS_OF_ID

    names = _read_names(root / "classes.txt", num_classes)
    if num_classes is None and names:
        num_classes = len(names)
    labels = [pair.target for pair in pairs]
    # Two classes need a look too, since a black-and-white mask stores class 1 as 255.
    values = values_in(labels) if num_classes in (None, 2) else set()
    if values == {0, 255}:
        return names or ["0", "1"], {0: 0, 255: 1}
    if num_classes is None:
        num_classes = max(values - {ignore_index}, default=0) + 1
    if not 2 <= num_classes <= MAX_CLASSES:
        raise SafedistError(
            f"the number of classes in {root} comes to {num_classes}, but must be from 2 to {MAX_CLASSES:,}. "
            "Number the classes from 0 in the label maps, and check data.num_classes and data.ignore_index."
        )
    classes = {value: value for value in range(num_classes)}
    if ignore_index is not None:
        classes[ignore_index % 2**16] = IGNORED
    return names or [str(value) for value in range(num_classes)], classes


def _read_names(path: Path, num_classes: int | None) -> list[str]:
    names = [name for _, name in read_lines(path)] if path.is_file() else []
    if repeated := [name for name in names if names.count(name) > 1]:
        raise SafedistError(f"{path} lists {repeated[0]!r} twice. Give each class a name of its own.")
    if names and num_classes not in (None, len(names)):
        raise SafedistError(f"{path} names {len(names)} classes, but data.num_classes is {num_classes}. Mend either.")
    return names
