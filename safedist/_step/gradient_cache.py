"""Gradient caching (Gao et al. 2021): `all_gather` and `all_sum` over micro-batches that run one after another.

The micro-batches of all ranks count as ranks. Trial passes find what each hands to each collective, and then the
gradient of each term at each collective's result. The real pass gets those results, and carries those gradients into
the model.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, chain
from typing import Any

import torch
from torch import Tensor

from safedist._compat import enclosing_node
from safedist._parallel.backward_pass import add_nodes_behind
from safedist._parallel.exchanges import gather_rows
from safedist._parallel.forward_pass import is_replaying
from safedist._runtime import world
from safedist._runtime.communication import gather_objects, sum_in_place
from safedist._runtime.failures import PeerLostError, is_out_of_memory
from safedist._runtime.fingerprints import is_near
from safedist._step.terms import TermKey, Terms
from safedist.errors import SafedistError

TrialPass = Callable[[int, "EmptyCache"], AbstractContextManager[Terms]]
"""Runs the loss on a micro-batch, from the state that the real pass will find."""


@dataclass
class _CachedCollective:
    """One collective of the loss."""

    is_gather: bool
    result: Tensor
    inputs: list[Tensor]
    """Of this rank's micro-batches."""
    starts: list[int]
    gradients: dict[TermKey, Tensor] = field(default_factory=dict)


class _StaleError(BaseException):
    """The micro-batch has reached a collective whose result is not known yet."""


class EmptyCache:
    """Answers as one process would. It stands in for a filled cache until the loss turns out to need one."""

    def __init__(self, place: tuple[int, int] | None = None) -> None:
        self.place = place
        """The micro-batch's number and that of all micro-batches, which the loss gets as its rank and world size."""
        self.seen: list[tuple[bool, Tensor]] = []

    def exchange(self, x: Tensor, gather: bool) -> Tensor:
        if not is_replaying():
            self.seen.append((gather, x.detach().clone()))
        return x

    def carry(self, terms: Terms) -> None:
        pass

    def for_placeholder(self) -> "EmptyCache":
        return EmptyCache()

    @contextmanager
    def excusing_errors(self) -> Iterator[None]:
        """With only its own rows for an answer, a sound loss may fail."""
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error) or not self.seen:
                raise


class _FilledCache(EmptyCache):
    """Answers the collectives of one micro-batch in one pass."""

    def __init__(
        self, calls: list[_CachedCollective], index: int | None, place: tuple[int, int] | None, is_real: bool
    ) -> None:
        """A placeholder has no `index`. It only gets the results, for what the loss does with them to buffers."""
        super().__init__(place)
        self._calls, self._index, self._is_real = calls, index, is_real
        self.inputs: list[Tensor] = []
        self.results: list[Tensor] = []

    def exchange(self, x: Tensor, gather: bool) -> Tensor:
        if is_replaying():
            pairs = zip(self._calls, self.results, strict=False)
            return next(result.clone() for call, result in pairs if self._is_expected(call, x, gather))
        if enclosing_node() is not None:
            raise SafedistError(
                "micro_batch_size cannot span an all_gather or all_sum inside a reentrant checkpoint.\n"
                "Give the checkpoint use_reentrant=False, or use recompute."
            )
        number = len(self.seen)
        super().exchange(x, gather)
        if number == len(self._calls) or not self._is_expected(self._calls[number], x, gather):
            raise _unsteady(number) if self._is_real else _StaleError
        result = self._calls[number].result.detach()
        self.inputs.append(x)
        self.results.append(result.requires_grad_(not self._is_real and result.is_floating_point()))
        return result.clone()

    def for_placeholder(self) -> EmptyCache:
        return _FilledCache(self._calls, None, self.place, self._is_real)

    def _is_expected(self, call: _CachedCollective, x: Tensor, gather: bool) -> bool:
        if self._index is None:
            return call.is_gather == gather and call.result.shape[gather:] == x.shape[gather:]
        expected = call.inputs[self._index]
        if (call.is_gather, expected.shape, expected.dtype) != (gather, x.shape, x.dtype):
            return False
        # Some kernels add in another order each time.
        return is_near(x, expected, 4 * torch.finfo(x.dtype).eps if x.is_floating_point() else 0)

    def carried(self, key: TermKey) -> Tensor | None:
        """A value whose gradient is that of the term, over all micro-batches, through this micro-batch's inputs."""
        products = []
        for call, x in zip(self._calls, self.inputs, strict=False):
            if key in call.gradients and x.requires_grad and self._index is not None:
                start, gradient = call.starts[self._index], call.gradients[key]
                own = gradient[start : start + len(x)] if call.is_gather else gradient
                products.append((x.to(own.dtype) * own).sum().double())
        return torch.stack(products).sum() if products else None

    def carry(self, terms: Terms) -> None:
        if self._is_real:
            for key in {key for call in self._calls for key in call.gradients}:
                if (carried := self.carried(key)) is not None:
                    terms.carried[key] = carried
            self.inputs.clear()


