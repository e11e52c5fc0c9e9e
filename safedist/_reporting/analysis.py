"""The files of `eval --out`: a row for each sample, and a page of the errors that a trainer's `analyse` has found."""

import csv
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from safedist._reporting import run_files
from safedist._reporting.charts import MOST_CURVES, Chart, Series, draw, number
from safedist._reporting.pages import grouped, thumbnail, write_page
from safedist._runtime.drafts import draft_of, write_whole

KINDS = ("pictures", "curves", "matrices", "tables")
_MOST_PICTURES, _MOST_CHARTS, _MOST_CLASSES, _MOST_ROWS, _MOST_SCORES, _MOST_CARDS = 24, 24, 32, 200, 1000, 5
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write_files(
    out: Path, name: str, scores: Mapping[str, float], rows: list[dict[str, Any]], found: Mapping[str, Any]
) -> None:
    """`found` has each of `KINDS`."""
    numbers = _plain({"scores": scores} | {kind: found[kind] for kind in KINDS if kind != "pictures"})
    _write_table(
        out / "samples.csv", _plain([{key: row[key] for key in row if not key.startswith("_")} for row in rows])
    )
    write_whole(out / "analysis.json", json.dumps(numbers, allow_nan=False))
    groups = grouped(dict(islice(numbers["scores"].items(), _MOST_SCORES)))
    write_page(
        out / run_files.REPORT,
        "analysis",
        kind="eval",
        name=name,
        facts={key: number(score) for key, score in islice(groups[""].items(), _MOST_CARDS)}
        | {"samples": number(len(rows))},
        score_groups=groups if len(groups[""]) > _MOST_CARDS else groups | {"": {}},
        pictures={
            title: [
                thumbnail(image.copy(), str(caption), enlarge=True) for caption, image in islice(own, _MOST_PICTURES)
            ]
            for title, own in found["pictures"].items()
        },
        charts=[
            chart for title, own in numbers["curves"].items() for chart in islice(_charts(title, own), _MOST_CHARTS)
        ],
        matrices={title: _shaded(own) for title, own in numbers["matrices"].items() if own["rows"]},
        tables={title: _cells(own[:_MOST_ROWS]) for title, own in numbers["tables"].items() if own},
    )


def _plain(value: Any) -> Any:
    """The value in JSON's types, with None for a number that is not finite."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return list(map(_plain, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int) else str(value)


def _columns(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(key for row in rows for key in row))


def _write_table(path: Path, rows: list[dict[str, Any]]) -> None:
    def inert(cell: Any) -> Any:
        # A spreadsheet would run it.
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS) else cell

    columns = _columns(rows)
    with draft_of(path) as draft, draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        csv.writer(file).writerows(map(inert, line) for line in [columns, *(map(row.get, columns) for row in rows)])


def _cells(rows: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    def text(cell: Any) -> str:
        return "" if cell is None else number(cell) if isinstance(cell, int | float) else str(cell)

    return [columns := _columns(rows), *([text(row.get(column)) for column in columns] for row in rows)]


def _charts(title: str, curves: Mapping[str, Any]) -> Iterator[Chart]:
    lines = [(name, Series(*(np.array(axis, float) for axis in line))) for name, line in curves["lines"].items()]
    lines = [(name, Series(*(axis[np.isfinite(line.steps)] for axis in line))) for name, line in lines]
    label = title if curves["y"].lower() in title.lower() else f"{title}: {curves['y']}"
    for start in range(0, len(lines), MOST_CURVES):
        # A gap in a curve, such as a range with no samples, is no fault.
        yield draw(label, dict(lines[start : start + MOST_CURVES]), across=curves["x"])._replace(not_finite=0)


def _shaded(matrix: Mapping[str, Any]) -> dict[str, Any]:
    """Of many classes, those with the most errors."""
    counts, names = np.array(matrix["counts"], float), matrix["columns"]
    totals = counts.sum(1)
    errors = totals - np.pad(counts.diagonal(), (0, len(counts) - min(counts.shape)))
    rows = np.sort(np.argsort(-errors, kind="stable")[:_MOST_CLASSES])
    columns = np.sort(np.argsort(-counts[rows].sum(0), kind="stable")[:_MOST_CLASSES])

    def cell(row: int, column: int) -> tuple[str, float]:
        count = counts[row, column]
        return number(count) if count else "", round(0.75 * math.sqrt(max(count, 0) / max(totals[row], 1e-30)), 2)

    return {
        "row_title": matrix.get("row_title", "truth"),
        "column_title": matrix.get("column_title", "predicted"),
        "columns": [names[column] for column in columns],
        "rows": [(matrix["rows"][row], [cell(row, column) for column in columns]) for row in rows],
        "left_out": len(counts) - len(rows),
    }
