"""One pass over the validation data, with each sample counted once."""

import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import islice
from typing import Any

import torch

from safedist._data.feed import Feed
from safedist._data.parts import Part, note_size
from safedist._evaluation.model_state import batch_statistics_concerns, eval_mode, first_ranks_buffers
from safedist._evaluation.tally import Metrics, Tally, adopt
from safedist._runtime import notices
from safedist._runtime.activity import phase
from safedist._runtime.communication import barrier, gather_numbers, gather_objects
from safedist._runtime.randomness import streams_preserved
from safedist._runtime.signals import Interrupted
from safedist._state import RunState
from safedist._wording import by_ranks
from safedist.errors import SafedistError

_SECONDS_BETWEEN_MEETINGS = 1.0
_MOST_BATCHES_BETWEEN_MEETINGS = 64


class Evaluator:
    def __init__(self, state: RunState, metrics: Metrics | None) -> None:
        self.metrics = adopt(metrics, state.device)
        self._model, self._device, self._seed = state.model, state.device, state.config.seed
        self.feeds: dict[str, Feed] = {}
        self._warned: set[str] = set()

    def feed_for(self, name: str, loader: Any) -> Feed:
        """It lives as long as its loader keeps the name, and with it any persistent workers."""
        if name not in self.feeds or self.feeds[name].loader is not loader:
            with phase(f"opening {name}"):
                self.feeds[name] = Feed(name, loader, self._seed, self._device, training=False)
        return self.feeds[name]

    def run(self, feed: Feed, eval_step: Callable[[Any], None], is_interrupted: Callable[[], bool]) -> dict[str, float]:
        barrier("evaluate")
        with phase("evaluating", mode="evaluation", samples=1), torch.no_grad(), streams_preserved(self._device):
            tally = Tally(self.metrics)
            with tally.counting(), eval_mode(self._model), first_ranks_buffers(self._model, self._device):
                _Pass(feed, eval_step, tally).run(is_interrupted)
                scores = tally.scores()
                concerns = [*tally.concerns, *batch_statistics_concerns(self._model)]
        for concern in concerns:
            if concern not in self._warned:
                self._warned.add(concern)
                notices.warn(concern)
        return scores


class _Pass:
    """The ranks work alone, and meet about once a second to learn of signals and errors."""

    def __init__(self, feed: Feed, eval_step: Callable[[Any], None], tally: Tally) -> None:
        self._feed, self._eval_step, self._tally = feed, eval_step, tally
        self._batches = self._samples = self._digest = 0
        self._reads_own_shard = True

    def run(self, is_interrupted: Callable[[], bool]) -> None:
        stride = 1
        with closing(self._feed.read(0)) as parts:
            while True:
                started, before, problem = time.monotonic(), self._batches, None
                try:
                    self._evaluate(islice(parts, stride), is_interrupted)
                except SafedistError as error:
                    problem = error
                microseconds = int((time.monotonic() - started) * 1e6)
                own = (self._batches - before == stride, is_interrupted(), problem is not None, microseconds)
                goes_on, interrupted, failed, slowest = map(max, zip(*gather_numbers("evaluation", *own), strict=True))
                if failed:
                    texts = gather_objects("an error in evaluation", problem and str(problem))
                    raise problem or SafedistError(next(filter(None, texts)))
                if interrupted:
                    raise Interrupted
                if not goes_on:
                    break
                # Meeting after an agreed number of batches, not by the clock, keeps anyone from waiting a whole batch.
                fitting = int(stride * _SECONDS_BETWEEN_MEETINGS * 1e6 / max(slowest, 1))
                stride = max(min(fitting, _MOST_BATCHES_BETWEEN_MEETINGS), 1)
        self._check_agreement()

    def _evaluate(self, parts: Iterator[Part], is_interrupted: Callable[[], bool]) -> None:
        for part in parts:
            if part.samples:
                try:
                    with self._tally.watching_batch():
                        self._eval_step(part.batch)
                except Exception as error:
                    note_size(error, part)
                    raise
                self._tally.note_batch(self._batches, part)
            self._batches += 1
            self._samples += part.total
            self._digest = zlib.crc32(f"{part.total} {part.digest}".encode(), self._digest)
            self._reads_own_shard &= part.samples == part.total and not part.digest
            if is_interrupted():
                return

    def _check_agreement(self) -> None:
        rows = gather_numbers("the end of evaluation", self._reads_own_shard, self._samples, self._digest)
        shards, samples, digests = zip(*rows, strict=True)
        if not all(shards) and len(set(digests)) > 1:
            counts = "; ".join(f"{count} samples on {ranks}" for ranks, count in by_ranks(samples))
            raise SafedistError(
                f"the ranks read different batches from {self._feed.name} ({counts}), so samples would be missed or "
                "counted twice.\nBuild the same dataset, in the same order, on every rank: safedist splits it. "
                "A stream that splits itself must say shards_itself = True."
            )