def fill_caches(
    sizes: list[int], total: int, trial: TrialPass, scale: float, with_gradients: bool, device: torch.device
) -> list[EmptyCache] | None:
    """Returns a cache for each real pass, or None if the loss has no collective. Every rank calls this."""
    sizes = [size for size in sizes if size]
    counts = gather_objects("the numbers of micro-batches", len(sizes))
    places = [(sum(counts[: world.rank()]) + index, sum(counts)) for index in range(len(sizes))]
    calls, rounds = _CachedCollectives(device), 0
    if not calls.join([_first_guess(trial, index) for index in range(len(sizes))], 0):
        return None
    while True:
        answers = [_FilledCache(calls.known, index, place, is_real=False) for index, place in enumerate(places)]
        found = _Found(total, scale, calls.keys if rounds else [], with_gradients)
        for index, (own, size) in enumerate(zip(answers, sizes, strict=True)):
            found.try_one(partial(trial, index, own), own, size)
        if calls.take_changes(answers, found.problem):
            rounds = 0
            continue
        calls.share_gradients(found.gradients)
        # A collective whose input comes from another's result hands its gradient on, one pass for each.
        rounds += 1
        if rounds > max(gather_objects("the depth of the collectives", found.depth)):
            break
    if not sizes:
        return [_FilledCache(calls.known, None, (0, sum(counts)), is_real=True)]
    return [_FilledCache(calls.known, index, place, is_real=True) for index, place in enumerate(places)]


def _first_guess(trial: TrialPass, index: int) -> list[tuple[bool, Tensor]]:
    alone = EmptyCache(place=(0, 1))
    with alone.excusing_errors(), trial(index, alone):
        pass
    return alone.seen


@dataclass
class _Found:
    """What is found in one trial pass over this rank's micro-batches."""

    total: int
    scale: float
    carried_keys: list[TermKey]
    with_gradients: bool
    gradients: dict[tuple[int, TermKey], Any] = field(default_factory=lambda: defaultdict(int))
    """Of each term at the result of each collective."""
    depth: int = 0
    """How many inputs depend on earlier results."""
    problem: Exception | None = None

    def try_one(self, trial: Callable[[], AbstractContextManager[Terms]], answers: _FilledCache, samples: int) -> None:
        try:
            with trial() as terms:
                leaves = {number: result for number, result in enumerate(answers.results) if result.requires_grad}
                if self.with_gradients and leaves:
                    self.depth = max(self.depth, sum(_reaches(x, list(leaves.values())) for x in answers.inputs))
                    for key in {*terms, *self.carried_keys}:
                        share = samples / self.total if key.is_by_share else 1.0
                        roots = [terms[key].total * share] if key in terms else []
                        self._differentiate(key, [*roots, answers.carried(key) if self.carried_keys else None], leaves)
        except _StaleError:
            pass
        except Exception as error:
            if is_out_of_memory(error) or isinstance(error, SafedistError):
                raise
            # It may come from a result that is stale, and then it will not come again.
            self.problem = self.problem or error
        finally:
            # They hold the micro-batch's graph, with all its activations.
            answers.inputs.clear()

    def _differentiate(self, key: TermKey, values: list[Tensor | None], leaves: dict[int, Tensor]) -> None:
        if roots := [value for value in values if value is not None and value.requires_grad]:
            # As in the real backward, so that half precision neither overflows nor rounds to zero.
            factor = self.scale / (self.total if key.kind == "mean" else 1)
            root = torch.stack(roots).sum() * factor
            gradients = torch.autograd.grad(root, list(leaves.values()), retain_graph=True, allow_unused=True)
            for number, gradient in zip(leaves, gradients, strict=True):
                if gradient is not None:
                    self.gradients[number, key] += gradient.to(_wide(gradient)) / factor


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _reaches(x: Tensor, leaves: list[Tensor]) -> bool:
    add_nodes_behind(x.grad_fn, nodes := {None})
    return not {id(getattr(node, "variable", None)) for node in nodes}.isdisjoint(map(id, leaves))


