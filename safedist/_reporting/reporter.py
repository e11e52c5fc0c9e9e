"""All that a run tells its user: progress, logs, trackers and the report. Only rank 0 has one."""

import math
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safedist._reporting import run_files
from safedist._reporting.describing import describe_run
from safedist._reporting.pictures import PictureLog
from safedist._reporting.report import write_report
from safedist._reporting.terminal import Terminal
from safedist._reporting.trackers import Trackers
from safedist._runtime import notices
from safedist.config import TrainerConfig

_MOST_WARNINGS = _MOST_NOTES = 200
# A shorter value is found inside other words by chance.
_SHORTEST_SECRET = 8
_SECONDS_BETWEEN_REPORTS = 10.0
# Rewriting the report may take this share of the run's time, and so many seconds more.
_SHARE_FOR_REPORTS, _SPARE_SECONDS = 0.01, 0.5


class Reporter:
    def __init__(self, config: TrainerConfig, total_steps: int | None, trainer: Any = None) -> None:
        assert config.output_dir is not None
        self._config, self._folder = config, Path(config.output_dir)
        self._log = run_files.StepLog(self._folder / run_files.LOG)
        self._terminal = Terminal(total_steps, float(config.max_time or math.inf))
        self._trackers = Trackers()
        self._info = run_files.RunInfo(**describe_run(config, trainer))
        self._earlier_seconds, self._first_step, self._step, self._epoch = 0.0, 0, 0, 0
        self._said: set[str] = set()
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
        self._first_step = self._step = step
        if step:
            earlier = run_files.read_as(run_files.RunInfo, self._folder / run_files.INFO)
            self._earlier_seconds, self._info.notes, self._info.tracker_ids = (
                earlier.seconds,
                earlier.notes,
                earlier.tracker_ids,
            )
        if self._total_steps is None or step < self._total_steps:
            self._trackers.start(self._config, self._info, step)
            if self._info.tracker_ids:
                self._write_info()
        self._terminal.start(step)

    def advance(self, step: int, epoch: int, loss: float | None) -> None:
        self._step, self._epoch = step, epoch
        self._terminal.advance(step, epoch, loss)

    def record(self, step: int, epoch: int, values: Mapping[str, float]) -> None:
        self._epoch = epoch
        with self._writing(run_files.LOG):
            self._log.add(step, epoch, values)
        self._trackers.log(step, values)
        self._terminal.show(step, epoch, values)
        # A job that is killed never closes its reporter.
        self._save_warnings()

    def add_exhibits(self, step: int, exhibits: Mapping[str, str | bytes]) -> None:
        """Each is a text, or a PNG file."""
        if texts := {name: value for name, value in exhibits.items() if isinstance(value, str)}:
            with self._writing(run_files.LOG):
                self._log.add(step, self._epoch, texts)
            self._trackers.log_texts(step, texts)
            self._terminal.show_texts(step, texts)
        if pngs := {name: value for name, value in exhibits.items() if isinstance(value, bytes)}:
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
            self._write_report()
            self._seconds_on_reports += time.monotonic() - started
            self._report_due = time.monotonic() + _SECONDS_BETWEEN_REPORTS

    def evaluated(self, scores: Mapping[str, float]) -> None:
        self._report_due = -math.inf
        with self._writing(run_files.SCORES) as path:
            run_files.write_json(path, run_files.strict(scores))

    def say(self, text: str) -> None:
        self._terminal.say(text)

    def note(self, topic: str, text: str) -> None:
        """Says it once in a launch, and keeps it for the report."""
        if topic not in self._said:
            self._said.add(topic)
            self.say(text)
            if len(self._info.notes) < _MOST_NOTES:
                self._info.notes[topic] = self._without_secrets(text)

    def table(self, name: str, table: Mapping[str, Any]) -> None:
        with self._writing(name) as path:
            run_files.write_json(path, table)

    def close(self) -> None:
        self._terminal.close()
        self._trackers.finish()
        self._save_warnings()
        self._write_report()

    def _write_info(self) -> None:
        self._info.seconds = round(self._earlier_seconds + time.monotonic() - self._started, 1)
        self.table(run_files.INFO, self._info.model_dump())

    def _write_report(self) -> None:
        # A finished run that is launched again stays as it is.
        if self._step > self._first_step:
            self._write_info()
        with self._writing(run_files.REPORT):
            write_report(self._folder)

    def _save_warnings(self) -> None:
        while notices.unreported:
            self._warnings.append(self._without_secrets(notices.unreported.popleft()))
        if self._warnings:
            with self._writing(run_files.WARNINGS) as path:
                everything = dict.fromkeys([*run_files.read_warnings(path), *self._warnings])
                run_files.write_json(path, list(everything)[:_MOST_WARNINGS])
                self._warnings.clear()

    def _without_secrets(self, text: str) -> str:
        """A message may quote a value that the recipe took from the environment."""
        recipe = ""
        with suppress(OSError):
            recipe = (self._folder / run_files.RECIPE).read_text(encoding="utf-8", errors="replace")
        for name in re.findall(r"\$\{oc\.env:\s*(\w+)", recipe):
            if len(value := os.environ.get(name, "")) >= _SHORTEST_SECRET:
                text = text.replace(value, f"${{oc.env:{name}}}")
        return text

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
