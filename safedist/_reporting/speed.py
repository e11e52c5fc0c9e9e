"""Why a run is slow: a loader that starves the device, one slow rank, or a host that holds its GPU back."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from statistics import fmean, median
from typing import Any, NamedTuple

import torch

from safedist._runtime.activity import now

# The first steps hold the checks, and the start of the loader's workers.
_WARM_UP = 4
# Odd, so that they do not keep step with a loader's workers.
_EARLY_STRIDE, _EARLY_STEPS, _LATE_STRIDE = 3, 60, 17
_FEWEST_STEPS, _MOST_STEPS, _FEWEST_TIMINGS, _MOST_TIMINGS = 12, 200, 4, 12
_NOTABLE_SHARE = 0.3
# On the CPU, more workers would take their cores from the model.
_NOTABLE_SHARE_WITHOUT_A_GPU = 0.6
# Less than this comes from the system's scheduling, or is not worth a word.
_LEAST_WAIT, _LEAST_LEAD = 0.005, 0.01
_MOST_LAG_OF_AN_IDLE_DEVICE = 0.1


class Timing(NamedTuple):
    """One step of one rank."""

    seconds: float
    work: dict[str, float]
    """The seconds in each phase, without the waits for the device and for other ranks."""
    lags: list[float]
    """At the end of each phase, the seconds of work that the device still had before it."""


class Pace(NamedTuple):
    """A rank's latest steps."""

    waits: list[tuple[float, float]]
    """For each step, its seconds of waiting for data, and all of its seconds."""
    timings: list[Timing]


class _Clock:
    """Times the phases of one step. It learns how far a GPU is behind the host from events, and so never waits."""

    def __init__(self, idle_stream: Any) -> None:
        self._idle_stream, self._events = idle_stream, list[tuple[Any, Any]]()
        self._phases: list[str | None] = ["between the trainer's phases"]
        self._seconds: dict[str | None, float] = defaultdict(float)
        self._since = time.perf_counter()

    def enter(self, name: str | None) -> None:
        self._charge()
        self._phases.append(name)

    def leave(self) -> None:
        self._charge()
        if self._phases.pop() is not None and self._idle_stream:
            passed, queued = (torch.Event(self._idle_stream.device, enable_timing=True) for _ in range(2))
            passed.record(self._idle_stream)
            queued.record()
            self._events.append((passed, queued))

    def _charge(self) -> None:
        moment = time.perf_counter()
        self._seconds[self._phases[-1]] += moment - self._since
        self._since = moment

    def timing(self) -> Timing:
        work = {name: seconds for name, seconds in self._seconds.items() if name is not None}
        has_run = all(event.query() for pair in self._events for event in pair)
        lags = [passed.elapsed_time(queued) / 1000 for passed, queued in self._events] if has_run else []
        return Timing(sum(self._seconds.values()), work, lags)


class Pacer:
    """Keeps this rank's pace. It times the phases of only a few steps, since that costs Python calls."""

    def __init__(self, device: torch.device) -> None:
        self._idle_stream = torch.Stream(device) if device.type == "cuda" else None
        self._waits: deque[tuple[float, float]] = deque(maxlen=_MOST_STEPS)
        self._clocks: deque[_Clock] = deque(maxlen=_MOST_TIMINGS)
        self._steps, self._started = 0, 0.0

    def begin_step(self) -> None:
        self._steps += 1
        stride = _EARLY_STRIDE if self._steps <= _EARLY_STEPS else _LATE_STRIDE
        if self._steps > _WARM_UP and self._steps % stride == 0 and now.observer is None:
            now.observer = _Clock(self._idle_stream)
        self._started = time.perf_counter()

    def end_step(self, seconds_waited: float) -> None:
        if self._steps > _WARM_UP:
            self._waits.append((seconds_waited, time.perf_counter() - self._started))
        if type(now.observer) is _Clock:
            self._clocks.append(now.observer)
            now.observer = None

    def take_pace(self) -> Pace | None:
        """The steps since the last pace, once they are enough to judge. All ranks have one at the same step."""
        if len(self._waits) < _FEWEST_STEPS or len(self._clocks) < _FEWEST_TIMINGS:
            return None
        pace = Pace(list(self._waits), [clock.timing() for clock in self._clocks])
        self._waits.clear()
        self._clocks.clear()
        return pace


