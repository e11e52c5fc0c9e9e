"""The batches of one update, and the loss function that runs on them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safedist._data.parts import Part
from safedist._gradients.terms import Term, TermKey, flatten_terms
from safedist._runtime.activity import phase
from safedist._runtime.tape import Tape, recording


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    if precision == "fp32":
        return nullcontext()
    return torch.autocast(device.type, torch.bfloat16 if precision == "bf16" else torch.float16)


class Forward(NamedTuple):
    terms: dict[TermKey, Term]
    tape: Tape

    def root(self, weighted: Iterable[Tensor]) -> Tensor | None:
        """Where backward starts: the sum of the terms, joined to every collective of the forward pass."""
        summands = [value for value in (*weighted, self.tape.token) if value is not None and value.requires_grad]
        return sum(summands[1:], summands[0]) if summands else None


@dataclass
class Window:
    loss_fn: Callable[[Any], Any]
    parts: list[Part]
    device: torch.device
    precision: str

    @property
    def samples(self) -> int:
        """Over all ranks and batches."""
        return sum(part.total for part in self.parts)

    @contextmanager
    def forward(
        self, part: Part, *, rehearsal: bool = False, watcher: AbstractContextManager[Any] | None = None
    ) -> Iterator[Forward]:
        """Backward belongs inside this context, since checkpointed blocks replay their collectives from its tape."""
        with recording(Tape(part.samples, chained=True, rehearsal=rehearsal)) as tape, torch.enable_grad():
            with phase("computing the loss"), watcher or nullcontext():
                with autocast(self.device, self.precision):
                    losses = self.loss_fn(part.batch)
                terms = flatten_terms(losses, self.device)
            with phase("in backward"):
                yield Forward(terms, tape)
