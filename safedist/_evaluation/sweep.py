"""One pass over a loader, in which the ranks work alone and meet about once a second."""

import time
import zlib
from collections.abc import Callable, Iterable
from contextlib import closing
from itertools import islice

from safedist._data.feed import Feed
from safedist._data.parts import Part
from safedist._runtime import world
from safedist._runtime.communication import gather_numbers, gather_objects
from safedist._runtime.signals import Interrupted
from safedist._wording import by_ranks
from safedist.errors import SafedistError

_SECONDS_BETWEEN_MEETINGS = 1.0
_MOST_BATCHES_BETWEEN_MEETINGS = 64


class Sweep:
    """Gives `see` each batch's number and this rank's part of it. All ranks learn of a signal or a SafedistError."""

    def __init__(self, feed: Feed, see: Callable[[int, Part], None], is_interrupted: Callable[[], bool]) -> None:
        self._feed, self._see, self._is_interrupted = feed, see, is_interrupted
        self._batches = self.samples = self._digest = 0
        self._reads_own_shard = True

    def run(self, *, in_turn: bool) -> None:
        # In turn, the ranks work side by side only if each has a batch between two meetings.
        stride = least = world.size() if in_turn else 1
        with closing(self._feed.read(0, in_turn=in_turn)) as parts:
            while True:
                started, before, problem = time.monotonic(), self._batches, None
                try:
                    self._go_through(islice(parts, stride))
                except SafedistError as error:
                    problem = error
                microseconds = int((time.monotonic() - started) * 1e6)
                own = (self._batches - before == stride, self._is_interrupted(), problem is not None, microseconds)
                goes_on, interrupted, failed, slowest = map(max, zip(*gather_numbers("evaluation", *own), strict=True))
                if failed:
                    raise next(filter(None, gather_objects("an error in evaluation", problem)))
                if interrupted:
                    raise Interrupted
                if not goes_on:
                    break
                # Meeting after an agreed number of batches, not by the clock, keeps anyone from waiting a whole batch.
                fitting = int(stride / least * _SECONDS_BETWEEN_MEETINGS * 1e6 / max(slowest, 1))
                stride = least * max(min(fitting, _MOST_BATCHES_BETWEEN_MEETINGS), 1)
        self._check_agreement()

    def _go_through(self, parts: Iterable[Part]) -> None:
        for part in parts:
            self._see(self._batches, part)
            self._batches += 1
            self.samples += part.total
            self._digest = zlib.crc32(f"{part.total} {part.digest}".encode(), self._digest)
            self._reads_own_shard &= part.samples == part.total and not part.digest
            if self._is_interrupted():
                return

    def _check_agreement(self) -> None:
        rows = gather_numbers("the end of evaluation", self._reads_own_shard, self.samples, self._digest)
        shards, samples, digests = zip(*rows, strict=True)
        if not all(shards) and len(set(digests)) > 1:
            counts = "; ".join(f"{count} samples on {ranks}" for ranks, count in by_ranks(samples))
            raise SafedistError(
                f"the ranks read different batches from {self._feed.name} ({counts}), so samples would be missed or "
                "counted twice.\nBuild the same dataset, in the same order, on every rank: safedist splits it. "
                "A stream that splits itself must say shards_itself = True."
            )
