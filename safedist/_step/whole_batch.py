"""The whole batch: every rank runs the loss as one process would, and shares out the modules that work row by row.

Outside those modules all ranks hold the same values, and the same gradients: one process's, over the number of ranks.
So the sum over the ranks is right for the weights there. Inside, a rank has its own rows and their true gradients.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from safedist._compat import forwards_replaced
from safedist._data.cutting import micro_batch_rows
from safedist._data.parts import Part, part_sizes
from safedist._data.walking import is_collection, map_tensors
from safedist._parallel.forward_pass import current_pass, is_replaying
from safedist._runtime import world
from safedist._runtime.communication import gather_numbers, tag_of
from safedist._runtime.randomness import shared_stream, stream_marks
from safedist._runtime.saved_state import attributes_set
from safedist._step.recompute import recomputer
from safedist._step.rehearsal import uncompiled
from safedist._step.whole_plan import Rule, Rules
from safedist._step.whole_rows import join_rows, own_rows, own_use
from safedist._step.window import Window


class Call:
    """The arguments of a module, seen as rows along one axis."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], axis: int) -> None:
        self.args, self.kwargs, self.axis = args, kwargs, axis
        self.tensors = tensors_of((args, kwargs))
        self.rows = next((tensor.shape[axis] for tensor in self.tensors if tensor.ndim > axis), 0)

    def has_rows(self, tensor: Tensor) -> bool:
        return tensor.ndim > self.axis and tensor.shape[self.axis] == self.rows

    def signature(self, module: nn.Module) -> str:
        """Calls that have the same one differ only in their sizes and values."""
        given = (*enumerate(self.args), *self.kwargs.items())
        flags = [(key, value) for key, value in given if isinstance(value, bool | str | None)]
        return repr((self.axis, module.training, flags, [(own.ndim, self.has_rows(own)) for own in self.tensors]))

    def mapped(self, cut: Callable[[Tensor], Tensor], other: Callable[[Tensor], Tensor] = lambda own: own) -> "Call":
        """Applies `cut` to the tensors that have the rows, and `other` to the rest."""
        tensors = [(cut if self.has_rows(tensor) else other)(tensor) for tensor in self.tensors]
        args, kwargs = with_tensors((self.args, self.kwargs), tensors)
        return Call(args, kwargs, self.axis)

    def narrowed(self, rows: slice) -> "Call":
        return self.mapped(lambda tensor: tensor.narrow(self.axis, rows.start, rows.stop - rows.start).clone())


def tensors_of(value: Any) -> list[Tensor]:
    """Returns those in its collections. Any other object, such as a cache of keys, must stay the one that it is."""
    found: list[Any] = []
    map_tensors(lambda leaf: found.append(leaf) or leaf, value, _is_opaque)  # type: ignore[func-returns-value]
    return [leaf for leaf in found if isinstance(leaf, Tensor)]


def with_tensors(value: Any, tensors: list[Tensor]) -> Any:
    replacements = iter(tensors)
    return map_tensors(lambda leaf: next(replacements) if isinstance(leaf, Tensor) else leaf, value, _is_opaque)


def _is_opaque(value: Any) -> bool:
    return not is_collection(value)


class _Scope(NamedTuple):
    window: Window
    micro_batches: int
    """Into how many a rank cuts its rows. Each is recomputed in backward, so that one at a time has activations."""
    recomputed: Callable[..., Any]


