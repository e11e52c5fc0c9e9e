"""The batches of one update, and the loss function that runs on them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from safedist._compat import Inventory, next_creation_number
from safedist._data.parts import Part, note_size
from safedist._parallel.forward_pass import Route, new_pass
from safedist._parallel.strategy import Strategy
from safedist._runtime.activity import phase
from safedist._step.micro_batch_size import MicroBatchSize
from safedist._step.plan import Plan
from safedist._step.program import Program
from safedist._step.scaler import Scaler
from safedist._step.terms import Reading, Terms, flatten_terms

SHAPE_SLOTS = 16
GRAPH_SLOT = SHAPE_SLOTS - 1
"""It holds the number of autograd nodes that the loss has made."""


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    if precision == "fp32":
        return nullcontext()
    return torch.autocast(device.type, torch.bfloat16 if precision == "bf16" else torch.float16)


class OffRouteError(Exception):
    """The loss has failed on the stand-in for a gather whose rows were not those of the plan."""


@dataclass
class Window:
    """One call of `optimize`, with all that its update needs."""

    program: Program
    loss_fn: Callable[[Any], Any]
    parts: list[Part]
    optimizer: str | None
    """Its name, or None for all."""
    inventory: Inventory
    precision: str
    step: int
    micro_batch_size: MicroBatchSize
    is_custom: bool
    """Whether the call comes from a train_step of the user's."""
    plan: Plan
    scaler: Scaler
    compiles: bool = False
    is_whole: bool = False
    """Whether every rank runs the loss on the whole batch."""
    around_pass: Callable[["Window", Part], AbstractContextManager[Any]] | None = None
    shapes: list[int] = field(default_factory=lambda: [0] * SHAPE_SLOTS)
    """Digests that the checks may leave in forward, and which the ranks compare."""

    @property
    def strategy(self) -> Strategy:
        return self.program.strategy

    @property
    def device(self) -> torch.device:
        return self.program.device

    def loss_scale(self) -> float:
        return self.scaler.fp16_scale if self.precision == "fp16" else 1.0

    @property
    def batches(self) -> list[Any]:
        return [part.batch for part in self.parts]

    @property
    def samples(self) -> int:
        """Over all ranks and batches."""
        return sum(part.total for part in self.parts)

    @contextmanager
    def forward(
        self,
        part: Part,
        reading: Reading,
        watcher: AbstractContextManager[Any] | None = None,
        route: Route | None = None,
    ) -> Iterator[Terms]:
        """Backward belongs inside this context, since checkpointed blocks replay their collectives from it."""
        with (
            new_pass(samples=part.samples, cache=part.cache, route=route, is_whole=self.is_whole) as own,
            self.around_pass(self, part) if self.around_pass else nullcontext(),
            torch.enable_grad(),
        ):
            first_node = next_creation_number()
            with phase("computing the loss"), watcher or nullcontext():
                try:
                    with self.strategy.forward(), autocast(self.device, self.precision):
                        losses = self.strategy.call(self.loss_fn, part.batch)
                except Exception as error:
                    note_size(error, part)
                    if own.is_off_route:
                        raise OffRouteError from error
                    raise
                self.shapes[GRAPH_SLOT] = next_creation_number() - first_node
                terms = flatten_terms(losses, self.device, reading)
                if part.cache:
                    part.cache.carry(terms)
            with phase("in backward"):
                yield terms
