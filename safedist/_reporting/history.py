"""A run as its folder tells it, for the report and for `compare`. Nothing here imports torch, or runs a recipe."""

from array import array
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml
from pydantic import BaseModel, FiniteFloat

from safedist._reporting import run_files
from safedist._reporting.charts import Series

_SECTIONS = ("trainer", "data", "model", "optimizer", "scheduler", "metrics", "run")


class Best(NamedTuple):
    score: float
    step: int


class _Manifest(BaseModel):
    step: int = 0
    score: FiniteFloat | None = None
    monitor: str | None = None


class History:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.scores = run_files.read_scores(folder / run_files.SCORES)
        self.info = run_files.read_as(run_files.RunInfo, folder / run_files.INFO)
        self.settings = self.info.settings or recipe_settings(folder)
        self.monitor = self.info.monitor or self.settings.get("run.monitor")
        self.monitor_mode = self.info.monitor_mode or self.settings.get("run.monitor_mode") or "max"
        self.texts: dict[str, list[tuple[int, str]]] = defaultdict(list)
        pairs: dict[str, array[float]] = defaultdict(lambda: array("d"))
        for line, _ in run_files.read_log(folder / run_files.LOG):
            step = line.pop("step")
            for name, value in line.items():
                if isinstance(value, str):
                    self.texts[name].append((step, value))
                else:
                    pairs[name].extend((step, np.nan if value is None else value))
        self.series = {name: Series(*np.array(numbers).reshape(-1, 2).T) for name, numbers in pairs.items()}
        self.steps = int(max((own.steps[-1] for own in self.series.values()), default=0))

    def best(self, key: str, mode: str) -> Best | None:
        """That of the best checkpoint, if it is by this score. Else the best in the log."""
        kept = run_files.read_as(_Manifest, self.folder / "best" / "manifest.json")
        if kept.monitor == key and kept.score is not None:
            return Best(kept.score, kept.step)
        series = self.series.get(f"val/{key}")
        if series is None or np.isnan(series.values).all():
            return None
        place = (np.nanargmin if mode == "min" else np.nanargmax)(series.values)
        return Best(float(series.values[place]), int(series.steps[place]))


class _WithoutAliases(yaml.SafeLoader):
    """A stored recipe has none, and a few lines of them could fill the memory."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise yaml.YAMLError
        return super().compose_node(parent, index)


def recipe_settings(folder: Path) -> dict[str, Any]:
    """The stored recipe by dotted keys, with its references as they are written. Empty for a script's run."""
    with suppress(OSError, ValueError, RecursionError, AttributeError, yaml.YAMLError):
        recipe = yaml.load((folder / run_files.RECIPE).read_bytes(), _WithoutAliases)
        settings = dict(pair for name in _SECTIONS if recipe.get(name) for pair in _flattened(recipe[name], name))
        return {name: value for name, value in settings.items() if not name.startswith("run.trackers")}
    return {}


def _flattened(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flattened(item, f"{name}.{key}")
    else:
        yield name, value
