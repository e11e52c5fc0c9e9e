"""The checks that surround updates: the dry run before the first, and the account of a run that has diverged."""

from collections.abc import Callable
from typing import Any

from safedist._data.parts import Part
from safedist._diagnosis.divergence import explain_divergence
from safedist._diagnosis.dry_run import Observation, dry_run
from safedist._diagnosis.gradient_map import GradientMap
from safedist._reporting.journal import Journal
from safedist._runtime.communication import barrier
from safedist._runtime.notices import warn
from safedist._state import RunState
from safedist._step.rehearsal import rehearsal
from safedist._step.stepper import Stepper
from safedist._step.update import Update
from safedist._step.window import Window


class Inspector:
    def __init__(self, state: RunState, stepper: Stepper, journal: Journal) -> None:
        self._state, self._stepper, self._journal = state, stepper, journal
        self._observed = Observation()
        self._rehearsed: set[str | None] = set()
        self._has_mentioned_reach = False

    def before_update(self, window: Window) -> None:
        state = self._state
        if window.optimizer in self._rehearsed and window.optimizer in state.histories:
            return
        history, observation = dry_run(state, window)
        if window.optimizer in state.histories:
            # A resumed run has heard the findings, and only had to learn what its loss changes.
            self._rehearsed.add(window.optimizer)
            return
        GradientMap.of(state, observation).act_on(state.config.unused_parameters, with_orphans=not state.histories)
        state.histories[window.optimizer] = history
        self._rehearsed.add(window.optimizer)
        self._mention_short_reach(window, observation)
        self._observed.absorb(observation, state.optimizers.label(window.optimizer))
        if self._journal.reporter:
            whole = GradientMap.of(state, self._observed)
            messages = [finding.message for finding in whole.findings]
            self._journal.reporter.gradient_map(whole.as_dict() | {"findings": messages})

    def after_update(self, window: Window, update: Update) -> None:
        state = self._state
        if (
            update.is_non_finite
            and state.histories[window.optimizer].skipped_in_a_row >= state.config.max_skipped_steps
        ):
            raise explain_divergence(state, window)

    def check(self, train_step: Callable[[list[Any]], Any], parts: list[Part]) -> GradientMap:
        """Goes through a step in which each `optimize` is a dry run."""
        state, observation = self._state, Observation()

        def observe(window: Window) -> None:
            observation.absorb(dry_run(state, window)[1], state.optimizers.label(window.optimizer))

        barrier("check")
        with self._stepper.stepping(parts, stand_in=observe), rehearsal(state, [part.batch for part in parts]):
            train_step([part.batch for part in parts])
        return GradientMap.of(state, observation)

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
