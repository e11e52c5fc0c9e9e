"""`safedist compare`: the settings in which runs differ, their best and last scores, and their curves together."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from safedist._reporting import run_files
from safedist._reporting.charts import MOST_CURVES, NO_POINTS, Chart, draw, number
from safedist._reporting.history import History
from safedist._reporting.pages import as_written, write_page
from safedist._runtime.drafts import writing_to
from safedist._wording import duration, listing, printable, table
from safedist.errors import SafedistError

_MOST_SCORES = 12
_ALWAYS_DIFFERENT = ("output_dir", "run.output_dir")
_ABSENT = "-"


class RunTable:
    def __init__(self, folders: Sequence[Path]) -> None:
        for folder in folders:
            if not (folder / run_files.LOG).is_file():
                raise SafedistError(f"{folder} is not the folder of a run: it has no {run_files.LOG}.")
        names = [folder.resolve().name for folder in folders]
        labels = names if len(set(names)) == len(names) else list(map(str, folders))
        self._runs = {label: History(folder) for label, folder in zip(labels, folders, strict=True)}
        first, *others = self._runs.values()
        shared = [key for key in first.scores if all(key in run.scores for run in others)]
        self._monitors = {str(run.monitor): run.monitor_mode for run in self._runs.values() if run.monitor}
        # Scores for each class have longer paths than the overall ones.
        depth = min((key.count("/") for key in shared), default=0)
        overall = [key for key in shared if key.count("/") == depth or key in self._monitors]
        self._scores = sorted(overall, key=lambda key: key not in self._monitors)[:_MOST_SCORES]

    def rows(self) -> list[list[str]]:
        """A row for each run, under a heading. Where that would be the wider table, a column for each."""
        rows = [["run", *self._runs], *self._settings(), *self._results()]
        return rows if len(rows) > len(self._runs) else [list(row) for row in zip(*rows, strict=True)]

    def _settings(self) -> Iterator[list[str]]:
        runs = self._runs.values()
        # A folder that knows nothing of its settings differs in none.
        known = [run.settings for run in runs if run.settings]
        for name in dict.fromkeys(name for settings in known for name in settings):
            if name not in _ALWAYS_DIFFERENT and any(own.get(name) != known[0].get(name) for own in known):
                yield [name, *(as_written(run.settings[name]) if name in run.settings else _ABSENT for run in runs)]

    def _results(self) -> Iterator[list[str]]:
        runs = self._runs.values()
        yield ["steps", *(str(run.steps) for run in runs)]
        yield ["duration", *(duration(run.info.seconds) if run.info.seconds else _ABSENT for run in runs)]
        for key, mode in self._monitors.items():
            bests = [run.best(key, run.monitor_mode if run.monitor == key else mode) for run in runs]
            yield [f"best {key}", *(f"{number(best.score)} at step {best.step}" if best else _ABSENT for best in bests)]
        for key in self._scores or self._monitors:
            yield [f"last {key}", *(number(run.scores[key]) if key in run.scores else _ABSENT for run in runs)]

    def remarks(self) -> Iterator[str]:
        if not self._scores:
            own = (f"{label} has {listing(run.scores, 3) or 'none'}" for label, run in self._runs.items())
            yield f"These runs share no score: {'; '.join(own)}."
        if unmonitored := [label for label, run in self._runs.items() if not run.monitor]:
            yield f"No monitor was set for {listing(unmonitored)}, so no best checkpoint was kept."

    def __str__(self) -> str:
        rows = [[" ".join(printable(cell).split()) for cell in row] for row in self.rows()]
        return "\n".join([*table(rows), *map(printable, self.remarks())])

    def write(self, path: Path) -> None:
        sections = {
            "Scores": [chart for key in self._scores for chart in self._charts(key, f"val/{key}")],
            "Training": [
                chart for key in ("loss", "grad_norm", "lr", "samples_per_second") for chart in self._charts(key, key)
            ],
        }
        with writing_to(path, "--out"):
            path.parent.mkdir(parents=True, exist_ok=True)
            name, remarks = listing(self._runs, 4), list(self.remarks())
            write_page(
                path, "comparison", kind="compare", name=name, rows=self.rows(), remarks=remarks, sections=sections
            )

    def _charts(self, title: str, key: str) -> Iterator[Chart]:
        """As many as it takes to give each run a colour of its own."""
        runs = list(self._runs.items())
        for start in range(0, len(runs), MOST_CURVES):
            own = runs[start : start + MOST_CURVES]
            if any(key in run.series for _, run in own):
                series = {label: run.series.get(key, NO_POINTS) for label, run in own}
                yield draw(title, series, may_be_logarithmic=key in ("loss", "grad_norm"))
