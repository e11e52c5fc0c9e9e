"""One pass over data for evaluation, with each sample counted once."""

import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from itertools import islice
from typing import Any

import torch
from torch import nn

from safedist._data.cutting import cut_out, micro_batch_rows
from safedist._data.feed import Feed
from safedist._data.parts import Part, note_size
from safedist._evaluation.collecting import gather_in_order, in_order, on_cpu
from safedist._evaluation.model_state import batch_statistics_concerns, eval_mode, first_ranks_buffers
from safedist._evaluation.tally import Metrics, Tally, adopt
from safedist._parallel.forward_pass import new_pass
from safedist._run.state import RunState
from safedist._runtime import notices
from safedist._runtime.activity import phase
from safedist._runtime.communication import barrier, gather_numbers, gather_objects
from safedist._runtime.randomness import streams_preserved
from safedist._runtime.signals import Interrupted
from safedist._step.window import autocast
from safedist._wording import by_ranks
from safedist.errors import SafedistError

_SECONDS_BETWEEN_MEETINGS = 1.0
_MOST_BATCHES_BETWEEN_MEETINGS = 64


class Evaluator:
    def __init__(self, state: RunState, metrics: Metrics | None) -> None:
        self.metrics = adopt(metrics, state.device)
        self.feeds: dict[str, Feed] = {}
        self._state = state
        self._warned: set[str] = set()

    def feeds_for(self, loader: Any, name: str, *, keep: bool) -> dict[str, Feed]:
        """By the prefix of their scores. One that is kept lives as long as its loader stays, and so do its workers."""
        if isinstance(loader, Mapping) and not (loader and all(isinstance(key, str) for key in loader)):
            raise SafedistError(f"{name} must map names to loaders, as in {{'day': ..., 'night': ...}}.")
        sets = loader.items() if isinstance(loader, Mapping) else [(None, loader)]
        feeds, state = {}, self._state
        for key, own in sets:
            label = name if key is None else f"{name}[{key!r}]"
            feed = self.feeds.get(label)
            if feed is None or feed.loader is not own:
                with phase(f"opening {label}"):
                    feed = Feed(label, own, state.config.seed, state.device, training=False)
            feeds["" if key is None else f"{key}/"] = feed
        if keep:
            self.feeds.clear()
            self.feeds.update({feed.name: feed for feed in feeds.values()})
        return feeds

    def evaluate(
        self, feeds: dict[str, Feed], eval_step: Callable[[Any], None], is_interrupted: Callable[[], bool]
    ) -> dict[str, float]:
        barrier("evaluate")
        scores: dict[str, float] = {}
        average = self._state.average
        for prefix in ["", "ema/"] if average else [""]:
            for name, feed in feeds.items():
                with self._evaluating(average.in_the_model() if average and prefix else nullcontext()):
                    own = self._score(feed, eval_step, is_interrupted)
                scores |= {f"{prefix}{name}{key}": score for key, score in own.items()}
        return scores

    def collect(self, function: Callable[[Any], Any], loader: Any) -> Any:
        barrier("collect")
        results: list[tuple[int, Any]] = []
        if isinstance(loader, Mapping):
            raise SafedistError("collect takes one loader. Call it for each.")
        (feed,) = self.feeds_for(in_order(loader), "collect's loader", keep=False).values()

        def see(number: int, part: Part) -> None:
            own = self._in_micro_batches(lambda batch: on_cpu(function(batch)), part)
            results.extend((number, result) for result in own)

        with self._evaluating(nullcontext()):
            _Pass(feed, see).run(lambda: False)
            return gather_in_order(results)

    @contextmanager
    def _evaluating(self, weights: AbstractContextManager[None]) -> Iterator[None]:
        state = self._state
        modules = nn.ModuleList(state.program.modules.values())
        with (
            state.running(),
            phase("evaluating"),
            new_pass(mode="evaluation", samples=1, relay=None),
            torch.no_grad(),
            streams_preserved(state.device),
            state.optimizers.in_eval_mode(),
            weights,
            eval_mode(modules),
            first_ranks_buffers(modules, state.device),
        ):
            yield

    def _score(
        self, feed: Feed, eval_step: Callable[[Any], None], is_interrupted: Callable[[], bool]
    ) -> dict[str, float]:
        tally = Tally(self.metrics)

        def see(number: int, part: Part) -> None:
            with tally.watching_batch():
                self._in_micro_batches(eval_step, part)
            tally.note_batch(number, part)

        with tally.counting():
            _Pass(feed, see).run(is_interrupted)
            scores = tally.scores()
        for concern in [*tally.concerns, *batch_statistics_concerns(self._state.model)]:
            if concern not in self._warned:
                self._warned.add(concern)
                notices.warn(concern)
        return scores

    def _in_micro_batches(self, function: Callable[[Any], Any], part: Part) -> list[Any]:
        state, results = self._state, []
        rows = micro_batch_rows(part.samples, state.micro_batch_size.samples)
        for micro_batch in (cut_out(part, own) for own in rows) if len(rows) > 1 else [part]:
            try:
                with state.strategy.forward(), autocast(state.device, state.config.precision):
                    results.append(function(micro_batch.batch))
            except Exception as error:
                note_size(error, micro_batch)
                raise
        return results


class _Pass:
    """The ranks work alone, and meet about once a second to learn of signals and errors."""

    def __init__(self, feed: Feed, see: Callable[[int, Part], None]) -> None:
        self._feed, self._see = feed, see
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
                self._see(self._batches, part)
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
