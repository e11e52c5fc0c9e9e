"""What gathers between two lines of the log. Every rank keeps a journal, and rank 0 writes."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from safedist._data.parts import Part
from safedist._reporting.pictures import as_batch, to_png
from safedist._reporting.reporter import Reporter
from safedist._reporting.run_files import TRACES
from safedist._reporting.speed import Pace, Pacer, causes_of_slowness
from safedist._reporting.tracing import Trace
from safedist._runtime import world
from safedist._runtime.activity import now, phase
from safedist._runtime.communication import gather_objects, on_rank
from safedist._wording import listing
from safedist.config import TrainerConfig
from safedist.errors import SafedistError

# A value from a rank that holds only a placeholder counts just where no other rank has one.
_NEXT_TO_NOTHING = 2.0**-100
_MOST_NAMED_SAMPLES = 64


@dataclass
class _Logged:
    step: int
    total: Any = 0.0
    weight: float = 0.0


class _Exhibit(NamedTuple):
    """What is logged and cannot be averaged: a text, or a batch of pictures."""

    step: int
    value: str | Tensor


class _Mark(NamedTuple):
    numbers: dict[str, _Logged]
    exhibits: dict[str, _Exhibit]


class _RankLog(NamedTuple):
    """What a rank sends for a line."""

    numbers: dict[str, _Logged]
    exhibit_steps: dict[str, int]
    seconds_waited: float
    peak_bytes: int
    pace: Pace | None


class _Losses:
    """Each step's loss is the sum over its updates."""

    def __init__(self) -> None:
        self.latest: float | None = None
        self._step, self._count, self._total, self._largest = -1, 0, 0.0, -math.inf

    def add(self, step: int, loss: float) -> None:
        if step != self._step:
            self._close_step()
        self._step, self.latest = step, (self.latest or 0.0) + loss

    def _close_step(self) -> None:
        if self.latest is not None and math.isfinite(self.latest):
            self._count, self._total = self._count + 1, self._total + self.latest
            self._largest = max(self._largest, self.latest)
        self.latest = None

    def summary(self) -> dict[str, float]:
        values = {} if self.latest is None else {"loss": self.latest}
        self._close_step()
        return values | ({"loss_mean": self._total / self._count, "loss_max": self._largest} if self._count else {})