@dataclass
class Sharing:
    """Shares out the calls that have a rule. Any other runs whole, which is slower and still right."""

    modules: Mapping[str, nn.Module]
    rules: Rules
    has_frozen_rng: bool = False
    """A check's draws do not depend on the stream, and it must still see a seed that the program has set."""
    joined: dict[str, int] = field(default_factory=dict)
    """The bytes of each module's joined results, over all passes."""
    misfits: set[str] = field(default_factory=set)
    """The modules whose results could not be joined. A pass that has met one is void."""
    has_met_new_call: bool = False
    _shared_calls: set[tuple[str, int]] = field(default_factory=set)

    def names(self) -> list[str]:
        return [name for name, own in self.rules.calls.items() if any(own.values()) and name in self.modules]

    @contextmanager
    def around_pass(self, window: Window, part: Part) -> Iterator[None]:
        self._shared_calls, current_pass().hides_ranks = set(), self.rules.gathers
        modules = {name: self.modules[name] for name in self.names()}
        micro_batches = len(micro_batch_rows(-(-part.total // world.size()), window.micro_batch_size.samples))
        with uncompiled(), recomputer(list(modules.values()) if micro_batches > 1 else []) as recomputed:
            scope = _Scope(window, micro_batches, recomputed)
            with forwards_replaced({own: partial(self._forward, scope, n, own.forward) for n, own in modules.items()}):
                yield

    def rule_for(self, window: Window, name: str, forward: Any, args: Any, kwargs: Any) -> tuple[Rule, Call] | None:
        rules, is_known = self.rules.calls[name], False
        for axis in (0, 1):
            call = Call(args, kwargs, axis)
            signature = call.signature(self.modules[name])
            if (rule := rules.get(signature)) and call.rows >= world.size():
                return rule, call
            is_known |= signature in rules
        self.has_met_new_call |= not is_known
        return None

    def _forward(self, scope: _Scope, name: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        found = self.rule_for(scope.window, name, forward, args, kwargs) if current_pass().is_whole else None
        if found is None:
            return forward(*args, **kwargs)
        rule, call = found
        # A checkpoint inside a shared module replays this rank's rows, when the pass is whole again.
        if is_replaying() and (name, call.rows) not in self._shared_calls:
            return forward(*args, **kwargs)
        self._shared_calls.add((name, call.rows))
        sizes = list(part_sizes(call.rows, world.size()))
        # With sharded weights, every rank must gather the same blocks.
        micro_batches = min(scope.micro_batches, sizes[-1 if scope.window.strategy.divides_gradients else world.rank()])
        own = call.mapped(partial(own_rows, axis=rule.axis, sizes=sizes), own_use)
        with self._as_own_rank(scope.window, name) as has_drawn:
            run = forward if micro_batches == 1 else partial(scope.recomputed, self.modules[name], forward)
            result = _in_micro_batches(run, own, rule, micro_batches)
            outputs = tensors_of(result)
            layout = _layout_of(outputs, rule, own.rows)
            facts = gather_numbers(f"the shared module {name}", tag_of(repr(layout)), has_drawn())
        if layout is None or len({tag for tag, _ in facts}) > 1:
            self.misfits.add(name)
            return forward(*args, **kwargs)
        if any(drew for _, drew in facts):
            # The next call must get another seed.
            torch.rand((), device="cpu")
        self.joined.setdefault(name, 0)
        for index, axis in enumerate(rule.joins):
            if axis is not None:
                # A result may have several rows for each that the module was given.
                each = outputs[index].shape[axis] // own.rows
                outputs[index] = join_rows(outputs[index], axis, [each * size for size in sizes])
                self.joined[name] += 0 if is_replaying() else outputs[index].nbytes
        return with_tensors(result, outputs)

    @contextmanager
    def _as_own_rank(self, window: Window, name: str) -> Iterator[Callable[[], bool]]:
        """In here collectives span the ranks, and each has its own random stream. Yields a test of its having moved."""
        device = window.device
        with attributes_set(current_pass(), is_whole=False):
            if self.has_frozen_rng:
                yield lambda: False
                return
            # The seed follows the outer stream, which a checkpoint restores for its replay.
            with shared_stream(device, stream_marks()["torch"], window.step, name, world.rank()):
                before = stream_marks(device)
                yield lambda: stream_marks(device) != before


def _in_micro_batches(run: Callable[..., Any], call: Call, rule: Rule, number: int) -> Any:
    if number == 1:
        return run(*call.args, **call.kwargs)
    cuts = (call.narrowed(slice(call.rows * n // number, call.rows * (n + 1) // number)) for n in range(number))
    results = [run(*cut.args, **cut.kwargs) for cut in cuts]
    columns = zip(zip(*map(tensors_of, results), strict=True), rule.joins, strict=True)
    return with_tensors(results[0], [own[0] if axis is None else torch.cat(own, axis) for own, axis in columns])


def _layout_of(outputs: list[Tensor], rule: Rule, rows: int) -> list[Any] | None:
    """Returns what must be equal on all ranks for their results to be joined, or None if the rule does not fit."""
    if len(outputs) != len(rule.joins):
        return None
    layout = []
    for tensor, axis in zip(outputs, rule.joins, strict=True):
        shape = list(tensor.shape)
        if axis is not None:
            if axis >= len(shape) or shape[axis] % rows:
                return None
            shape[axis] //= rows
        layout.append((shape, tensor.dtype, tensor.requires_grad))
    return layout
