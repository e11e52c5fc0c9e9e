"""The collectives of a forward pass, and a backward pass in which every rank runs theirs, in one order."""

import bisect
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from safedist._compat import PythonNode, creation_number, enclosing_node, zero_gradient_for
from safedist._runtime.communication import gather_numbers, gather_objects, raise_out_of_step, tag_of
from safedist.errors import SafedistError

_autograd = ModuleTracker()
_UNUSED = 2**63


@dataclass
class ForwardPass:
    mode: Literal["real", "rehearsal", "evaluation"] = "real"
    samples: int = 1
    """Of this rank, in the batch at hand."""
    relay: Any = None
    """That of the micro-batch at hand, if there are any."""
    mixes_samples: bool = False
    """Whether `all_gather` or `all_sum` was called, which one process notes too."""
    checksum: int = 0
    """Of the collectives so far, or zero if there were none."""
    nodes: list[Any] = field(default_factory=list)
    """For each collective, the node that runs its backward: its own, that of a reentrant checkpoint, or None."""
    spans: list[tuple[int, int, Any]] = field(default_factory=list)
    """For each call of a sharded block, the creation numbers of its nodes, and the block."""
    _results: dict[str, list[tuple[Tensor, Any]]] = field(default_factory=dict)

    @property
    def is_placeholder(self) -> bool:
        """A rank with no samples still holds one, to take part in the collectives. It must add nothing."""
        return self.samples == 0

    def once(self, label: str, local: Tensor, exchange: Callable[[], Any]) -> Any:
        """The exchange's result. A checkpointed block gets it from memory, since ranks replay at different times."""
        if not is_replaying():
            self.checksum = zlib.crc32(label.encode(), self.checksum) or 1
            result = exchange()
            self._results.setdefault(label, []).append((local, result))
            self.nodes.append(enclosing_node())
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

    def link(self, result: Tensor) -> Tensor:
        """Notes the node of the collective that `once` has just run."""
        if not is_replaying():
            self.nodes[-1] = result.grad_fn
        return result


# Not thread-local: on an accelerator, backward may run on another thread.
_tapes: list[ForwardPass] = []


def is_replaying() -> bool:
    return _autograd.is_bw


def current_pass() -> ForwardPass:
    return _tapes[-1] if _tapes else ForwardPass()


@contextmanager
def new_pass(**changes: Any) -> Iterator[ForwardPass]:
    outer = current_pass()
    inherited = {"mode": outer.mode, "samples": outer.samples, "relay": outer.relay}
    _tapes.append(tape := ForwardPass(**inherited | changes))
    try:
        yield tape
    finally:
        _tapes.pop()
        # The nodes refer to the tape, so this would be a cycle that keeps the activations alive.
        tape.nodes.clear()
        tape.spans.clear()
        tape._results.clear()


class Backward:
    """A backward pass from the sum of some terms. Every rank builds one, and runs it.

    A collective that any rank's loss reaches must run on all. One that none reaches must run on none: its graph may
    have been freed, or be that of a checkpointed block which would be replayed for nothing.
    """

    def __init__(self, terms: Iterable[Tensor], accumulators: Sequence[Any] = (), strictly: bool = False) -> None:
        """With `strictly`, no function written in Python is trusted to show all of its gradients."""
        self._is_strict = strictly
        summands = [] if current_pass().is_placeholder else [term for term in terms if term.requires_grad]
        self.loss = sum(summands[1:], summands[0]) if summands else None
        self.keeps_order = True
        """Whether gradients may be sent as they get ready, with one order of collectives on every rank."""
        self._other_starts: list[Any] = []
        self._earliest_use: dict[Any, int] = dict.fromkeys(accumulators, _UNUSED)
        self._reached: set[Any] = {None}
        communicates = any(tape.checksum for tape in _tapes)
        spans = [span for tape in _tapes for span in tape.spans]
        if self.loss is not None and (accumulators or communicates or spans):
            self._walk(self.loss.grad_fn, timed=communicates)
        if communicates:
            self._agree([node for tape in _tapes for node in tape.nodes])
        if spans:
            self._announce(spans)

    def run(self, *, retain_graph: bool = False) -> None:
        starts: dict[Any, Any] = dict(map(zero_gradient_for, self._other_starts))
        starts |= {} if self.loss is None else {self.loss: None}
        if starts:
            torch.autograd.backward(list(starts), list(starts.values()), retain_graph)

    def missed(self) -> list[bool] | None:
        """Which of the accumulators lie outside the graph, or None if only running it can tell."""
        if self.loss is None or self.loss.grad_fn is None or self._other_starts:
            return None
        missed = [node not in self._reached for node in self._earliest_use]
        # A function written in Python may run a backward of its own, so that a gradient arrives unseen or twice.
        kinds = [kind for kind in set(map(type, self._reached)) if issubclass(kind, PythonNode)]
        opaque = [kind.__name__.lower() for kind in kinds if not kind.__module__.startswith(str(__package__))]
        return None if opaque and (self._is_strict or any(missed) or "checkpoint" in " ".join(opaque)) else missed

    def _walk(self, start: Any, timed: bool = True) -> None:
        reached, uses = self._reached, self._earliest_use
        pending = [] if start in reached else [start]
        reached.add(start)
        for node in pending:
            for earlier, _ in node.next_functions:
                if timed and earlier in uses:
                    uses[earlier] = min(uses[earlier], creation_number(node))
                if earlier not in reached:
                    reached.add(earlier)
                    pending.append(earlier)

    def _announce(self, spans: list[tuple[int, int, Any]]) -> None:
        """FSDP2 watches a block's outputs, but backward may enter elsewhere: at a loss that the block has kept."""
        nodes = sorted(self._reached - {None}, key=creation_number)
        earlier = None
        for start, end, block in sorted(spans, key=lambda span: span[0]):
            after = bisect.bisect_left(nodes, end, key=creation_number)
            if after and creation_number(nodes[after - 1]) >= start:
                block.gather_before(nodes[after - 1], and_then=earlier)
                earlier = block

    def _agree(self, nodes: list[Any]) -> None:
        while True:
            own = [index for index, node in enumerate(nodes) if node is not None and node in self._reached]
            numbers = sorted(creation_number(nodes[index]) for index in own)
            # Between which two collectives each gradient gets ready.
            order = [bisect.bisect(numbers, use) for use in self._earliest_use.values()]
            is_plain = bool(order) and self.missed() is not None
            facts = sum(tape.checksum for tape in _tapes), tag_of(repr(own)), tag_of(repr(order)) if is_plain else -1
            checksums, reaches, orders = map(set, zip(*gather_numbers("backward", *facts), strict=True))
            if len(checksums) > 1:
                raise_out_of_step("the end of a forward pass that took other batch-norm layers")
            if len(reaches) == 1:
                self.keeps_order = len(orders) == 1 and is_plain
                return
            wanted = {index for indices in gather_objects("the collectives reached", own) for index in indices}
            if any(gather_objects("the collectives reached", any(nodes[index] is None for index in wanted))):
                raise_out_of_step("the backward of a collective that some ranks ran without gradients")
            for node in {nodes[index] for index in wanted} - self._reached:
                self._other_starts.append(node)
                self._walk(node)
