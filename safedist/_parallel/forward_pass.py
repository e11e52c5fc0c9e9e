"""The pass that is under way: how the user's `all_gather` and batch norm find the step, and what they leave for it."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from safedist._compat import Likelihood, enclosing_node
from safedist.errors import SafedistError

_autograd = ModuleTracker()


class Exchange(NamedTuple):
    """One call of `all_gather` or `all_sum`, as far as ranks must know it beforehand."""

    rows_per_sample: int | None
    """None for a sum, and -1 for a gather whose rows do not follow the samples."""
    needs_gradient: bool


class Route(NamedTuple):
    """What lets a pass run its collectives with no message between the hosts."""

    group: str
    rank: int
    sizes: tuple[int, ...]
    """Each rank's samples."""
    exchanges: tuple[Exchange, ...]
    is_regular: bool
    """Whether every rank's loss reaches every collective."""


@dataclass
class ForwardPass:
    mode: Literal["real", "rehearsal", "evaluation"] = "real"
    samples: int = 1
    """Of this rank, in the batch at hand."""
    cache: Any = None
    """That of the micro-batch at hand, if there are any."""
    route: Route | None = None
    is_whole: bool = False
    """Whether every rank has the whole batch here, and so needs no collective."""
    hides_ranks: bool = False
    """Whether the loss must take this rank for the only one, to find its rows in what `all_gather` returns."""

    mixes_samples: bool = False
    """Whether `all_gather` or `all_sum` was called, which one process notes too."""
    labels: list[str] = field(default_factory=list)
    exchanges: list[Exchange] = field(default_factory=list)
    nodes: list[Any] = field(default_factory=list)
    """For each eager collective, the node that runs its backward: its own, that of a reentrant checkpoint, or None."""
    tokens: list[Tensor] = field(default_factory=list)
    """A backward pass that visits these runs every collective."""
    anchors: list[Tensor] = field(default_factory=list)
    """Backward also starts from these, with zeros, so that every rank goes through the same sharded blocks."""
    graphs: list[int] = field(default_factory=list)
    """The compiled graphs that have run."""
    likelihoods: list[tuple[Tensor, Likelihood]] = field(default_factory=list)
    """The cross-entropies that they have returned."""
    logged: list[tuple[str, Any]] = field(default_factory=list)
    """What a compiled loss has given to `log`."""
    unfinished: int = 0
    """Collectives whose backward is still to come."""
    is_in_backward: bool = False
    is_irregular: bool = False
    """Whether a collective's backward has run inside the loss, will run in a replay, or was not reached."""
    is_off_route: bool = False
    """Whether a gather had other rows than the route, so that the result is void."""
    _results: dict[str, list[tuple[Tensor, Any]]] = field(default_factory=dict)

    @property
    def is_placeholder(self) -> bool:
        """A rank with no samples still holds one, to take part in the collectives. It must add nothing."""
        return self.samples == 0

    @property
    def checksum(self) -> int:
        """Of the collectives so far, or zero if there were none."""
        return zlib.crc32("".join(self.labels).encode())

    def once(self, label: str, local: Tensor, exchange: Callable[[], Any]) -> Any:
        """The exchange's result. A checkpointed block gets it from memory, since ranks replay at different times."""
        if not is_replaying():
            self.labels.append(label)
            result = exchange()
            self._results.setdefault(label, []).append((local, result))
            self.nodes.append(node := enclosing_node())
            self.is_irregular |= node is not None
            return result
        earlier = [entry for entry in self._results.get(label, []) if entry[0].shape == local.shape]
        if not earlier:
            raise SafedistError(
                f"{label} ran during backward, but not in the forward pass of the same loss function.\n"
                "Run checkpointed blocks inside compute_loss, or inside the function that optimize is given."
            )
        if len(earlier) == 1:
            return earlier[0][1]
        return min(earlier, key=lambda entry: float((entry[0].double() - local.double()).abs().sum()))[1]

    def is_local(self, label: str) -> bool:
        """A checkpoint inside a shared module is replayed outside it, and must find what it found there."""
        return self.is_whole and not (is_replaying() and label in self._results)

    def link(self, token: Tensor) -> None:
        """Notes a small output of the node of the collective that `once` has just run."""
        if not is_replaying():
            self.nodes[-1] = token.grad_fn
            self.tokens.append(token)
            self.unfinished += 1

    def note_backward(self, is_reached: bool) -> None:
        self.unfinished -= 1
        self.is_irregular |= not self.is_in_backward or not (is_reached or self.is_placeholder)


# Not thread-local: on an accelerator, backward may run on another thread.
open_passes: list[ForwardPass] = []


def is_replaying() -> bool:
    return _autograd.is_bw


def current_pass() -> ForwardPass:
    return open_passes[-1] if open_passes else ForwardPass()


@contextmanager
def new_pass(**changes: Any) -> Iterator[ForwardPass]:
    outer = current_pass()
    inherited = {"mode": outer.mode, "samples": outer.samples, "cache": outer.cache, "is_whole": outer.is_whole}
    own = ForwardPass(**inherited | changes)
    open_passes.append(own)
    try:
        yield own
    finally:
        open_passes.pop()
        # The nodes refer to the pass, so this would be a cycle that keeps the activations alive.
        own.nodes, own.tokens, own.anchors, own.likelihoods, own._results = [], [], [], [], {}
