"""What surrounds `train_step` and `optimize`: batch norm, the dry run before the first update, and the diagnosis."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from safedist._checkpoint.state import TrainingState
from safedist._data.feed import measure_parts
from safedist._data.parts import Part
from safedist._diagnosis.divergence import explain_divergence
from safedist._diagnosis.dry_run import Observation, dry_run
from safedist._diagnosis.gradient_map import GradientMap
from safedist._gradients.batch_norm import GlobalBatchNorm
from safedist._gradients.inventory import Inventory
from safedist._gradients.plan import Plan
from safedist._gradients.rewind import leaving_no_trace, weights_preserved
from safedist._gradients.strangers import refuse_strangers
from safedist._gradients.updater import Combine, Outcome, Updater
from safedist._gradients.window import Window
from safedist._reporting.journal import Journal
from safedist._runtime import world
from safedist._runtime.activity import phase
from safedist._runtime.communication import any_rank, barrier
from safedist._runtime.fingerprints import fingerprint
from safedist._runtime.notices import warn
from safedist._runtime.signals import Requests
from safedist._runtime.tape import Tape, current_tape, recording
from safedist.errors import SafedistError

TrainStep = Callable[[list[Any]], Any]


class Stepper:
    def __init__(self, state: TrainingState, journal: Journal) -> None:
        self.requests = Requests()
        """This rank's own. `step` returns those of all ranks."""
        self._state, self._journal = state, journal
        self._batch_norm = GlobalBatchNorm(state.model)
        self._updaters: dict[str | None, Updater] = {}
        self._observed = Observation()
        self._checking: Observation | None = None
        self._parts: list[Part] | None = None
        self._inventory: Inventory | None = None
        self._has_mentioned_reach = False
        self.last_outcome: Outcome | None = None

    @property
    def is_stepping(self) -> bool:
        return self._parts is not None

    @property
    def is_rehearsing(self) -> bool:
        return self._checking is not None or current_tape().rehearsal

    def step(self, train_step: TrainStep, parts: list[Part], *, is_custom: bool) -> Requests:
        with self._stepping(parts, is_custom=is_custom):
            train_step([part.batch for part in parts])
            # The ledger has carried the requests, unless the user's code ran after it.
            if self.last_outcome and not is_custom:
                return self.last_outcome.requests
            return self.agree()

    def agree(self) -> Requests:
        return Requests(*any_rank("the end of a step", self.requests.stop, self.requests.interrupt))

    @contextmanager
    def _stepping(self, parts: list[Part], *, is_custom: bool) -> Iterator[None]:
        inventory = Inventory(self._state.model)
        is_synced = self._state.config.batch_norm == "sync" and world.size() > 1
        # A train_step of the user's may change the model before it calls optimize.
        self._parts, self.last_outcome, self._inventory = parts, None, None if is_custom else inventory
        try:
            with (
                phase("in train_step"),
                recording(Tape(sum(part.samples for part in parts))),
                self._batch_norm.installed(inventory) if is_synced else nullcontext(),
            ):
                yield
        finally:
            self._parts = self._inventory = None

    def optimize(
        self, loss_fn: Callable[[Any], Any], batches: Iterable[Any], name: str | None, combine: Combine | None
    ) -> bool:
        state, batches = self._state, list(batches)
        if self._parts is None:
            with self._stepping(measure_parts(batches), is_custom=True):
                return self.optimize(loss_fn, batches, name, combine)
        if len(batches) != len(self._parts) or not batches:
            raise SafedistError(
                f"optimize was given {len(batches)} batches, but train_step was given {len(self._parts)}.\n"
                "Batches are weighted by position: transform each one, but pass a list with as many."
            )
        parts = [part._replace(batch=batch) for part, batch in zip(self._parts, batches, strict=True)]
        window = Window(loss_fn, parts, state.device, state.config.precision)
        label = name if len(state.optimizers.by_name) > 1 else None
        if self._checking is not None:
            self._checking.absorb(self._dry_run(name, window)[1], f"{label}/" if label else "")
            return True
        updater = self._updater(name, label, window)
        outcome = updater.update(window, self._inventory or Inventory(state.model), self.requests, combine)
        self.last_outcome = outcome
        self._journal.note_update(label, outcome.losses, outcome.gradient_norm, outcome.non_finite)
        if outcome.non_finite and updater.plan.skipped_in_a_row >= state.config.max_skipped_steps:
            # The scale has already been halved.
            scale = updater.scale * 2 if state.config.precision == "fp16" else 1.0
            raise explain_divergence(state.model, window, updater.plan, scale)
        return outcome.applied

    def _updater(self, name: str | None, label: str | None, window: Window) -> Updater:
        state = self._state
        if name not in state.plans:
            plan, observation = self._dry_run(name, window)
            held = state.optimizers.tensors()
            own_map = GradientMap.of(state.model, observation, held)
            own_map.act_on(state.config.unused_parameters, with_orphans=not state.plans)
            state.plans[name] = plan
            self._mention_short_reach(observation)
            self._observed.absorb(observation, f"{label}/" if label else "")
            if self._journal.reporter:
                whole = GradientMap.of(state.model, self._observed, held)
                messages = [finding.message for finding in whole.findings]
                self._journal.reporter.gradient_map(whole.as_dict() | {"findings": messages})
        if name not in self._updaters or self._updaters[name].plan is not state.plans[name]:
            self._updaters[name] = Updater(state.model, state.optimizers, name, state.plans[name], state.config)
        return self._updaters[name]

    def _mention_short_reach(self, observation: Observation) -> None:
        batches = self._state.config.accumulation_steps
        if batches == 1 or self._has_mentioned_reach:
            return
        has_batch_norm = any(module.training for module in Inventory(self._state.model).batch_norms)
        if users := ["batch norm"] * has_batch_norm + ["all_gather or all_sum"] * observation.mixes_samples:
            self._has_mentioned_reach = True
            warn(
                f"accumulation_steps is {batches}, and the loss uses {' and '.join(users)}. Those span one batch, not "
                "the whole window, so the update differs from that of one large batch, at any number of ranks."
            )

    def _dry_run(self, name: str | None, window: Window) -> tuple[Plan, Observation]:
        state = self._state
        refuse_strangers(state.optimizers, state.model)
        with self._own_state_preserved():
            return dry_run(state.model, state.optimizers.tensors(name), window)

    def check(self, train_step: TrainStep, parts: list[Part], *, is_custom: bool) -> GradientMap:
        """Goes through a step in which each `optimize` is a dry run."""
        state = self._state
        barrier("check")
        observation = self._checking = Observation()
        try:
            with (
                self._own_state_preserved(),
                weights_preserved(state.model) if is_custom else nullcontext(),
                leaving_no_trace(state.model, state.device),
                self._stepping(parts, is_custom=is_custom),
            ):
                train_step([part.batch for part in parts])
        finally:
            self._checking = None
        return GradientMap.of(state.model, observation, state.optimizers.tensors())

    @contextmanager
    def _own_state_preserved(self) -> Iterator[None]:
        state = self._state.get_own_state()
        saved = copy.deepcopy(tree_map_only(Tensor, Tensor.detach, state))
        try:
            yield
        finally:
            if fingerprint(saved) != fingerprint(self._state.get_own_state()):
                self._state.set_own_state(saved)
