"""Progress on stderr: a bar on a terminal, and plain lines in a log."""

import math
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from safedist._runtime import notices
from safedist._wording import duration, printable

_SECONDS_BETWEEN_FRAMES = 0.2
_MOST_VALUES_IN_A_LINE = 16
_LONGEST_TEXT = 200
_BESIDE_THE_BAR = {"loss_mean": "mean", "loss_max": "max", "grad_norm": "norm", "memory_gb": "GB"}


class Terminal:
    def __init__(self, total_steps: int | None, most_seconds: float = math.inf) -> None:
        self._total_steps, self._most_seconds = total_steps, most_seconds
        self._started, self._beside_the_bar = time.monotonic(), ""
        self._first_end: tuple[int, float] | None = None
        """The first step and when it ended. It holds the checks, and so says nothing of the pace."""
        self._bar: Any = None
        self._latest: tuple[int, int, float | None] = (0, 0, None)
        self._next_frame = 0.0

    def start(self, step: int) -> None:
        self._latest = (step, 0, None)
        if not sys.stderr.isatty():
            return
        from rich import progress
        from rich.console import Console
        from rich.table import Column

        if not (console := Console(stderr=True)).is_interactive:
            return
        # With no thread to redraw it, the bar holds no lock when a loader forks its workers.
        self._bar = progress.Progress(
            progress.MofNCompleteColumn(),
            progress.BarColumn(bar_width=16),
            progress.TextColumn("{task.description}", markup=False),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
            # A narrow terminal cuts this short, and not the bar.
            progress.TextColumn("{task.fields[latest]}", markup=False, table_column=Column(no_wrap=True, ratio=1)),
            expand=True,
            console=console,
            auto_refresh=False,
            redirect_stdout=sys.stdout.isatty(),
        )
        self._bar.add_task("", total=self._total_steps, completed=step, latest="")
        self._bar.start()
        # A job that is killed could not show the cursor again.
        console.show_cursor()

    def advance(self, step: int, epoch: int, loss: float | None) -> None:
        self._first_end = self._first_end or (step, time.monotonic())
        self._latest = (step, epoch, self._latest[2] if loss is None else loss)
        if self._bar and time.monotonic() >= self._next_frame:
            self._draw(self._bar)

    def _draw(self, bar: Any) -> None:
        step, epoch, loss = self._latest
        description = f"epoch {epoch}" + ("" if loss is None else f"  loss {loss:.4g}")
        self._next_frame = time.monotonic() + _SECONDS_BETWEEN_FRAMES
        with suppress(OSError):
            bar.update(
                bar.task_ids[0], completed=step, description=description, latest=self._beside_the_bar, refresh=True
            )

    def show(self, step: int, epoch: int, values: Mapping[str, float]) -> None:
        place = f"step {step}{f'/{self._total_steps}' if self._total_steps else ''}  epoch {epoch}"
        scores = {name: value for name, value in values.items() if name.startswith("val/")}
        others = {name: value for name, value in values.items() if name not in scores and (name != "skipped" or value)}
        if others and not self._bar:
            self.say(f"{place}  {_summary(others)}  {self._times(step)}")
        elif others:
            self._beside_the_bar = _summary(
                {word: values[name] for name, word in _BESIDE_THE_BAR.items() if name in values}
            )
        if scores:
            self.say(f"{place}  {_summary(scores)}")

    def _times(self, step: int) -> str:
        moment = time.monotonic()
        left = self._most_seconds - (moment - self._started)
        if self._total_steps and self._first_end and step > self._first_end[0]:
            pace = (moment - self._first_end[1]) / (step - self._first_end[0])
            left = min(left, pace * (self._total_steps - step))
        return f"{duration(moment - self._started)} taken" + (f", {duration(left)} left" if left < math.inf else "")

    def show_texts(self, step: int, texts: Mapping[str, str]) -> None:
        for name, text in texts.items():
            line = " ".join(f"{name}: {text}".splitlines())
            self.say(f"step {step}  {line[:_LONGEST_TEXT]}{'...' * (len(line) > _LONGEST_TEXT)}")

    def say(self, text: str) -> None:
        if self._bar is None:
            notices.say(text)
            return
        with suppress(OSError):
            self._bar.console.print(printable(text), markup=False, highlight=False, emoji=False, soft_wrap=True)

    def close(self) -> None:
        if bar := self._bar:
            self._bar = None
            self._draw(bar)
            with suppress(OSError):
                bar.stop()


def _summary(values: Mapping[str, float]) -> str:
    # Scores for each class have longer paths than the overall ones, and are the first to go.
    kept = set(sorted(values, key=lambda name: name.count("/"))[:_MOST_VALUES_IN_A_LINE])
    words = [f"{' '.join(name.splitlines())} {_number(value)}" for name, value in values.items() if name in kept]
    return "  ".join(words + [f"and {len(values) - len(kept)} more"] * (len(values) > len(kept)))


def _number(value: float) -> str:
    return f"{value:.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"
