"""report.html: one page, with no scripts, built from the run folder's files alone."""

from collections.abc import Mapping
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from safedist._reporting import run_files
from safedist._reporting.charts import MOST_CURVES, Chart, Series, draw, number
from safedist._reporting.history import History
from safedist._reporting.pages import Thumbnail, as_written, grouped, thumbnail, write_page
from safedist._reporting.pictures import PictureLog, name_in, spread
from safedist._wording import duration

_MOST_CHARTS = 12
_MOST_SCORES = 1000
_SPEED = {
    "samples_per_second": "Samples per second",
    "data_wait": "Time waiting for data, %",
    "memory_gb": "Peak memory of a device, GB",
}
_MOST_PICTURES = 12
_MOMENTS = 4
_LONGEST_TEXT = 5000


def write_report(folder: Path) -> None:
    run = History(folder)
    series, scores = run.series, run.scores
    if "data_wait" in series:
        series["data_wait"] = Series(series["data_wait"].steps, series["data_wait"].values * 100)
    validation = {name.removeprefix("val/"): own for name, own in series.items() if name.startswith("val/")}
    validation = dict(sorted(validation.items(), key=lambda item: item[0] != run.monitor))
    about = {"Data": run.info.data, "Settings": run.settings, "Machine and versions": run.info.machine}
    write_page(
        folder / run_files.REPORT,
        "report",
        kind="run",
        name=folder.resolve().name,
        monitor=run.monitor,
        facts=_monitored(run) | _facts(run),
        warnings=run_files.read_warnings(folder / run_files.WARNINGS),
        notes=list(run.info.notes.values()),
        score_groups=grouped(dict(islice(scores.items(), _MOST_SCORES))),
        scores_left_out=max(len(scores) - _MOST_SCORES, 0),
        score_charts=_charts({name: own for name, own in validation.items() if len(own.steps) > 1}),
        training_charts=_training_charts(series),
        speed_charts=[draw(title, {title: series[name]}) for name, title in _SPEED.items() if name in series],
        skipped_chart=_skipped_chart(series.get("skipped")),
        gradients=run_files.read_as(run_files.GradientTable, folder / run_files.GRADIENTS),
        logged_pictures=_logged_pictures(folder / run_files.PICTURES),
        texts={name: _moments_of(own) for name, own in islice(run.texts.items(), _MOST_PICTURES)},
        about={
            title: {name: as_written(value) for name, value in own.items() if value not in (None, [])}
            for title, own in about.items()
        },
        pictures=thumbnails(folder / run_files.SAMPLES),
    )


def _monitored(run: History) -> dict[str, str]:
    if not run.monitor or not (best := run.best(str(run.monitor), run.monitor_mode)):
        return {}
    last = {f"last {run.monitor}": number(run.scores[run.monitor])} if run.monitor in run.scores else {}
    return {f"best {run.monitor}": number(best.score), "best step": number(best.step), **last}


def _facts(run: History) -> dict[str, str]:
    series, facts = run.series, {"steps": number(run.steps)}
    if run.info.seconds:
        facts["duration"] = duration(run.info.seconds)
    if "loss" in series:
        facts["last loss"] = number(series["loss"].values[-1])
    for name, label in (("samples_per_second", "samples per second"), ("data_wait", "of the time waiting for data")):
        if name in series and len(values := series[name].values[np.isfinite(series[name].values)]):
            middle = float(np.median(values))
            facts[f"{label} (median)"] = f"{middle:.0f}%" if name == "data_wait" else number(middle)
    if "skipped" in series:
        facts["skipped updates"] = number(np.nansum(series["skipped"].values))
    return facts


def _training_charts(series: Mapping[str, Series]) -> list[Chart]:
    own = {
        name: one
        for name, one in series.items()
        if not name.startswith("val/") and name not in ("epoch", "skipped", *_SPEED)
    }
    if not {"loss_mean", "loss_max"} <= own.keys():
        return _charts(own)
    own.pop("loss", None)
    between_lines = {"mean": own.pop("loss_mean"), "largest": own.pop("loss_max")}
    return [draw("loss", between_lines, may_be_logarithmic=True), *_charts(own)]


def _moments_of(texts: list[tuple[int, str]]) -> list[tuple[int, str]]:
    return [(step, text[:_LONGEST_TEXT]) for step, text in reversed(texts[-_MOMENTS:])]


def _charts(series: Mapping[str, Series]) -> list[Chart]:
    """A chart for each plain name and each small group. Scores for many classes are left to the table."""
    groups = grouped(series)
    wanted = [(name, {name: own}) for name, own in groups.pop("").items()]
    for group, members in groups.items():
        if len(members) <= MOST_CURVES:
            wanted.append((f"{group}/…", members))
        elif not all(map(str.isdigit, members)) and (group == "loss" or len(members) <= 2 * MOST_CURVES):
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
        steps = reversed(spread(list(history), _MOMENTS))
        if (name := name_in(history[max(history)])) is not None:
            rows[name] = list(filter(None, (_thumbnail(history[step], f"step {step}", enlarge=True) for step in steps)))
    return dict(sorted(rows.items()))


def _thumbnail(path: Path, caption: str, *, enlarge: bool = False) -> Thumbnail | None:
    try:
        with Image.open(path) as image:
            return None if image.mode.startswith(("I", "F")) else thumbnail(image, caption, enlarge=enlarge)
    except (OSError, ValueError, Image.DecompressionBombError):
        return None
