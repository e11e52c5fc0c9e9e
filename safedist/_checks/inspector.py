"""The checks that surround updates: the dry run, the split check, and the account of a run that has diverged."""

from collections.abc import Callable, Iterable
from typing import Any

from torch.nn.modules.lazy import LazyModuleMixin

from safedist._checks.divergence import explain_divergence
from safedist._checks.dry_run import Observation, dry_run
from safedist._checks.gradient_map import Finding, GradientMap
from safedist._checks.split_watch import SplitWatch
from safedist._data.feed import Feed
from safedist._data.parts import Part
from safedist._reporting import run_files
from safedist._reporting.journal import Journal
from safedist._run.state import RunState
from safedist._run.stepper import Stepper
from safedist._runtime.communication import barrier
from safedist._runtime.notices import warn
from safedist._runtime.signals import Requests
from safedist._step.lazy import initialise_lazy_modules
from safedist._step.micro_batches import fitting_in_memory
from safedist._step.plan import Plan
from safedist._step.rehearsal import rehearsal
from safedist._step.update import Update
from safedist._step.window import Window


class Inspector:
    def __init__(
        self, state: RunState, stepper: Stepper, journal: Journal, requests: Requests, val_feeds: Iterable[Feed]
    ) -> None:
        self._state, self._stepper, self._journal = state, stepper, journal
        self._splits, self._val_feeds = SplitWatch(state, requests, journal), val_feeds
        self._observed = Observation()
        self._rehearsed: set[str | None] = set()
        self._has_mentioned_reach = False

    def before_update(self, window: Window) -> None:
        self._run_dry(window)
        self._splits.before_update(window, self._val_feeds)

    def _run_dry(self, window: Window) -> None:
        state = self._state
        if window.optimizer in self._rehearsed and window.optimizer in state.plans:
            return
        plan, observation = self._dry_run_that_fits(window)
        if window.optimizer in state.plans:
            # A resumed run has heard the findings, and only had to learn what its loss changes.
            state.plans[window.optimizer] = window.plan = plan.resumed_as(window.plan)
            self._rehearsed.add(window.optimizer)
            return
        GradientMap.of(state, observation).act_on(state.config.unused_parameters, with_orphans=not state.plans)
        state.plans[window.optimizer] = window.plan = plan
        window.scaler.expected_count = observation.count_of_sole_term()
        self._rehearsed.add(window.optimizer)
        self._mention_short_reach(window, observation)
        self._observed.absorb(observation, state.optimizers.label(window.optimizer))
        if self._journal.reporter:
            whole = GradientMap.of(state, self._observed)
            messages = [finding.message for finding in whole.findings]
            self._journal.reporter.table(run_files.GRADIENTS, whole.as_dict() | {"findings": messages})

    def after_update(self, window: Window, update: Update) -> None:
        state = self._state
        if update.is_non_finite and window.scaler.skipped_in_a_row >= state.config.max_skipped_steps:
            raise explain_divergence(window)
        self._splits.after_update(window, update)

    def check(self, train_step: Callable[[list[Any]], Any], parts: list[Part]) -> GradientMap:
        """Goes through a step in which each `optimize` is a dry run."""
        state, observation, verdicts = self._state, Observation(), []

        def observe(window: Window) -> None:
            observation.absorb(self._dry_run_that_fits(window)[1], state.optimizers.label(window.optimizer))
            verdicts.extend(self._splits.findings_for(window, self._val_feeds))

        barrier("check")
        if any(isinstance(module, LazyModuleMixin) for module in state.model.modules()) and not state.overrides(
            "train_step"
        ):
            # Inside the rehearsal, they would forget their shapes.
            with self._stepper.stepping(parts, stand_in=initialise_lazy_modules):
                train_step([part.batch for part in parts])
        with self._stepper.stepping(parts, stand_in=observe), rehearsal(state.program, [part.batch for part in parts]):
            train_step([part.batch for part in parts])
        report = GradientMap.of(state, observation)
        for name, finding in {finding.name: finding for own in verdicts for finding in own.findings}.items():
            term = name if finding.kind == "term" else None
            report.findings.append(Finding("depends on the split", [] if term else [name], finding.message, term))
        doubts = dict.fromkeys(doubt for verdict in verdicts for doubt in verdict.doubts)
        report.notes.extend(f"the split check cannot tell {doubt}." for doubt in doubts)
        return report

    def _dry_run_that_fits(self, window: Window) -> tuple[Plan, Observation]:
        while True:
            with fitting_in_memory(window) as attempt:
                initialise_lazy_modules(window)
                result = dry_run(window)
            if not attempt.has_failed:
                return result

    def _mention_short_reach(self, window: Window, observation: Observation) -> None:
        batches = self._state.config.accumulation_steps
        if batches == 1 or self._has_mentioned_reach:
            return
        has_batch_norm = any(module.training for module in window.inventory.batch_norms)
        if users := ["batch norm"] * has_batch_norm + ["all_gather or all_sum"] * observation.mixes_samples:
            self._has_mentioned_reach = True
            warn(
                f"accumulation_steps is {batches}, and the loss uses {' and '.join(users)}. Those span one batch, not "
                "the whole window, so the update differs from that of one large batch, at any number of ranks."
            )
