"""The run folder's logs and tables: their names, and how they are written and read."""

import json
import math
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from safedist._runtime.drafts import write_whole

RECIPE = "recipe.yaml"
DATA_RECORD = "data-record.json"
DATA_COMMENT = "# The data as it was read: "
LOG = "metrics.jsonl"
SCORES = "metrics.json"
GRADIENTS = "gradients.json"
SPLIT_CHECK = "split_check.json"
WARNINGS = "warnings.json"
REPORT = "report.html"
INFO = "run.json"
TRACES = "traces"
SAMPLES = "samples"
PICTURES = "logged_pictures"
_MOST_STEPS = 2**53
Model = TypeVar("Model", bound=BaseModel)


class _GradientRow(BaseModel):
    module: str
    parameters: float
    cells: list[str]


class GradientTable(BaseModel):
    terms: list[str] = []
    rows: list[_GradientRow] = []
    findings: list[str] = []
    notes: list[str] = []


class RunInfo(BaseModel):
    """run.json: what was run, and on what."""

    settings: dict[str, Any] = {}
    monitor: str | None = None
    monitor_mode: str | None = None
    data: dict[str, Any] = {}
    machine: dict[str, Any] = {}
    seconds: float = 0.0
    """Of all the launches of the run."""
    notes: dict[str, str] = {}
    """Why it was slow, and which steps it skipped."""
    tracker_ids: dict[str, str] = {}


def write_json(path: Path, value: Any) -> None:
    write_whole(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def read_scores(path: Path) -> dict[str, float | None]:
    return {name: _finite(score) for name, score in _read_json(path, dict).items()}


def read_warnings(path: Path) -> list[str]:
    return [warning for warning in _read_json(path, list) if isinstance(warning, str)]


def read_data_record(run: Path) -> dict[str, Any] | None:
    """What the data said of itself when the run began: in the last line of its recipe, and in a file for long lists."""
    record = _read_json(run / DATA_RECORD, dict)
    with suppress(OSError, ValueError, TypeError):
        record = json.loads((run / RECIPE).read_text(encoding="utf-8").rpartition(DATA_COMMENT)[2]) | record
    return record or None


def read_as(kind: type[Model], path: Path) -> Model:
    try:
        return kind.model_validate(_read_json(path, dict))
    except ValidationError:
        return kind()


def _read_json(path: Path, kind: type) -> Any:
    """The file's dict or list, or an empty one if it is missing or damaged."""
    try:
        value = json.loads(path.read_bytes())
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, ValueError, RecursionError):
        return kind()
    return value if isinstance(value, kind) else kind()


def _finite(value: Any) -> float | None:
    """A value from a file, if it is a number that a float can hold."""
    return value if type(value) in (int, float) and abs(value) <= sys.float_info.max else None


def strict(values: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity."""
    return {name: value if isinstance(value, str) or math.isfinite(value) else None for name, value in values.items()}


def read_log(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Each whole line of the log, with the offset of its end. A value that is no number or text becomes None."""
    if not path.is_file():
        return
    offset = 0
    with path.open("rb") as file:
        for text in file:
            offset += len(text)
            try:
                line = json.loads(text)
            except (ValueError, RecursionError):
                continue
            step = line.get("step") if text.endswith(b"\n") and isinstance(line, dict) else None
            if type(step) is int and 0 <= step < _MOST_STEPS:
                yield {name: value if type(value) is str else _finite(value) for name, value in line.items()}, offset


class StepLog:
    """metrics.jsonl, which holds each step once, also after a resume."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._last: dict[str, Any] = {}
        self._last_start = self._end = 0

    def rewind(self, step: int) -> None:
        """Drops the lines after the step. At step 0 nothing of an earlier run is kept."""
        self._last, self._last_start, self._end = {}, 0, 0
        for line, end in read_log(self._path):
            if line["step"] > step or step == 0:
                break
            self._last, self._last_start, self._end = line, self._end, end
        self._write_at(self._end, b"")

    def add(self, step: int, epoch: int, values: Mapping[str, float | str]) -> None:
        is_repeat = self._last.get("step") == step
        start = self._last_start if is_repeat else self._end
        place = {"step": step, "epoch": epoch}
        line = {**place, **(self._last if is_repeat else {}), **strict(values), **place}
        text = json.dumps(line, allow_nan=False).encode() + b"\n"
        # If the write fails, the next one covers what it left.
        self._last, self._end = {}, start
        self._write_at(start, text)
        self._last, self._last_start, self._end = line, start, start + len(text)

    def _write_at(self, offset: int, text: bytes) -> None:
        with open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(offset)
            file.write(text)
            file.truncate()
