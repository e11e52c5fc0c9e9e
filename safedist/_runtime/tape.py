"""The record of one batch's collectives, which makes every rank run their backward passes, in one order.

Each collective takes a token from the one before it and hands one on. Starting backward from the last token reaches
them all, also on a rank whose loss does not.
"""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.module_tracker import ModuleTracker

from safedist.errors import SafedistError

_autograd = ModuleTracker()


@dataclass
class Tape:
    samples: int = 1
    """This rank's samples in the batch. With none, it holds a placeholder that must add nothing."""
    chained: bool = False
    rehearsal: bool = False
    """A pass whose effects are undone: the dry run, or a counting pass."""
    evaluating: bool = False
    mixes_samples: bool = False
    """Whether `all_gather` or `all_sum` was called, which one process notes too."""
    signature: int = 0
    """A checksum of the collectives so far, or zero if there were none."""
    token: torch.Tensor | None = None
    results: dict[str, list[tuple[torch.Tensor, Any]]] = field(default_factory=dict)

    @property
    def is_placeholder(self) -> bool:
        return self.samples == 0

    def link(self, function: Any, like: torch.Tensor, *arguments: Any, replay: bool = False) -> torch.Tensor:
        """Applies an autograd function whose first input and first output are tokens."""
        chained = self.chained and not replay
        token = self.token if chained else None
        if token is None:
            token = torch.zeros((), device=like.device, requires_grad=True)
        token, result = function.apply(token, *arguments)
        if chained:
            self.token = token
        return result

    def once(self, label: str, local: torch.Tensor, exchange: Callable[[], Any]) -> Any:
        """The exchange's result. A checkpointed block gets it from memory, since ranks replay at different times."""
        if not is_replaying():
            self.signature = zlib.crc32(label.encode(), self.signature) or 1
            result = exchange()
            self.results.setdefault(label, []).append((local.detach().clone(), result))
            return result
        earlier = [entry for entry in self.results.get(label, []) if entry[0].shape == local.shape]
        if not earlier:
            raise SafedistError(
                f"{label} ran during backward, but not in the forward pass of the same loss function.\n"
                "Run checkpointed blocks inside compute_loss, or inside the function that optimize is given."
            )
        if len(earlier) == 1:
            return earlier[0][1]
        return min(earlier, key=lambda entry: float((entry[0].double() - local.detach().double()).abs().sum()))[1]


# Not thread-local: on a GPU, backward runs on another thread.
_tapes: list[Tape] = []


def is_replaying() -> bool:
    return _autograd.is_bw


def current_tape() -> Tape:
    return _tapes[-1] if _tapes else Tape()


def is_training() -> bool:
    return bool(_tapes) and not _tapes[-1].evaluating


def graph_may_communicate() -> bool:
    """Whether backward may issue collectives. The answer is the same on every rank."""
    return any(tape.signature for tape in _tapes)


@contextmanager
def recording(tape: Tape) -> Iterator[Tape]:
    _tapes.append(tape)
    try:
        yield tape
    finally:
        _tapes.pop()
        # The graph's nodes refer to the tape, so this would be a cycle that keeps the activations alive.
        tape.token = None
        tape.results.clear()
