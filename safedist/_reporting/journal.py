"""The numbers and pictures that gather between two lines of the log. Every rank keeps a journal, and rank 0 writes."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from safedist._reporting.pictures import as_batch, to_png
from safedist._reporting.reporter import Reporter
from safedist._runtime import world
from safedist._runtime.activity import phase
from safedist._runtime.communication import gather_objects, on_rank
from safedist.config import TrainerConfig
from safedist.errors import SafedistError

# A value from a rank that holds only a placeholder counts just where no other rank has one.
_NEXT_TO_NOTHING = 2.0**-100


@dataclass
class _Entry:
    step: int
    total: Any = 0.0
    weight: float = 0.0


class _Picture(NamedTuple):
    step: int
    batch: Tensor


class _Mark(NamedTuple):
    numbers: dict[str, _Entry]
    pictures: dict[str, _Picture]


class Journal:
    def __init__(self) -> None:
        self.reporter: Reporter | None = None
        self._users: dict[str, _Entry] = {}
        self._pictures: dict[str, _Picture] = {}
        self._latest: dict[str, Any] = {}
        self._loss: float | None = None
        self._restart_clock()

    def _restart_clock(self) -> None:
        self._since, self._waited, self._samples, self._skipped = time.perf_counter(), 0.0, 0, 0

    @contextmanager
    def opened(self, config: TrainerConfig, step: int, total_steps: int | None) -> Iterator[None]:
        def start() -> None:
            self.reporter = Reporter(config, total_steps)
            self.reporter.start(step)

        try:
            on_rank("opening the logs", start)
            self._restart_clock()
            yield
        finally:
            reporter, self.reporter = self.reporter, None
            if reporter:
                reporter.close()

    def log(self, name: str, value: Any, step: int, samples: int) -> None:
        if not isinstance(name, str) or name in ("step", "epoch"):
            raise SafedistError(f"log cannot use the name {name!r}. Give a text other than 'step' and 'epoch'.")
        value = value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
        if not isinstance(value, Real) and not (isinstance(value, Tensor) and value.numel() == 1):
            self._log_picture(name, value, step)
            return
        entry = self._users.get(name)
        if entry is None or entry.step != step:
            entry = self._users[name] = _Entry(step)
        weight = samples or _NEXT_TO_NOTHING
        # A tensor stays on its device until the line is written.
        entry.total = entry.total + weight * (
            value.detach().double().reshape(()) if isinstance(value, Tensor) else float(value)
        )
        entry.weight += weight

    def _log_picture(self, name: str, value: Any, step: int) -> None:
        batch = as_batch(value)
        if batch is None:
            shape = f" of shape {list(value.shape)}" if isinstance(value, Tensor | np.ndarray) else ""
            raise SafedistError(
                f"log({name!r}, ...) needs one number or a picture, and was given a {type(value).__name__}{shape}.\n"
                "Reduce the value first, with .mean() or .sum(). A picture is HxW, CxHxW or NxCxHxW, with 1, 3 or 4 "
                "channels."
            )
        # The first of a step shows the first samples, however the batch is split.
        if len(batch) and (name not in self._pictures or self._pictures[name].step != step):
            self._pictures[name] = _Picture(step, batch)

    def mark(self) -> _Mark:
        return _Mark({name: replace(entry) for name, entry in self._users.items()}, dict(self._pictures))

    def rewind(self, mark: _Mark) -> None:
        """Forgets what a pass has logged that is taken again."""
        self._users = {name: replace(entry) for name, entry in mark.numbers.items()}
        self._pictures = dict(mark.pictures)

    def note_update(
        self, step: int, optimizer: str | None, losses: Mapping[str, float], norm: Tensor | None, skipped: bool
    ) -> None:
        suffix = f"/{optimizer}" if optimizer else ""
        if losses:
            self._loss = (self._loss or 0.0) + sum(losses.values())
            self._latest |= {f"loss{suffix}": sum(losses.values()), "loss": self._loss}
            self._latest |= {
                f"loss{suffix}/{name}": value for name, value in losses.items() if list(losses) != ["loss"]
            }
        if norm is not None:
            self._latest[f"grad_norm{suffix}"] = norm
        if skipped and not self._skipped:
            self.say(f"step {step + 1}: skipped the update, because the loss or its gradient is non-finite")
        self._skipped += skipped

    def note_step(self, step: int, epoch: int, samples: int, seconds_waited: float) -> None:
        self._samples += samples
        self._waited += seconds_waited
        if self.reporter:
            self.reporter.advance(step, epoch, self._loss)
        self._loss = None

    @contextmanager
    def clock_stopped(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._since += time.perf_counter() - started

    def say(self, text: str) -> None:
        if self.reporter:
            self.reporter.say(text)

    def write_line(self, step: int, epoch: int, rates: Mapping[str, float], scores: Mapping[str, float] | None) -> None:
        """Every rank calls this."""
        own = {name: _Entry(entry.step, float(entry.total), entry.weight) for name, entry in self._users.items()}
        with phase("logging"):
            everyone = gather_objects("the logged values", (own, self._waited, self._picture_steps()))
        values = {name: float(value) for name, value in self._latest.items()}
        if self._samples:
            seconds = time.perf_counter() - self._since
            wait = min(max(waited for _, waited, _ in everyone) / seconds, 1.0)
            values |= {
                **rates,
                "skipped": self._skipped,
                "samples_per_second": self._samples / seconds,
                "data_wait": wait,
            }
        for name in dict.fromkeys(name for entries, *_ in everyone for name in entries):
            offers = [entries[name] for entries, *_ in everyone if name in entries]
            newest = [entry for entry in offers if entry.step == max(offer.step for offer in offers)]
            values[name] = sum(entry.total for entry in newest) / sum(entry.weight for entry in newest)
        if self.reporter:
            self.reporter.record(step, epoch, values | {f"val/{key}": score for key, score in (scores or {}).items()})
            if scores is not None:
                self.reporter.evaluated(scores)
        self._send_pictures(step, [steps for *_, steps in everyone])
        if self.reporter:
            self.reporter.refresh_report(step)
        self._users, self._latest = {}, {}
        self._restart_clock()

    def write_pictures(self, step: int) -> None:
        """Between two lines of the log. Every rank calls this."""
        with phase("logging"):
            self._send_pictures(step, gather_objects("the logged pictures", self._picture_steps()))
        if self.reporter:
            self.reporter.refresh_report(step)

    def _picture_steps(self) -> dict[str, int]:
        return {name: picture.step for name, picture in self._pictures.items()}

    def _send_pictures(self, step: int, offers: list[dict[str, int]]) -> None:
        """Of each name only the newest travels, from the first rank that has it."""
        pictures, self._pictures = self._pictures, {}
        if not any(offers):
            return
        own = {}
        for name, picture in pictures.items():
            steps = [offer.get(name, -1) for offer in offers]
            if steps.index(max(steps)) == world.rank():
                own[name] = to_png(name, picture.batch)
        with phase("logging"):
            everyones = gather_objects("the logged pictures", own)
        if self.reporter:
            self.reporter.add_pictures(step, {name: png for sent in everyones for name, png in sent.items()})
