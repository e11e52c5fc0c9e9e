"""All that a run tells its user: progress, logs, trackers and the report. Only rank 0 has one."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safedist._reporting import run_files
from safedist._reporting.pictures import PictureLog
from safedist._reporting.report import write_report
from safedist._reporting.terminal import Terminal
from safedist._reporting.trackers import Trackers
from safedist._runtime import notices
from safedist.config import TrainerConfig

_MOST_WARNINGS = 200
_SECONDS_BETWEEN_REPORTS = 10.0
# Rewriting the report may take this share of the run's time, and so many seconds more.
_SHARE_FOR_REPORTS, _SPARE_SECONDS = 0.01, 0.5


class Reporter:
    def __init__(self, config: TrainerConfig, total_steps: int | None) -> None:
        assert config.output_dir is not None
        self._config, self._folder = config, Path(config.output_dir)
        self._log = run_files.StepLog(self._folder / run_files.LOG)
        self._terminal = Terminal(total_steps)
        self._trackers = Trackers()
        self._warnings: list[str] = []
        self._has_failed_to_write = False
        self._pictures = PictureLog(self._folder / run_files.PICTURES)
        self._total_steps = total_steps
        self._started, self._seconds_on_reports, self._report_due = time.monotonic(), 0.0, -math.inf

    def start(self, step: int) -> None:
        with self._writing(run_files.LOG):
            self._log.rewind(step)
            if step == 0:
                for name in (run_files.SCORES, run_files.WARNINGS, run_files.SPLIT_CHECK):
                    (self._folder / name).unlink(missing_ok=True)
        with self._writing(run_files.PICTURES):
            self._pictures.rewind(step)
        self._trackers.start(self._config, self._folder, step)
        self._terminal.start(step)

    def advance(self, step: int, epoch: int, loss: float | None) -> None:
        self._terminal.advance(step, epoch, loss)

    def record(self, step: int, epoch: int, values: Mapping[str, float]) -> None:
        with self._writing(run_files.LOG):
            self._log.add(step, epoch, values)
        self._trackers.log(step, values)
        self._terminal.show(step, epoch, values)
        # A job that is killed never closes its reporter.
        self._save_warnings()

    def add_pictures(self, step: int, pngs: Mapping[str, bytes]) -> None:
        self._report_due = -math.inf
        with self._writing(run_files.PICTURES):
            for name, png in pngs.items():
                self._pictures.add(step, name, png)
        self._trackers.log_pictures(step, pngs)

    def refresh_report(self, step: int) -> None:
        """Every few seconds, and after new scores or pictures, as far as the time for it allows."""
        started = time.monotonic()
        allowed = _SPARE_SECONDS + _SHARE_FOR_REPORTS * (started - self._started)
        # After the last step, closing writes it.
        if started >= self._report_due and self._seconds_on_reports < allowed and step != self._total_steps:
            with self._writing(run_files.REPORT):
                write_report(self._folder)
            self._seconds_on_reports += time.monotonic() - started
            self._report_due = time.monotonic() + _SECONDS_BETWEEN_REPORTS

    def evaluated(self, scores: Mapping[str, float]) -> None:
        self._report_due = -math.inf
        with self._writing(run_files.SCORES) as path:
            run_files.write_json(path, run_files.strict(scores))

    def say(self, text: str) -> None:
        self._terminal.say(text)

    def table(self, name: str, table: Mapping[str, Any]) -> None:
        with self._writing(name) as path:
            run_files.write_json(path, table)

    def close(self) -> None:
        self._terminal.close()
        self._trackers.finish()
        self._save_warnings()
        with self._writing(run_files.REPORT):
            write_report(self._folder)

    def _save_warnings(self) -> None:
        while notices.unreported:
            self._warnings.append(notices.unreported.popleft())
        if self._warnings:
            with self._writing(run_files.WARNINGS) as path:
                everything = dict.fromkeys([*run_files.read_warnings(path), *self._warnings])
                run_files.write_json(path, list(everything)[:_MOST_WARNINGS])
                self._warnings.clear()

    @contextmanager
    def _writing(self, name: str) -> Iterator[Path]:
        try:
            yield self._folder / name
        except OSError as error:
            if not self._has_failed_to_write:
                self._has_failed_to_write = True
                notices.warn(
                    f"cannot write {self._folder / name}: {error.strerror or error}. "
                    "The training goes on, but its logs will have a gap until that is mended."
                )
