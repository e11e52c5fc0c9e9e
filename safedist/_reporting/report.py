"""report.html: one page, with no scripts, built from the run folder's files alone."""

import base64
import io
from array import array
from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, Template
from PIL import Image

from safedist._reporting import charts, run_files
from safedist._reporting.charts import Chart, Series, draw, number
from safedist._reporting.pictures import PictureLog, name_in, spread
from safedist._runtime.drafts import write_whole
from safedist._wording import printable

_MOST_CHARTS = 12
_MOST_CURVES = 8
_MOST_SCORES = 1000
_SPEED = {"samples_per_second": "Samples per second", "data_wait": "Time waiting for data, %"}
_MOST_PICTURES = 12
_MOMENTS_OF_A_PICTURE = 4
_SMALLEST_SIDE = 256
_HALF_PAGE, _WHOLE_PAGE = (550, 550), (1100, 550)


def write_report(folder: Path) -> None:
    series = _read_series(folder / run_files.LOG)
    scores = run_files.read_scores(folder / run_files.SCORES)
    if "data_wait" in series:
        series["data_wait"] = Series(series["data_wait"].steps, series["data_wait"].values * 100)
    validation = {name.removeprefix("val/"): own for name, own in series.items() if name.startswith("val/")}
    training = {name: own for name, own in series.items() if not name.startswith("val/")}
    for name in ("epoch", "skipped", *_SPEED):
        training.pop(name, None)
    page = _template().render(
        name=folder.resolve().name,
        facts=_facts(series),
        warnings=run_files.read_warnings(folder / run_files.WARNINGS),
        score_groups=_grouped(dict(list(scores.items())[:_MOST_SCORES])),
        scores_left_out=max(len(scores) - _MOST_SCORES, 0),
        score_charts=_charts({name: own for name, own in validation.items() if len(own.steps) > 1}),
        training_charts=_charts(training),
        speed_charts=[draw(title, {title: series[name]}) for name, title in _SPEED.items() if name in series],
        skipped_chart=_skipped_chart(series.get("skipped")),
        gradients=run_files.read_gradients(folder / run_files.GRADIENTS),
        logged_pictures=_logged_pictures(folder / run_files.PICTURES),
        pictures=thumbnails(folder / run_files.SAMPLES),
    )
    write_whole(folder / run_files.REPORT, page)


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader("safedist._reporting", ""),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters["number"] = number
    return environment.get_template("report.html.jinja", globals={"frame": charts})


def _read_series(path: Path) -> dict[str, Series]:
    pairs: dict[str, array[float]] = defaultdict(lambda: array("d"))
    for line, _ in run_files.read_log(path):
        step = line.pop("step")
        for name, value in line.items():
            pairs[name].extend((step, np.nan if value is None else value))
    return {name: Series(*np.array(numbers).reshape(-1, 2).T) for name, numbers in pairs.items()}


def _facts(series: Mapping[str, Series]) -> dict[str, str]:
    facts = {"steps": number(max((own.steps[-1] for own in series.values()), default=0))}
    if "loss" in series:
        facts["last loss"] = number(series["loss"].values[-1])
    for name, label in (("samples_per_second", "samples per second"), ("data_wait", "of the time waiting for data")):
        if name in series and len(values := series[name].values[np.isfinite(series[name].values)]):
            middle = float(np.median(values))
            facts[f"{label} (median)"] = f"{middle:.0f}%" if name == "data_wait" else number(middle)
    if "skipped" in series:
        facts["skipped updates"] = number(np.nansum(series["skipped"].values))
    return facts


def _grouped(values: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """`iou/road` and `iou/sky` under `iou`. Names with no slash are under the empty name, which comes first."""
    groups: dict[str, dict[str, Any]] = {"": {}}
    for name, value in values.items():
        group, _, member = name.rpartition("/")
        groups.setdefault(group, {})[member if group else name] = value
    return groups


def _charts(series: Mapping[str, Series]) -> list[Chart]:
    """A chart for each plain name and each small group. Scores for many classes are left to the table."""
    groups = _grouped(series)
    wanted = [(name, {name: own}) for name, own in groups.pop("").items()]
    for group, members in groups.items():
        if len(members) <= _MOST_CURVES:
            wanted.append((f"{group}/…", members))
        elif not all(map(str.isdigit, members)) and (group == "loss" or len(members) <= 2 * _MOST_CURVES):
            wanted += [(f"{group}/{name}", {name: own}) for name, own in members.items()]
    wanted.sort(key=lambda chart: not chart[0].startswith("loss"))
    return [
        draw(title, curves, may_be_logarithmic=title.startswith(("loss", "grad_norm")))
        for title, curves in wanted[:_MOST_CHARTS]
    ]


def _skipped_chart(skipped: Series | None) -> Chart | None:
    if skipped is None or not np.nansum(skipped.values):
        return None
    return draw("Updates skipped so far", {"skipped": Series(skipped.steps, np.nancumsum(skipped.values))})


class Thumbnail(NamedTuple):
    name: str
    uri: str
    width: int
    height: int


def thumbnails(folder: Path) -> list[Thumbnail]:
    files = sorted(path for path in folder.rglob("*") if not path.name.startswith("."))
    # Beside JPEGs, the PNGs are maps of labels or depths, for programs to read.
    pictures = [path for path in files if path.suffix.lower() in (".jpg", ".jpeg")]
    pictures = pictures or [path for path in files if path.suffix.lower() == ".png"]
    return list(
        islice(filter(None, (_thumbnail(path, str(path.relative_to(folder))) for path in pictures)), _MOST_PICTURES)
    )


def _logged_pictures(folder: Path) -> dict[str, list[Thumbnail]]:
    """A few moments of each name, the newest first. Of many names, those that were logged last."""
    rows = {}
    for history in sorted(PictureLog(folder).histories(), key=max, reverse=True)[:_MOST_PICTURES]:
        steps = reversed(spread(list(history), _MOMENTS_OF_A_PICTURE))
        if (name := name_in(history[max(history)])) is not None:
            rows[name] = list(filter(None, (_thumbnail(history[step], f"step {step}", enlarge=True) for step in steps)))
    return dict(sorted(rows.items()))


def _thumbnail(path: Path, caption: str, *, enlarge: bool = False) -> Thumbnail | None:
    stream = io.BytesIO()
    try:
        with Image.open(path) as image:
            if image.mode.startswith(("I", "F")):
                return None
            image.thumbnail(_WHOLE_PAGE if image.width > 2.5 * image.height else _HALF_PAGE)
            factor = max(_SMALLEST_SIDE // max(image.size), 1) if enlarge else 1
            size = factor * image.width, factor * image.height
            image.convert("RGB").resize(size, Image.Resampling.NEAREST).save(stream, "JPEG", quality=82)
    except (OSError, ValueError, Image.DecompressionBombError):
        return None
    uri = f"data:image/jpeg;base64,{base64.b64encode(stream.getvalue()).decode()}"
    return Thumbnail(caption, uri, *size)