class _CachedCollectives:
    def __init__(self, device: torch.device) -> None:
        self.known: list[_CachedCollective] = []
        self.keys: list[TermKey] = []
        self._device, self._right = device, 0
        """How many results are known to be right."""

    def take_changes(self, answers: list[_FilledCache], problem: Exception | None) -> bool:
        """Returns whether any micro-batch has handed over something new."""
        stale = [len(own.results) for own in answers if len(own.results) < len(own.seen)]
        own = stale, [len(own.seen) for own in answers], problem is not None
        stales, lengths, problems = zip(*gather_objects("the collectives of the micro-batches", own), strict=True)
        if (first := min(chain(*stales), default=None)) is not None:
            if first < self._right:
                raise _unsteady(first)
            return self.join([own.seen for own in answers], first)
        if any(problems):
            raise problem or PeerLostError("another rank's loss has failed on one of its micro-batches.")
        if len(set(chain(*lengths))) > 1:
            raise _out_of_step()
        del self.known[max(chain(*lengths)) :]
        return False

    def join(self, seen: list[list[tuple[bool, Tensor]]], first: int) -> bool:
        """Computes the results from `first` on, as far as the calls agree. Returns whether it got any."""
        del self.known[first:]
        own = [[(gather, tuple(x.shape[gather:]), x.dtype) for gather, x in calls] for calls in seen]
        everyones = [
            layouts for ranks_own in gather_objects("the calls of the micro-batches", own) for layouts in ranks_own
        ]
        for number, layouts in list(enumerate(zip(*everyones, strict=False)))[first:]:
            if len(set(layouts)) > 1:
                break
            self.known.append(self._call([calls[number][1] for calls in seen], *layouts[0]))
        self._right = first + 1
        if len(self.known) == first and any(len(layouts) > first for layouts in everyones):
            raise _out_of_step()
        return len(self.known) > first

    def _call(
        self, inputs: list[Tensor], gather: bool, shape: tuple[int, ...], dtype: torch.dtype
    ) -> _CachedCollective:
        zeros = torch.zeros((0, *shape) if gather else shape, dtype=dtype, device=self._device)
        if not gather:
            total = sum(inputs, zeros.long() if dtype == torch.bool else zeros)
            return _CachedCollective(gather, sum_in_place(total.contiguous(), "graph"), inputs, [0] * len(inputs))
        result, start = gather_rows(torch.cat([zeros, *inputs]))
        return _CachedCollective(gather, result, inputs, list(accumulate(map(len, inputs), initial=start)))

    def share_gradients(self, found: dict[tuple[int, TermKey], Tensor]) -> None:
        slots = sorted({slot for own in gather_objects("the gradients of the results", list(found)) for slot in own})
        for number, key in slots:
            call = self.known[number]
            zeros = torch.zeros_like(call.result, dtype=_wide(call.result))
            call.gradients[key] = sum_in_place((zeros + found.get((number, key), 0)).contiguous(), "graph")
        self.keys = sorted({key for _, key in slots})


def _unsteady(number: int) -> SafedistError:
    return SafedistError(
        f"micro_batch_size runs the loss on each micro-batch several times, and call {number + 1} of all_gather or "
        "all_sum got other values in a later pass.\nThe loss must repeat itself under the same random state: draw "
        "from torch's, NumPy's or Python's global generator, and keep its state in the model or the trainer. "
        "Or use recompute."
    )


def _out_of_step() -> SafedistError:
    return SafedistError(
        "the micro-batches of a batch make different calls of all_gather or all_sum.\n"
        "Each counts as a rank: call them outside any branch, with one row shape and dtype, if need be with no rows."
    )
