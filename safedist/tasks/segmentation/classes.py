"""Deciding a data set's classes from its settings, its table of classes and its label maps."""

from typing import NamedTuple

from safedist import SafedistError
from safedist.tasks._dense.sources import Pairs
from safedist.tasks._folders.class_tables import ClassRow, ClassTable, find_class_table
from safedist.tasks._folders.inventory import Inventory
from safedist.tasks._folders.notes import some, spread
from safedist.tasks.segmentation import cityscapes
from safedist.tasks.segmentation.labels import (
    IGNORED,
    MAX_CLASSES,
    BlackAndWhiteReader,
    ColourReader,
    LabelReader,
    Survey,
    survey,
)

_SAMPLED = 32
_BLACK = (0, 0, 0)
_VOID = ("void", "ignore", "ignored", "unlabeled", "unlabelled", "boundary", "border")


class Classes(NamedTuple):
    names: list[str]
    reader: LabelReader
    kind: str


class _Misfit(SafedistError):
    """The table of classes does not go with the label maps or the settings."""


def find_classes(
    inventory: Inventory,
    pairs: Pairs,
    num_classes: int | None,
    ignore_index: int | None,
    class_file: str | None,
    zero_is_background: bool,
) -> Classes:
    every = pairs.train + pairs.val
    if all(map(cityscapes.holds_ids, every)):
        if num_classes not in (None, len(cityscapes.CLASS_NAMES)):
            raise SafedistError(f"data.num_classes is {num_classes}, but Cityscapes has 19 classes. Leave it null.")
        return Classes(cityscapes.CLASS_NAMES, LabelReader(cityscapes.CLASS_OF_ID), "Cityscapes' ids")

    table, labels = find_class_table(inventory, class_file), [pair.target for pair in every]
    count = num_classes or (len(table.rows) if table else None)
    # Two classes need a look at every map too, since a black-and-white mask stores class 1 as 255.
    found = survey(labels if count in (None, 2) else spread(labels, _SAMPLED))
    if table and found.coloured:
        table = find_class_table(inventory, class_file, colours=True)
    if table:
        try:
            classes = _from_table(table, found, num_classes, ignore_index, zero_is_background)
        except _Misfit as error:
            raise SafedistError(f"{error} Or set data.class_file=null to read the maps without it.") from None
        return classes._replace(kind=f"{classes.kind}, named by {inventory.name_of(table.path)}")
    if num_classes in (None, 2) and (two := _two_classes(found, ["0", "1"])):
        return two
    return _numbered(inventory, found, num_classes, ignore_index)


def _two_classes(found: Survey, names: list[str]) -> Classes | None:
    if found.is_blurred_black_and_white:
        return Classes(names, BlackAndWhiteReader(), "black and white, cut at half")
    if found.coloured and not found.lossy and len(found.colours) == 2 and _BLACK in found.colours:
        return Classes(
            names,
            ColourReader(dict(zip(sorted(found.colours), (0, 1), strict=True)), "the other masks"),
            "black and one colour",
        )
    if not found.errors and len(found.values) == 2 and 0 in found.values:
        white = max(found.values)
        if white == 255 or (white >= 32 and not found.has_palette):
            return Classes(names, LabelReader({0: 0, white: 1}), f"the values 0 and {white}")
    return None


def _numbered(inventory: Inventory, found: Survey, num_classes: int | None, ignore_index: int | None) -> Classes:
    if found.errors:
        raise found.errors[0]
    if num_classes is None:
        values = sorted(found.values.keys() - {None if ignore_index is None else ignore_index % 2**16})
        num_classes = max(values, default=0) + 1
        if num_classes > max(32, 10 * len(values)) and not found.has_palette:
            raise SafedistError(
                f"the label maps under {inventory.root} hold the values {some(sorted(found.values), 12)}, which look "
                "like shades of grey and not like class numbers. List each class as `value name` in classes.txt, or "
                f"set data.num_classes={num_classes} if they are class numbers."
            )
    if not 2 <= num_classes <= MAX_CLASSES:
        raise SafedistError(
            f"the number of classes in {inventory.root} comes to {num_classes}, but must be from 2 to {MAX_CLASSES:,}. "
            "Number the classes from 0 in the label maps, and check data.num_classes and data.ignore_index."
        )
    return _in_order([str(value) for value in range(num_classes)], ignore_index)


def _in_order(names: list[str], ignore_index: int | None) -> Classes:
    classes = {value: value for value in range(len(names))}
    if ignore_index is not None:
        classes[ignore_index % 2**16] = IGNORED
    return Classes(names, LabelReader(classes), "class numbers")


