"""What surrounds `train_step`, and gives each call of `optimize` in it the sizes of its batches."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from safedist._compat import Inventory
from safedist._data.feed import measure_parts, require_collated
from safedist._data.parts import Part, note_size
from safedist._parallel.blocks import matching_modules
from safedist._parallel.forward_pass import new_pass
from safedist._run.setup import planned_steps
from safedist._run.state import RunState
from safedist._runtime import world
from safedist._runtime.activity import phase
from safedist._runtime.signals import Requests
from safedist._step.plan import Plan
from safedist._step.recompute import recomputing
from safedist._step.window import Window
from safedist.errors import SafedistError

_LEAST_STEPS_TO_COMPILE = 2000


@dataclass
class Step:
    parts: list[Part]
    inventory: Inventory | None
    """None where a train_step of the user's may change the model before it calls optimize."""
    stand_in: Callable[[Window], None] | None
    """What `optimize` does in place of an update, when a whole step is rehearsed."""
    requests: Requests | None = None
    """Those of all ranks, as of the last update."""


class Watcher:
    """Follows a real `fit`, as `verify` does. This one does nothing."""

    keeps_the_run = True

    def around_step(self, parts: list[Part]) -> AbstractContextManager[list[Part]]:
        return nullcontext(parts)

    def wrap(self, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """What is called in place of a loss function or of `eval_step`."""
        return function

    def after_update(self, window: Window, losses: dict[str, float]) -> None:
        pass


class Stepper:
    def __init__(self, state: RunState) -> None:
        self.current: Step | None = None
        self._state = state
        self._recomputed = list(matching_modules(state.model, state.config.recompute, "recompute").values())

    @cached_property
    def _compiles(self) -> bool:
        if (wish := self._state.config.compile) != "auto":
            return bool(wish)
        return self._state.device.type != "cpu" and (planned_steps(self._state) or 0) >= _LEAST_STEPS_TO_COMPILE

    @contextmanager
    def stepping(
        self, parts: list[Part], *, is_custom: bool = True, stand_in: Callable[[Window], None] | None = None
    ) -> Iterator[Step]:
        require_collated(parts)
        try:
            with self._state.running():
                inventory = self._state.program.inventory()
                self.current = Step(parts, None if is_custom else inventory, stand_in)
                self._state.optimizers.train()
                with (
                    phase("in train_step"),
                    new_pass(samples=sum(part.samples for part in parts)),
                    self._state.strategy.stepping(inventory),
                    recomputing(self._recomputed),
                ):
                    yield self.current
        except Exception as error:
            note_size(error, parts[-1])
            raise
        finally:
            self.current = None

    @contextmanager
    def window(
        self, loss_fn: Callable[[Any], Any], batches: Iterable[Any], optimizer: str | None
    ) -> Iterator[tuple[Step, Window]]:
        state, batches = self._state, list(batches)
        with nullcontext(self.current) if self.current else self.stepping(measure_parts(batches)) as step:
            if len(batches) != len(step.parts) or not batches:
                raise SafedistError(
                    f"optimize was given {len(batches)} batches, but train_step was given {len(step.parts)}.\n"
                    "Batches are weighted by position: transform each one, but pass a list with as many."
                )
            pairs = zip(step.parts, batches, strict=True)
            parts = [part if batch is part.batch else part._replace(batch=batch, origin=None) for part, batch in pairs]
            parts = [part._replace(largest=part.largest or -(-part.total // world.size())) for part in parts]
            inventory = step.inventory or state.program.inventory()
            window = Window(
                program=state.program,
                loss_fn=loss_fn,
                parts=parts,
                optimizer=optimizer,
                inventory=inventory,
                precision=state.config.precision,
                step=state.progress.step,
                micro_batch_size=state.micro_batch_size,
                scaler=state.plans.scalers[optimizer],
                compiles=self._compiles,
                is_custom=step.inventory is None,
                plan=state.plans.get(optimizer) or Plan(mixes_samples=True),
            )
            yield step, window