def causes_of_slowness(paces: Sequence[Pace], loader: Any, is_compiled: bool) -> Iterator[tuple[str, str]]:
    """A name and a message for each. `paces` has one for each rank."""
    shares = [_starved_share(pace) for pace in paces]
    if slow := _slow_rank(paces):
        yield "rank", slow
    notable = _NOTABLE_SHARE if any(timing.lags for timing in paces[0].timings) else _NOTABLE_SHARE_WITHOUT_A_GPU
    # A loader that is slow on one rank alone is that rank's fault.
    if median(shares) > notable and not (slow and min(shares) < notable):
        workers = getattr(loader, "num_workers", None)
        cure = (
            "Load in workers of a DataLoader" if workers is None else f"Raise the loader's num_workers from {workers}"
        )
        yield (
            "loader",
            f"slow: the loader starves the device, which waits for data {median(shares):.0%} of the time. {cure} "
            "(data.workers in a recipe), or make a sample cheaper: store smaller pictures, on a local disk.",
        )
    elif not slow and all(map(_is_host_bound, paces)):
        cure = "Raise the batch size" if is_compiled else "Set compile=True (run.compile), or raise the batch size"
        yield (
            "host",
            f"slow: the host holds the GPU back, which finishes its work as fast as Python can queue it. {cure}, and "
            "keep .item(), .cpu() and loops over samples out of the loss.",
        )


def _starved_share(pace: Pace) -> float:
    # One long wait, such as the start of an epoch, is no lasting cause.
    waits, seconds = zip(*sorted(pace.waits)[:-1], strict=True)
    # While the device has work left from the last step, waiting for data costs nothing.
    lags = [timing.lags[-1] for timing in pace.timings if timing.lags]
    idle = fmean(waits) - median(lags or [0.0])
    return idle / fmean(seconds) if idle > _LEAST_WAIT else 0.0


def _slow_rank(paces: Sequence[Pace]) -> str | None:
    if len(paces) == 1:
        return None
    work = [[sum(timing.work.values()) for timing in pace.timings] for pace in paces]
    rank = max(range(len(paces)), key=lambda own: median(work[own]))
    others = [own for own in range(len(paces)) if own != rank]
    leads = [seconds - median(work[other][step] for other in others) for step, seconds in enumerate(work[rank])]
    step_seconds = median(timing.seconds for timing in paces[rank].timings)
    # It must be behind in nearly every step. Ranks that take turns at being last have only uneven samples.
    if sorted(leads)[len(leads) // 5] < max(_NOTABLE_SHARE * step_seconds, _LEAST_LEAD):
        return None

    def seconds_in(name: str, own: int) -> float:
        return median(timing.work.get(name, 0.0) for timing in paces[own].timings)

    usual = {name: median(seconds_in(name, other) for other in others) for name in paces[rank].timings[-1].work}
    name = max(usual, key=lambda own: seconds_in(own, rank) - usual[own])
    return (
        f"slow: rank {rank} is slower than the others, which wait for it. In a step it spends "
        f"{1000 * seconds_in(name, rank):.0f} ms {name}, and they {1000 * usual[name]:.0f} ms. Look for another job on "
        "its cores, disk or device, for work that only this rank does, and for a batch that divides unevenly."
    )


def _is_host_bound(pace: Pace) -> bool:
    shares = [max(timing.lags) / timing.seconds for timing in pace.timings if timing.lags]
    return bool(shares) and median(shares) < _MOST_LAG_OF_AN_IDLE_DEVICE