def _from_table(
    table: ClassTable, found: Survey, num_classes: int | None, ignore_index: int | None, zero_is_background: bool
) -> Classes:
    rows = [row for row in table.rows if not row.is_ignored]
    if _is_in_colours(table, found):
        classes = _from_colours(table, found, ignore_index)
    elif (
        len(rows) <= 2
        and (len(rows) == 2 or not rows[0].is_background)
        and (two := _two_classes(found, _with_background(rows)))
    ):
        classes = two
    elif found.errors:
        raise found.errors[0]
    elif rows and all(row.value is not None for row in rows):
        classes = _from_values(table, found, ignore_index)
    else:
        classes = _from_names(table, rows, found, ignore_index, zero_is_background)
    if num_classes not in (None, len(classes.names)):
        raise _Misfit(
            f"{table.path} names {len(classes.names)} classes, but data.num_classes is {num_classes}. Mend either."
        )
    if len(classes.names) < 2:
        raise _Misfit(f"{table.path} names fewer than two classes. Add the others, and the background.")
    return classes


def _with_background(rows: list[ClassRow]) -> list[str]:
    ordered = sorted(rows, key=lambda row: (not row.is_background, row.value or 0))
    return ["background"] * (len(rows) == 1) + [row.name for row in ordered]


def _is_in_colours(table: ClassTable, found: Survey) -> bool:
    """A palette's indices need not be in the table's order, so its colours count where the table has them all."""
    known = {row.colour for row in table.rows}
    if None in known or found.lossy:
        return False
    return bool(found.coloured) or (len(found.colours) > 1 and found.colours <= known)


def _from_colours(table: ClassTable, found: Survey, ignore_index: int | None) -> Classes:
    rows = table.rows
    if _BLACK in found.colours and all(row.colour != _BLACK and not row.is_background for row in rows):
        rows = [ClassRow("background", colour=_BLACK), *rows]
    kept = [row for row in rows if not row.is_ignored and not _marks_unlabelled(row, ignore_index)]
    classes = {row.colour: IGNORED for row in rows if row.colour}
    for label, row in enumerate(kept):
        if row.colour is None or classes[row.colour] != IGNORED:
            raise _Misfit(f"{table.path} gives two classes the colour {row.colour}. Give each its own.")
        classes[row.colour] = IGNORED if label == ignore_index else label
    # The last row may be the one that is ignored, as `void` often is.
    names = [row.name for row in kept[: -1 if ignore_index == len(kept) - 1 else None]]
    return Classes(names, ColourReader(classes, table.path), "colours")


def _marks_unlabelled(row: ClassRow, ignore_index: int | None) -> bool:
    return row.value == ignore_index == 255 and row.name.lower() in _VOID


def _from_values(table: ClassTable, found: Survey, ignore_index: int | None) -> Classes:
    rows = [row for row in table.rows if not row.is_ignored and not _marks_unlabelled(row, ignore_index)]
    names = {row.value or 0: row.name for row in rows}
    if max(names, default=0) >= 2**16:
        raise _Misfit(f"{table.path} has the value {max(names)}. Keep the values below 65,536.")
    ignored = {row.value % 2**16 for row in table.rows if row.value is not None and row not in rows}
    if ignore_index is not None and not (ignore_index == 255 and 255 in names):
        ignored.add(ignore_index % 2**16)
    if 0 not in names and 0 not in ignored:
        # Classes that cover the images leave no background.
        if sum(row.share for row in rows) > 0.8 or any(row.is_background for row in rows) or 0 not in found.values:
            ignored.add(0)
        else:
            raise _Misfit(
                f"the label maps hold the value 0, which {table.path} does not name. Add the row `0 background` to "
                "it, or set data.ignore_index=0 if those pixels are unlabelled."
            )
    if unknown := sorted(found.values.keys() - names.keys() - ignored):
        raise _Misfit(
            f"the label maps hold the value {unknown[0]}, which {table.path} does not name. "
            f"Add it, or set data.ignore_index={unknown[0]} if it marks unlabelled pixels."
        )
    # The last row may be the one that is ignored, as `void` often is.
    values = sorted(names.keys() - ({max(names)} & ignored if names else set()))
    classes = {value: label for label, value in enumerate(values)} | dict.fromkeys(ignored, IGNORED)
    return Classes([names[value] for value in values], LabelReader(classes), "values")


def _from_names(
    table: ClassTable, rows: list[ClassRow], found: Survey, ignore_index: int | None, zero_is_background: bool
) -> Classes:
    names, highest = [row.name for row in rows], max(found.values.keys() - {ignore_index, 2**16 - 1}, default=0)
    lacks_background = not any(row.is_background for row in rows)
    if lacks_background and (zero_is_background or len(names) == 1):
        names, lacks_background = ["background", *names], False
    if highest >= len(names):
        may_count_from_one = lacks_background and highest == len(names)
        raise _Misfit(
            f"the label maps hold the value {highest}, but {table.path} names only the classes 0 to {len(names) - 1}. "
            + "Set data.zero_is_background=true if its names count from 1. " * may_count_from_one
            + f"Set data.ignore_index={highest} if it marks unlabelled pixels, or put each class's value before "
            "its name."
        )
    return _in_order(names, ignore_index)
