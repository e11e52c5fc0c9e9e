"""Scoring and collecting over a loader, with each sample counted once and the result of one process."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import MappingProxyType
from typing import Any

import torch
from torch import nn

from safedist._data.feed import Feed
from safedist._evaluation.collecting import Collecting, join
from safedist._evaluation.loaders import with_every_sample
from safedist._evaluation.model_state import eval_mode, first_ranks_buffers, without_tf32
from safedist._evaluation.sets import EvaluationSet
from safedist._parallel.forward_pass import new_pass
from safedist._runtime.activity import phase
from safedist._runtime.communication import barrier
from safedist._runtime.notices import warn
from safedist._runtime.randomness import streams_preserved
from safedist._step.micro_batch_size import MicroBatchSize
from safedist._step.program import Program
from safedist.errors import SafedistError


class Evaluator:
    def __init__(
        self,
        program: Program,
        metrics: Any,
        micro_batch_size: MicroBatchSize,
        average: Any,
        running: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._program, self._micro_batch_size = program, micro_batch_size
        self._average, self._running = average, running
        self.metrics: Any = MappingProxyType({})
        if metrics is not None:
            # torchmetrics takes seconds to import, and a trainer that only predicts does not need it.
            from safedist._evaluation.scoring import adopt

            self.metrics = adopt(metrics, program.device)
        self.feeds: dict[str, Feed] = {}
        """Those of the validation sets, by their names in messages."""
        self.describe: Callable[[Any, Any], list[Any]] | None = None
        """It gives an item for each sample, from a batch and what `eval_step` has returned for it."""
        self.descriptions: dict[str, list[Any]] = {}
        """Those items in the data's order, by the prefix of their set's scores."""
        self._kept: dict[str, tuple[Any, EvaluationSet]] = {}
        self._said: set[str] = set()

    def open(self, loader: Any, name: str, *, keep: bool) -> dict[str, EvaluationSet]:
        """Returns each set by the prefix of its scores. One that is kept lasts as long as its loader stays."""
        if isinstance(loader, Mapping) and not (loader and all(isinstance(key, str) for key in loader)):
            raise SafedistError(f"{name} must map names to loaders, as in {{'day': ..., 'night': ...}}.")
        sets, opened = {}, {}
        for key, own in loader.items() if isinstance(loader, Mapping) else [(None, loader)]:
            label = name if key is None else f"{name}[{key!r}]"
            is_open = label in self._kept and self._kept[label][0] is own
            opened[label] = self._kept[label] if is_open else (own, self._open_one(own, label, in_order=False))
            sets["" if key is None else f"{key}/"] = opened[label][1]
        if keep:
            self._kept = opened
            self.feeds.clear()
            self.feeds.update({label: one_set.feed for label, (_, one_set) in opened.items()})
        return sets

    def evaluate(
        self, sets: dict[str, EvaluationSet], eval_step: Callable[[Any], Any], is_interrupted: Callable[[], bool]
    ) -> dict[str, float]:
        from safedist._evaluation.scoring import Scoring

        barrier("evaluate")
        scores: dict[str, float] = {}
        for prefix in ["", "ema/"] if self._average else [""]:
            for name, one_set in sets.items():
                scoring = Scoring(self.metrics, eval_step, None if prefix else self.describe)
                with self._evaluating(self._average.in_the_model() if prefix else nullcontext()), scoring.counting():
                    own, descriptions = one_set.run(scoring, self._micro_batch_size.samples, is_interrupted)
                scores |= {f"{prefix}{name}{key}": score for key, score in own.items()}
                self.descriptions |= {} if descriptions is None else {name: descriptions}
                for idle in (idle for idle in scoring.idle if idle not in self._said):
                    self._said.add(idle)
                    warn(f"eval_step never updated metric {idle!r}, so it has no score.")
        return scores

    def collect(self, function: Callable[[Any], Any], loader: Any) -> Any:
        barrier("collect")
        if isinstance(loader, Mapping):
            raise SafedistError("collect takes one loader. Call it for each.")
        one_set = self._open_one(loader, "collect's loader", in_order=True)
        with self._evaluating(nullcontext()):
            return join(one_set.run(Collecting(function), self._micro_batch_size.samples, lambda: False))

    def _open_one(self, loader: Any, name: str, *, in_order: bool) -> EvaluationSet:
        program, whole = self._program, with_every_sample(loader, name, in_order=in_order)
        with phase(f"opening {name}"):
            return EvaluationSet(
                program, Feed(name, whole, program.config.seed, program.device, training=False), self._said
            )

    @contextmanager
    def _evaluating(self, weights: AbstractContextManager[None]) -> Iterator[None]:
        program = self._program
        modules = nn.ModuleList(program.modules.values())
        with (
            self._running(),
            phase("evaluating"),
            new_pass(mode="evaluation", samples=1, cache=None),
            torch.no_grad(),
            without_tf32() if program.config.precision == "fp32" else nullcontext(),
            streams_preserved(program.device),
            program.optimizers.in_eval_mode(),
            weights,
            eval_mode(modules),
            first_ranks_buffers(modules, program.device),
        ):
            yield
