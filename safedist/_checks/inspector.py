"""The checks that surround updates: the dry run, the split check, and the account of a run that has diverged."""

import copy
from collections.abc import Iterable
from contextlib import ExitStack, nullcontext

from torch.nn.modules.lazy import LazyModuleMixin

from safedist._checks.divergence import explain_divergence
from safedist._checks.dry_run import Observation, dry_run
from safedist._checks.examiner import Examiner
from safedist._checks.gradient_map import Finding, GradientMap
from safedist._checks.passes import Trial
from safedist._checks.shared_modules import Outcome
from safedist._checks.split_check import Report
from safedist._checks.split_watch import SplitWatch
from safedist._checks.steps import StandIn, Steps
from safedist._checks.together import CannotTellError, failing_together
from safedist._data.feed import Feed, require_collated
from safedist._data.parts import Part
from safedist._reporting import run_files
from safedist._reporting.journal import Journal
from safedist._runtime.communication import barrier
from safedist._runtime.notices import warn
from safedist._step.lazy import initialise_lazy_modules
from safedist._step.micro_batches import fitting_in_memory
from safedist._step.plan import Plan, Plans
from safedist._step.program import Program
from safedist._step.rehearsal import rehearsal
from safedist._step.update import Update
from safedist._step.whole_batch import Sharing
from safedist._step.whole_plan import Rules
from safedist._step.window import Window


