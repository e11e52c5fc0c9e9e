"""One check of one update: which samples it takes, and whether it runs the loss or all of `train_step`."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import Any

from torch import nn

from safedist._checks.passes import Subject, Trial
from safedist._checks.samples import Sampler
from safedist._checks.shared_modules import Outcome, share_out
from safedist._checks.split_check import Comparison, Report
from safedist._checks.steps import Steps
from safedist._checks.together import CannotTellError
from safedist._compat import BatchNorm, buffers_of
from safedist._data.feed import Feed
from safedist._data.parts import Part
from safedist._evaluation.model_state import first_ranks_buffers
from safedist._runtime import world
from safedist._runtime.activity import phase
from safedist._runtime.communication import is_equal_everywhere, tag_of
from safedist._runtime.saved_state import attributes_set
from safedist._step.program import Program
from safedist._step.whole_plan import Rules
from safedist._step.window import Window


class Examiner:
    def __init__(self, program: Program, steps: Steps) -> None:
        self._program, self._steps, self._sampler = program, steps, Sampler(program)

    def take_loader_report(self) -> Report:
        sampler, self._sampler = self._sampler, Sampler(self._program)
        return Report(sampler.findings, sampler.doubts)

    def as_split(self, window: Window, trial: Trial, focus: int, val_feeds: Iterable[Feed]) -> tuple[Report, list[int]]:
        """Also returns the ranks whose samples it has taken."""
        step: Any = self._steps.current
        trial = trial._replace(with_gradients=trial.with_gradients and not window.micro_batch_size.samples)

        def loss(parts: list[Part], measure: Any) -> None:
            measure(replace(window, parts=parts, around_pass=None))

        with phase("in the split check"), self._first_ranks_buffers():
            if not self._ranks_agree(window, val_feeds):
                return Report(), []
            # train_step may have effects that no rehearsal can undo, so it runs again only where it may matter.
            has_own_step = window.is_custom and step.is_train_step and world.size() > 1
            if not (has_own_step and (step.changes_batches or self._has_buffers())):
                report, ranks = self._compare(window, loss, window.parts, trial, focus)
                if report.is_sound or not has_own_step:
                    return report, ranks
            return self._compare(window, self._steps.rehearse, step.parts, trial, focus)

    def as_whole(self, window: Window, trial: Trial, rules: Rules, val_feeds: Iterable[Feed]) -> Outcome:
        size, step = window.micro_batch_size, self._steps.current
        with phase("in the split check"), self._first_ranks_buffers():
            if not self._ranks_agree(window, val_feeds):
                return Outcome(Report(), {}, 1.0)
            if step and step.changes_batches:
                self._sampler.as_whole(self._steps.feed, step.parts, size.samples)
            while True:
                batches = self._sampler.as_whole(self._steps.feed, window.parts, size.samples)
                outcome = share_out(window, batches, rules, trial._replace(draws=trial.draws[:1]))
                failure, rows = outcome.report.failure, size.samples or -(-window.parts[0].total // world.size())
                if not (
                    failure
                    and failure.is_out_of_memory
                    and self._program.config.micro_batch_size == "auto"
                    and rows > 1
                ):
                    return outcome
                size.shrink((rows + 1) // 2, f"the memory ran out at step {window.step}")

    def _compare(
        self, window: Window, subject: Subject, parts: list[Part], trial: Trial, focus: int
    ) -> tuple[Report, list[int]]:
        most, is_small = window.micro_batch_size.samples, False
        while True:
            try:
                shared, whole, ranks = self._sampler.as_split(self._steps.feed, parts, focus, most, is_small=is_small)
            except CannotTellError as reason:
                return Report.of_failure(reason), []
            with attributes_set(window.micro_batch_size, samples=window.micro_batch_size.samples and most):
                report = Comparison(window, subject, shared, whole, len(ranks)).report(trial)
            if report.is_sound and trial.tries_lopsided and not most:
                return self._lopsided(window, subject, parts, trial, report), ranks
            if not (report.failure and report.failure.is_out_of_memory) or (is_small and most == 1):
                return report, ranks
            # One process may not hold what the ranks do together.
            most, is_small = ((most or -(-parts[0].total // world.size())) + 1) // 2, True

    def _lopsided(self, window: Window, subject: Subject, parts: list[Part], trial: Trial, sound: Report) -> Report:
        """A program that communicates, or fails here, may rightly count on the parts that it really gets."""
        if any(own.collectives or own.mixes_samples for own in sound.passes):
            return sound
        with suppress(CannotTellError):
            feed, trial = self._steps.feed, trial._replace(draws=trial.draws[:1], repeats=1, with_gradients=False)
            # The loader has had its check, on more samples.
            sampler = Sampler(self._program)
            shared, whole, ranks = sampler.as_split(feed, parts, 0, None, is_small=False, is_lopsided=True)
            report = Comparison(window, subject, shared, whole, len(ranks)).report(trial)
            return report if report.findings else sound
        return sound

    def _ranks_agree(self, window: Window, val_feeds: Iterable[Feed]) -> bool:
        """Where they do not, the update refuses, and says more than a check could."""
        for feed in val_feeds:
            self._sampler.check_loader(feed)
        trained = [own.requires_grad for own in self._program.optimizers.tensors(window.optimizer)]
        facts = [(part.digest, part.total) for part in window.parts], trained
        return is_equal_everywhere("the batches and the trained parameters", tag_of(repr(facts)))

    def _has_buffers(self) -> bool:
        """Says whether train_step could keep something of its samples in the model."""
        tables = (buffers_of(own) for _, own in self._program.named_modules() if not isinstance(own, BatchNorm))
        return any(buffers.keys() - unsaved for buffers, unsaved in tables)

    def _first_ranks_buffers(self) -> AbstractContextManager[None]:
        return first_ranks_buffers(nn.ModuleList(self._program.modules.values()), self._program.device)
