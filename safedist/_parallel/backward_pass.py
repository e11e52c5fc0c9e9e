"""A backward pass in which every rank runs the same collectives, in one order."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from safedist._compat import zero_gradient_for
from safedist._parallel.forward_pass import current_pass, open_passes
from safedist._runtime.communication import gather_numbers, gather_objects, raise_out_of_step, tag_of


def backward(terms: Iterable[Tensor], *, retain_graph: bool = False) -> None:
    """From the sum of some terms. Every rank calls it, and runs each collective that any rank's terms reach."""
    own = current_pass()
    summands = [] if own.is_placeholder else [term for term in terms if term.requires_grad]
    loss = sum(summands[1:], summands[0]) if summands else None
    starts: dict[Any, Any] = {}
    if _can_run_all():
        loss = _Visit.apply(loss, *own.tokens) if own.tokens else loss
    elif any(other.labels for other in open_passes):
        starts = dict(map(zero_gradient_for, _reached_only_by_others(loss)))
    starts |= {anchor: torch.zeros_like(anchor) for outer in open_passes for anchor in outer.anchors}
    starts |= {} if loss is None else {loss: None}
    own.is_in_backward = True
    try:
        if starts:
            torch.autograd.backward(list(starts), list(starts.values()), retain_graph)
    finally:
        own.is_in_backward = False


def has_collectives_left() -> bool:
    """Whether backward may still communicate, on this rank and so on all."""
    return any(own.labels and (own.unfinished or own.is_irregular) for own in open_passes)


def reaches_every_collective(terms: Iterable[Tensor]) -> bool:
    own = current_pass()
    if own.is_irregular or own.is_placeholder or not own.tokens:
        return not own.is_irregular
    reached: set[Any] = {None}
    for term in terms:
        add_nodes_behind(term.grad_fn, reached)
    return reached.issuperset(own.nodes)


def _can_run_all() -> bool:
    """The ranks then need not ask each other which collectives their losses have reached."""
    own = current_pass()
    is_regular = own.route is not None and own.route.is_regular and not own.is_irregular
    return is_regular and not any(outer.labels for outer in open_passes[:-1])


class _Visit(torch.autograd.Function):
    """Makes backward visit the nodes behind some tensors, without giving them a gradient."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor | None, *tokens: Tensor) -> Tensor:
        ctx.has_loss = loss is not None
        return tokens[0].new_zeros(()) if loss is None else loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient if ctx.has_loss else None, *[None] * (len(ctx.needs_input_grad) - 1)


def _reached_only_by_others(loss: Tensor | None) -> list[Any]:
    """A collective that no rank reaches is left out: its graph may have been freed, or be replayed for nothing."""
    nodes = [node for own in open_passes for node in own.nodes]
    checksum, reached = sum(own.checksum for own in open_passes), {None}
    starts: list[Any] = []
    add_nodes_behind(None if loss is None else loss.grad_fn, reached)
    while True:
        indices = [index for index, node in enumerate(nodes) if node is not None and node in reached]
        checksums, reaches = map(set, zip(*gather_numbers("backward", checksum, tag_of(repr(indices))), strict=True))
        if len(checksums) > 1:
            raise_out_of_step("the end of a forward pass that took other batch-norm layers")
        if len(reaches) == 1:
            return starts
        wanted = {index for theirs in gather_objects("the collectives reached", indices) for index in theirs}
        if any(gather_objects("the collectives reached", any(nodes[index] is None for index in wanted))):
            raise_out_of_step("the backward of a collective that some ranks ran without gradients")
        for node in {nodes[index] for index in wanted} - reached:
            starts.append(node)
            add_nodes_behind(node, reached)


def add_nodes_behind(start: Any, reached: set[Any]) -> None:
    pending = [] if start in reached else [start]
    reached.add(start)
    for node in pending:
        for earlier, _ in node.next_functions:
            if earlier not in reached:
                reached.add(earlier)
                pending.append(earlier)