class Journal:
    def __init__(self) -> None:
        self.reporter: Reporter | None = None
        self._users: dict[str, _Logged] = {}
        self._exhibits: dict[str, _Exhibit] = {}
        self._latest: dict[str, float] = {}
        self._losses = _Losses()
        self._trainer: Any = None
        self._pacer: Pacer | None = None
        self._trace: Trace | None = None
        self._batches: dict[int, tuple[int, int, list[Any]]] = {}
        """The epoch, place and samples of the last two steps, since the news of a skip may come a step late."""
        self._restart_clock()

    def _restart_clock(self) -> None:
        self._since, self._waited, self._samples, self._skipped = time.perf_counter(), 0.0, 0, 0

    @contextmanager
    def opened(self, config: TrainerConfig, step: int, total_steps: int | None, trainer: Any = None) -> Iterator[None]:
        def start() -> None:
            self.reporter = Reporter(config, total_steps, trainer)
            self.reporter.start(step)

        try:
            on_rank("opening the logs", start)
            self._trainer, self._pacer = trainer, trainer and Pacer(trainer.device)
            self._restart_clock()
            yield
        finally:
            self._write_trace()
            reporter, self.reporter, self._trainer, self._pacer, now.observer = self.reporter, None, None, None, None
            if reporter:
                reporter.close()

    def log(self, name: str, value: Any, step: int, samples: int) -> None:
        if not isinstance(name, str) or name in ("step", "epoch"):
            raise SafedistError(f"log cannot use the name {name!r}. Give a text other than 'step' and 'epoch'.")
        value = value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
        if not isinstance(value, Real) and not (isinstance(value, Tensor) and value.numel() == 1):
            self._log_exhibit(name, value, step)
            return
        entry = self._users.get(name)
        if entry is None or entry.step != step:
            entry = self._users[name] = _Logged(step)
        weight = samples or _NEXT_TO_NOTHING
        # A tensor stays on its device until the line is written.
        entry.total = entry.total + weight * (
            value.detach().double().reshape(()) if isinstance(value, Tensor) else float(value)
        )
        entry.weight += weight

    def _log_exhibit(self, name: str, value: Any, step: int) -> None:
        exhibit = str(value) if isinstance(value, str) else as_batch(value)
        if exhibit is None:
            shape = f" of shape {list(value.shape)}" if isinstance(value, Tensor | np.ndarray) else ""
            raise SafedistError(
                f"log({name!r}, ...) needs one number or a picture, or a text, and was given a "
                f"{type(value).__name__}{shape}.\n"
                "Reduce the value first, with .mean() or .sum(). A picture is HxW, CxHxW or NxCxHxW, with 1, 3 or 4 "
                "channels."
            )
        # The first of a step shows the first samples, however the batch is split.
        if len(exhibit) and (name not in self._exhibits or self._exhibits[name].step != step):
            self._exhibits[name] = _Exhibit(step, exhibit)

    def mark(self) -> _Mark:
        return _Mark({name: replace(entry) for name, entry in self._users.items()}, dict(self._exhibits))

    def rewind(self, mark: _Mark) -> None:
        """Forgets what a pass has logged that is taken again."""
        self._users = {name: replace(entry) for name, entry in mark.numbers.items()}
        self._exhibits = dict(mark.exhibits)

    def begin_step(self, step: int) -> None:
        """Comes before the step's data is loaded. `step` is the number of steps that are finished."""
        if self._pacer is None:
            return
        steps = self._trainer.config.profile
        if steps and steps[0] <= step + 1 <= steps[1]:
            self._trace = self._trace or Trace(self._trainer.device)
            self._trace.begin_step(step + 1)
        else:
            self._pacer.begin_step()

    def note_batches(self, step: int, epoch: int, position: int, parts: list[Part]) -> None:
        self._batches.pop(step - 2, None)
        self._batches[step] = epoch, position, [getattr(part.origin, "indices", ()) for part in parts]

    def note_update(
        self, step: int, optimizer: str | None, losses: Mapping[str, float], norm: float | None, skipped: bool
    ) -> None:
        suffix = f"/{optimizer}" if optimizer else ""
        if losses:
            total = sum(losses.values())
            self._losses.add(step, total)
            self._latest[f"loss{suffix}"] = total
            if len(losses) > 1 or "loss" not in losses:
                self._latest |= {f"loss{suffix}/{name}": value for name, value in losses.items()}
        if norm is not None:
            self._latest[f"grad_norm{suffix}"] = norm
        if skipped:
            self._skipped += 1
            self._tell_of_skip(step)

    def _tell_of_skip(self, step: int) -> None:
        if not self.reporter:
            return
        text = f"step {step + 1}: skipped the update, because the loss or its gradient is non-finite"
        if step in self._batches:
            epoch, position, batches = self._batches[step]
            name_of = getattr(getattr(self._trainer.train_loader, "dataset", None), "sample_name", str)
            names = listing((name_of(index) for batch in batches for index in batch), _MOST_NAMED_SAMPLES)
            text += f". It began at batch {position} of epoch {epoch}" + f", and had the samples {names}" * bool(names)
        self.reporter.note(f"skip {step}", text)

    def note_step(self, step: int, epoch: int, samples: int, seconds_waited: float) -> None:
        self._samples += samples
        self._waited += seconds_waited
        if self._trace:
            self._trace.end_step()
            if step == self._trainer.config.profile[1]:
                self._write_trace()
        elif self._pacer:
            self._pacer.end_step(seconds_waited)
        if self.reporter:
            self.reporter.advance(step, epoch, self._losses.latest)

    def _write_trace(self) -> None:
        if trace := self._trace:
            self._trace, folder = None, Path(self._trainer.config.output_dir, TRACES)
            with self.clock_stopped(), phase("writing a trace"):
                trace.write(folder / f"rank-{world.rank()}.json")
            self.say(f"The traces are in {folder}. Open one in Perfetto, or in chrome://tracing.")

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
        numbers = {name: _Logged(entry.step, float(entry.total), entry.weight) for name, entry in self._users.items()}
        pace = self._pacer.take_pace() if self._pacer else None
        own = _RankLog(numbers, self._exhibit_steps(), self._waited, self._peak_bytes(), pace)
        with phase("logging"):
            shares = gather_objects("the logged values", own)
        losses = self._losses.summary()
        values = losses | self._latest | losses | self._speed(rates, shares) | _averaged(shares)
        if self.reporter:
            self.reporter.record(step, epoch, values | {f"val/{key}": score for key, score in (scores or {}).items()})
            if scores is not None:
                self.reporter.evaluated(scores)
            if pace:
                paces, is_compiled = [share.pace or pace for share in shares], self._trainer.config.compile is True
                for cause, text in causes_of_slowness(paces, self._trainer.train_loader, is_compiled):
                    self.reporter.note(cause, text)
        self._send_exhibits(step, [share.exhibit_steps for share in shares])
        self._users, self._latest, self._losses = {}, {}, _Losses()
        self._restart_clock()

    def _peak_bytes(self) -> int:
        has_counter = self._trainer and self._trainer.device.type in ("cuda", "xpu")
        return torch.accelerator.max_memory_allocated(self._trainer.device) if has_counter else 0

    def _speed(self, rates: Mapping[str, float], shares: list[_RankLog]) -> dict[str, float]:
        if not self._samples:
            return {}
        seconds, peak = time.perf_counter() - self._since, max(share.peak_bytes for share in shares)
        return {
            **rates,
            "skipped": self._skipped,
            "samples_per_second": self._samples / seconds,
            "data_wait": min(max(share.seconds_waited for share in shares) / seconds, 1.0),
            **({"memory_gb": peak / 1e9} if peak else {}),
        }

    def write_pictures(self, step: int) -> None:
        """Pictures and texts, between two lines of the log. Every rank calls this."""
        with phase("logging"):
            self._send_exhibits(step, gather_objects("the logged pictures", self._exhibit_steps()))

    def _exhibit_steps(self) -> dict[str, int]:
        return {name: exhibit.step for name, exhibit in self._exhibits.items()}

    def _send_exhibits(self, step: int, offers: list[dict[str, int]]) -> None:
        """Of each name only the newest travels, from the first rank that has it."""
        exhibits, self._exhibits = self._exhibits, {}
        own: dict[str, str | bytes] = {}
        for name, (_, value) in exhibits.items():
            steps = [offer.get(name, -1) for offer in offers]
            if steps.index(max(steps)) == world.rank():
                own[name] = value if isinstance(value, str) else to_png(name, value)
        with phase("logging"):
            everyones = gather_objects("the logged pictures", own) if any(offers) else []
        if self.reporter:
            self.reporter.add_exhibits(step, {name: value for sent in everyones for name, value in sent.items()})
            self.reporter.refresh_report(step)


def _averaged(shares: list[_RankLog]) -> dict[str, float]:
    """The user's numbers, each from the newest step that has it."""
    values = {}
    for name in dict.fromkeys(name for share in shares for name in share.numbers):
        offers = [share.numbers[name] for share in shares if name in share.numbers]
        newest = [entry for entry in offers if entry.step == max(offer.step for offer in offers)]
        values[name] = sum(entry.total for entry in newest) / sum(entry.weight for entry in newest)
    return values
