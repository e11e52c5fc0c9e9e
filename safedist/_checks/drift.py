"""Noticing that the ranks' weights have come apart, and why."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from safedist._checks.steps import Steps
from safedist._parallel.forward_pass import current_pass
from safedist._runtime import world
from safedist._runtime.activity import phase
from safedist._runtime.communication import gather_objects, require_agreement
from safedist._runtime.randomness import stream_marks
from safedist._step.program import Program
from safedist._wording import name_ranks
from safedist.errors import SafedistError

_STEPS_BETWEEN_CHECKS = 100
_BY_HAND = (
    "train_step called backward, or an optimizer's step, by itself, so the gradients were not summed over the ranks. "
    "Give the loss to self.optimize(loss_fn, batches)."
)
_DRAWS = (
    "the optimizer draws random numbers, and each rank has a stream of its own. "
    "Give it a torch.Generator with one fixed seed."
)
_ANY_CAUSE = (
    "Something changed them on some ranks only, or from a rank's own samples or random numbers. Change weights only "
    "through optimize, or alike on every rank. So does a cast to half and back on one rank, an Embedding with "
    "max_norm, or an optimizer that draws random numbers from a generator without a seed."
)


class DriftWatch:
    """Compares after the first step, every hundred, before each checkpoint, and when something gives it a doubt."""

    def __init__(self, program: Program, fresh_doubts: set[str]) -> None:
        self._program, self._fresh_doubts = program, fresh_doubts
        self._doubts: set[str] = set()
        self._sightings: Counter[str] = Counter()
        self._is_first_step = True
        self._last_step_without_update: int | None = None

    @property
    def _step(self) -> int:
        return self._program.trainer.step

    @contextmanager
    def watching(self, steps: Steps) -> Iterator[None]:
        self._fresh_doubts.clear()
        if world.size() == 1:
            yield
            return
        marks: list[Any] = []

        def before(*_: Any) -> None:
            marks.append(stream_marks(self._program.device))

        def after(*_: Any) -> None:
            has_drawn = marks.pop() != stream_marks(self._program.device)
            is_ours = steps.is_optimizing
            if current_pass().mode == "real" and (has_drawn or not is_ours):
                self._doubt(_DRAWS if is_ours else _BY_HAND)

        with register_optimizer_step_pre_hook(before), register_optimizer_step_post_hook(after):
            yield

    def note_step_without_update(self) -> None:
        self._last_step_without_update = self._step + 1
        if world.size() > 1 and any(parameter.grad is not None for parameter in self._program.model.parameters()):
            self._doubt(_BY_HAND)

    def _doubt(self, cause: str) -> None:
        # A sound program may give the same doubt at every step, so the checks thin out: the 1st time, 2nd, 4th, ...
        self._sightings[cause] += 1
        if self._sightings[cause].bit_count() == 1:
            self._fresh_doubts.add(cause)

    def after_step(self, is_in_doubt: bool) -> None:
        if is_in_doubt or self._is_first_step or self._step % _STEPS_BETWEEN_CHECKS == 0:
            self._is_first_step = False
            self.compare()

    def compare(self) -> None:
        self._doubts |= self._fresh_doubts
        self._fresh_doubts.clear()
        parameters = dict(self._program.model.named_parameters())
        if world.size() == 1 or not parameters:
            return
        with phase("comparing the ranks' weights"):
            strategy, device = self._program.strategy, self._program.device
            if strategy.divides_state:
                # Each rank's settings then reach only its share, and set no weights apart.
                self._program.optimizers.require_equal_settings()
            prints = torch.stack([strategy.fingerprint(value).to(device) for value in parameters.values()])
            facts = {name: f"fingerprint {n % 2**64:016x}" for name, n in zip(parameters, prints.tolist(), strict=True)}
            try:
                require_agreement(f"the weights at step {self._step}: they have drifted apart", facts, "")
            except SafedistError as error:
                raise SafedistError(f"{error}{self._cause()}") from None

    def _cause(self) -> str:
        try:
            self._program.optimizers.require_equal_settings()
        except SafedistError as error:
            return f"The cause: {error}"
        # An update written out by hand calls no optimizer, and may clear its gradients.
        is_by_hand = self._last_step_without_update == self._step and not self._doubts
        everyones = gather_objects("the causes of drift", {_BY_HAND} if is_by_hand else self._doubts)
        causes = sorted({cause for doubts in everyones for cause in doubts})
        holders = {cause: [rank for rank, doubts in enumerate(everyones) if cause in doubts] for cause in causes}
        likely = "".join(f"The likely cause: on {name_ranks(holders[cause])}, {cause}\n" for cause in causes)
        return likely.rstrip() or _ANY_CAUSE