class Inspector:
    def __init__(
        self, program: Program, plans: Plans, steps: Steps, journal: Journal, val_feeds: Iterable[Feed]
    ) -> None:
        self._program, self._plans, self._steps, self._journal = program, plans, steps, journal
        self._splits, self._val_feeds = SplitWatch(program, steps, journal, val_feeds), val_feeds
        self.must_check = self._splits.must_check
        self._observed = Observation()
        self._rehearsed: set[str | None] = set()
        self._has_mentioned_reach = False

    def before_update(self, window: Window) -> None:
        if not window.is_whole:
            if self._needs_dry_run(window):
                self._first_checks(window)
            else:
                self._splits.check_split(window)
        if window.is_whole:
            if needs_dry_run := self._needs_dry_run(window):
                initialise_lazy_modules(window)
            self._splits.check_whole(window)
            if needs_dry_run:
                self._adopt(window, *self._dry_run_that_fits(window))

    def _needs_dry_run(self, window: Window) -> bool:
        return window.optimizer not in self._rehearsed or window.optimizer not in self._plans

    def _first_checks(self, window: Window) -> None:
        """What the dry run finds on the ranks' parts counts only if the run stays with them."""
        failure = None
        try:
            plan, observation = self._dry_run_on_parts(window)
        except CannotTellError as error:
            failure = error
        if failure and not failure.may_follow_split:
            raise failure.original()
        if failure:
            self._splits.cure_failure(window, failure)
            return
        window.plan = plan
        self._splits.check_split(window)
        if not window.is_whole:
            self._adopt(window, plan, observation)

    def _adopt(self, window: Window, plan: Plan, observation: Observation) -> None:
        program, plans = self._program, self._plans
        if window.optimizer in plans:
            # A resumed run has heard the findings, and only had to learn what its loss changes.
            plans[window.optimizer] = window.plan = plan.resumed_as(plans[window.optimizer])
            self._rehearsed.add(window.optimizer)
            return
        GradientMap.of(program, observation).act_on(program.config.unused_parameters, with_orphans=not plans)
        plans[window.optimizer] = window.plan = plan
        window.scaler.expected_count = observation.count_of_sole_term()
        self._rehearsed.add(window.optimizer)
        self._mention_short_reach(window, observation)
        self._observed.absorb(observation, program.optimizers.label(window.optimizer))
        if self._journal.reporter:
            whole = GradientMap.of(program, self._observed)
            messages = [finding.message for finding in whole.findings]
            self._journal.reporter.table(run_files.GRADIENTS, whole.as_dict() | {"findings": messages})

    def after_update(self, window: Window, update: Update) -> None:
        if update.is_non_finite and window.scaler.skipped_in_a_row >= self._program.config.max_skipped_steps:
            raise explain_divergence(window)

    def check(self, parts: list[Part]) -> GradientMap:
        """Goes through a step in which each `optimize` is a dry run and a split check, and then through its cure."""
        barrier("check")
        whole, examiner = self._steps.whole, Examiner(self._program, self._steps)
        cause, reports, outcomes = whole.cause, list[Report](), list[tuple[Outcome, Window]]()
        observation, start = Observation(), ExitStack()

        def observe(window: Window) -> None:
            start.close()
            if window.is_whole:
                rules = copy.deepcopy(whole.rules.get(window.optimizer, Rules()))
                outcomes.append((examiner.as_whole(window, Trial(), rules, self._val_feeds), window))
                window.around_pass = Sharing(dict(self._program.named_modules()), rules).around_pass
            dry = self._dry_run_that_fits if window.is_whole else self._dry_run_on_parts
            observation.absorb(dry(window)[1], self._program.optimizers.label(window.optimizer))
            if not window.is_whole and self._splits.is_on(window):
                reports.append(examiner.as_split(window, Trial(tries_lopsided=may_cure), 0, self._val_feeds)[0])

        may_cure = self._program.config.split_check == "cure"
        if not whole.is_on:
            try:
                with start:
                    start.enter_context(failing_together() if may_cure else nullcontext())
                    require_collated(parts)
                    self._rehearse_step(parts, observe, is_whole=False)
            except CannotTellError as failure:
                if not failure.may_follow_split:
                    raise failure.original() from None
                reports.append(Report.of_failure(failure))
            cause = next((report.cause() for report in reports if not report.is_sound), None) if may_cure else None
        if whole.is_on or cause:
            observation = Observation()
            self._rehearse_step(self._steps.feed.whole(parts), observe, is_whole=True)
        result = GradientMap.of(self._program, observation)
        obstacles = [obstacle for outcome, window in outcomes if (obstacle := outcome.obstacle(window))]
        if outcomes and not obstacles:
            result.notes.extend(outcome.describe(window, cause) for outcome, window in outcomes)
            reports = []
        result.findings.extend(Finding("cannot be cured", [], f"on the whole batch, {own}.") for own in obstacles)
        reports.append(examiner.take_loader_report())
        for name, finding in {finding.name: finding for own in reports for finding in own.findings}.items():
            term = name if finding.kind == "term" else None
            result.findings.append(Finding("depends on the split", [] if term else [name], finding.message, term))
        doubts = dict.fromkeys(doubt for report in reports for doubt in report.doubts)
        result.notes.extend(f"the split check cannot tell {doubt}." for doubt in doubts)
        return result

    def _rehearse_step(self, parts: list[Part], stand_in: StandIn, *, is_whole: bool) -> None:
        program, batches = self._program, [part.batch for part in parts]
        is_lazy = any(isinstance(module, LazyModuleMixin) for module in program.model.modules())
        if is_lazy and not self._steps.is_custom:
            # Inside the rehearsal, they would forget their shapes.
            with self._steps.stepping(parts, stand_in=initialise_lazy_modules, is_whole=is_whole):
                program.trainer.train_step(batches)
        with self._steps.stepping(parts, stand_in=stand_in, is_whole=is_whole), rehearsal(program, batches):
            program.trainer.train_step(batches)

    def _dry_run_on_parts(self, window: Window) -> tuple[Plan, Observation]:
        """Raises CannotTellError on every rank if the loss fails on any, and the whole batch may cure that."""
        config = self._program.config
        may_cure = config.split_check == "cure" and self._splits.is_on(window)
        with failing_together(is_guarded=config.micro_batch_size == "auto") if may_cure else nullcontext():
            return self._dry_run_that_fits(window)

    def _dry_run_that_fits(self, window: Window) -> tuple[Plan, Observation]:
        while True:
            with fitting_in_memory(window) as attempt:
                initialise_lazy_modules(window)
                result = dry_run(window)
            if not attempt.has_failed:
                return result

    def _mention_short_reach(self, window: Window, observation: Observation) -> None:
        batches = self._program.config.accumulation_steps
        if batches == 1 or self._has_mentioned_reach:
            return
        has_batch_norm = any(module.training for module in window.inventory.batch_norms)
        if users := ["batch norm"] * has_batch_norm + ["all_gather or all_sum"] * observation.mixes_samples:
            self._has_mentioned_reach = True
            warn(
                f"accumulation_steps is {batches}, and the loss uses {' and '.join(users)}. Those span one batch, not "
                "the whole window, so the update differs from that of one large batch, at any number of ranks."
            )
