"""Cutting the lines of a table into cells, with one separator for the whole file."""

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path

from safedist import SafedistError

Lines = list[tuple[int, str]]
# What spreadsheets, R, pandas and databases write where a value is missing.
_EMPTY_MARKERS = frozenset(
    {"#N/A", "#NA", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NULL!", "#NUM!", "N/A", "n/a", "NA", "<NA>"}
    | {"NaN", "nan", "NULL", "null", "\\N"}
)


def separator_of(lines: Sequence[str]) -> str:
    """The mark that cuts the most of a file's first lines, and of those into the most cells; or else a space."""

    def fit(mark: str) -> tuple[int, int]:
        widths = [width for line in lines if (width := len(cells(line, mark))) > 1]
        # Up to two lines may be a title.
        is_usual = len(widths) >= max(min(len(lines) - 2, len(lines) / 2), 1)
        return (len(widths), sum(widths)) if is_usual else (0, 0)

    best = max("\t;,", key=fit)
    return best if fit(best) > (0, 0) else " "


def cells(line: str, separator: str) -> list[str]:
    if separator == " ":
        line = line.replace("\t", " ")
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    except csv.Error:
        return [line]


def filled(cell: str) -> str:
    """The cell, or nothing if it holds a marker of a missing value."""
    return "" if cell in _EMPTY_MARKERS else cell


def whole_rows(lines: Lines, separator: str, path: Path) -> Iterator[tuple[int, str]]:
    """Joins the lines of each row that has a line break inside a quoted cell."""
    reader, start = csv.reader((line for _, line in lines), delimiter=separator, skipinitialspace=True), 0
    try:
        for _ in reader:
            row = " ".join(line for _, line in lines[start : reader.line_num])
            if reader.line_num > start + 1:
                # A quote that is never closed would swallow every row below it.
                next(csv.reader([row], delimiter=separator, skipinitialspace=True, strict=True))
            yield lines[start][0], row
            start = reader.line_num
    except csv.Error as error:
        raise SafedistError(
            f"{path}, line {lines[start][0]} cannot be read as a row of a table: {error}. "
            "Close its quotes, shorten it, or remove it."
        ) from None
