"""Finding out whether what evaluation makes of a batch depends on where the batch is cut.

A rank loads two neighbouring parts again, and runs the user's code on them joined, and then apart. It needs no other
rank for that, and the memory of two parts, or of one micro-batch.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from safedist._data.cutting import micro_batch_rows
from safedist._data.feed import Feed
from safedist._data.parts import Part, Place
from safedist._data.walking import is_collection, map_tensors, members_of, tensors_in
from safedist._evaluation.model_state import without_tf32
from safedist._parallel.forward_pass import new_pass
from safedist._runtime import world
from safedist._runtime.failures import is_out_of_memory
from safedist._runtime.fingerprints import fingerprint
from safedist._runtime.randomness import stream_marks, streams_preserved
from safedist._runtime.reach import holds_state, outer_state, reachable
from safedist._runtime.saved_state import SavedState, TensorCopies
from safedist._step.program import Program
from safedist._step.snapshot import LONGEST_CONTAINER, loaders_of
from safedist._wording import brief
from safedist.errors import SafedistError

# A count of hits may agree by chance over a few samples, so small batches are probed until there are enough.
_ENOUGH_SAMPLES, _ENOUGH_NUMBERS, _MOST_BATCHES, _MOST_NEW_SHAPES = 64, 2**17, 4, 2
_LARGEST_TENSOR = 2**22
_TOLERANCES = {2: 2e-2, 4: 1e-4, 8: 1e-5}
"""By the bytes of the coarsest number in sight. Code in float64 often passes through float32, as `MeanMetric` does."""

Evaluate = Callable[[Iterator[Part], str], dict[tuple[str, int], Any]]
"""Runs the user's code on some batches at a precision, and returns what it has left."""


class DependenceError(SafedistError):
    """A result depends on the split. Every rank raises it together."""


class Unchecked(str):
    """A reason that says only that a result may depend on the split."""


class KeptResults:
    """What the user's code keeps outside the model, such as a list of predictions, so that it can run again."""

    def __init__(self, program: Program, roots: list[Any]) -> None:
        def opens(value: Any) -> bool:
            return holds_state(value) and (not isinstance(value, nn.Module) or hasattr(value, "metric_state"))

        values = reachable([*roots, program.trainer, *program.tracked.values()], opens, but=loaders_of(program))
        values += outer_state(values)
        self._state = SavedState([own for own in values if not isinstance(own, Tensor)], LONGEST_CONTAINER)
        tensors = (own for own in values if type(own) is Tensor and own.numel() <= _LARGEST_TENSOR)
        self._tensors = TensorCopies(tensors)

    def undo(self) -> None:
        self._state.restore()
        self._tensors.restore()


class SplitProbe:
    """It chooses some batches as a pass goes by, and probes them afterwards."""

    def __init__(
        self, program: Program, feed: Feed, micro_batch_size: int | None, outcome: Evaluate, roots: list[Any]
    ) -> None:
        self._program, self._feed, self._most, self._outcome, self._roots = (
            program,
            feed,
            micro_batch_size,
            outcome,
            roots,
        )
        self._first: list[Part] = []
        self._chosen: list[Part] = []
        self._shapes: set[Any] = set()
        self._samples = self._numbers = 0

    def note(self, number: int, part: Part) -> None:
        if part.origin is None or len(self._cuts(part)) < 2:
            return
        kept, tensors = part._replace(batch=None), tensors_in(part.batch)
        self._first = self._first or [kept]
        # Padding shows only in a batch whose parts are not all alike.
        shapes = frozenset(tensor.shape[1:] for tensor in tensors)
        is_new = bool(part.samples) and 0 < len(self._shapes) <= _MOST_NEW_SHAPES and shapes not in self._shapes
        self._shapes |= {shapes} if part.samples and len(self._shapes) <= _MOST_NEW_SHAPES else set()
        wants_more = self._samples < _ENOUGH_SAMPLES and self._numbers < _ENOUGH_NUMBERS
        is_own_turn = number % world.size() == world.rank() and len(self._chosen) < _MOST_BATCHES
        if (is_own_turn and wants_more) or is_new:
            self._chosen.append(kept)
            self._samples += 2 * part.samples
            self._numbers += 2 * sum(tensor.numel() for tensor in tensors)

    def finding(self) -> str | None:
        reasons = [reason for part in self._chosen or self._first if (reason := self._probe(part))]
        return min(reasons, key=lambda reason: isinstance(reason, Unchecked), default=None)

    def explain_error(self, part: Part) -> str | None:
        """Returns a reason if the user's code fails on the parts of this batch, and not on the whole."""
        if part.origin is None or len(cuts := self._cuts(part)) < 2:
            return None
        try:
            return self._compare(part, cuts, self._program.config.precision, errors_only=True)
        except Exception:
            return None

    def _cuts(self, part: Part) -> list[range]:
        spans = (Place(rank, world.size(), False).span(part.total) for rank in range(world.size()))
        return [span[rows] for span in spans if span for rows in micro_batch_rows(len(span), self._most)]

    def _probe(self, part: Part) -> str | None:
        cuts, own = self._cuts(part), Place(world.rank(), world.size(), False).span(part.total)
        pair = next((list(pair) for pair in pairwise(cuts) if pair[0].start >= own.start), cuts[-2:])
        if self._most and 1 < self._most < sum(map(len, pair)):
            pair = _halves_of(range(pair[0].start, pair[0].start + self._most))
        halves = _halves_of(pair[0])
        # Under autocast, rounding would hide a small difference, or seem to be one.
        attempts = [(pair, "fp32"), (cuts, self._program.config.precision)]
        while True:
            try:
                return self._compare(part, *attempts.pop(0))
            except Exception as error:
                if is_out_of_memory(error) and len(halves) > 1:
                    attempts, halves = [(halves, "fp32")], []
                if not attempts:
                    return Unchecked(f"it could not be checked ({brief(error)})")

    def _compare(self, part: Part, cuts: list[range], precision: str, *, errors_only: bool = False) -> str | None:
        """Raises what the joined parts raise."""
        joined, has_drawn = self._run(part, [range(cuts[0].start, cuts[-1].stop)], precision)
        try:
            apart, _ = self._run(part, cuts, precision)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return f"it fails on a part of a batch, and not on the whole ({brief(error)})"
        sizes = [own.element_size() for own in self._program.model.parameters() if own.is_floating_point()]
        coarsest = min([*sizes, 8 if precision == "fp32" else 2])
        names = [name for name in joined | apart if not _are_close(joined.get(name), apart.get(name), coarsest)]
        if not names or errors_only:
            return None
        if has_drawn:
            return Unchecked("it draws random numbers")
        return f"{names[0][0]} differs between {cuts[-1].stop - cuts[0].start} samples taken together, and in parts"

    def _run(self, part: Part, cuts: list[range], precision: str) -> tuple[dict[Any, Any], bool]:
        """Also returns whether anything drew from the global random streams."""
        device, start = self._program.device, cuts[0].start
        side_effects = KeptResults(self._program, self._roots)
        try:
            with streams_preserved(device), new_pass(mode="rehearsal"), without_tf32():
                if (samples := self._feed.reload(part, range(start, cuts[-1].stop))) is None:
                    raise SafedistError(f"{self._feed.name} does not give its samples one by one")
                marks = stream_marks(device)
                batches = (samples.cut(range(cut.start - start, cut.stop - start)) for cut in cuts)
                # A ready-made batch is the user's own, and their code may write to it.
                copies = (self._feed.to_device(map_tensors(torch.clone, batch)) for batch in batches)
                parts = (
                    Part(batch, len(cut), part.total, origin=part.origin)
                    for batch, cut in zip(copies, cuts, strict=True)
                )
                outcome = {name: _numbers_in(value) for name, value in self._outcome(parts, precision).items()}
                return outcome, samples.has_drawn or marks != stream_marks(device)
        finally:
            side_effects.undo()


def _halves_of(rows: range) -> list[range]:
    return [half for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :]) if half]


def _numbers_in(value: Any) -> tuple[Tensor, int]:
    """Returns them all in one vector, and the bytes of the coarsest. Anything else stands for its fingerprint."""
    vectors, coarsest = [torch.zeros(0, dtype=torch.float64, device="cpu")], 8
    for leaf in _leaves_of(value):
        is_numeric = isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "biuf"
        if is_numeric or isinstance(leaf, Tensor):
            tensor = torch.from_numpy(np.array(leaf)) if is_numeric else leaf.detach().to_dense().cpu()
            tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
            coarsest = min(coarsest, tensor.element_size()) if tensor.is_floating_point() else coarsest
        else:
            number = leaf if isinstance(leaf, int | float) else fingerprint(leaf) / 2**32
            tensor = torch.tensor(number, dtype=torch.float64, device="cpu")
        vectors.append(tensor.flatten().double())
    return torch.cat(vectors), coarsest


def _leaves_of(value: Any) -> list[Any]:
    members = members_of(value).values()
    return [leaf for member in members for leaf in _leaves_of(member)] if is_collection(value) else [value]


def _are_close(one: Any, other: Any, coarsest: int) -> bool:
    if one is None or other is None or one[0].shape != other[0].shape:
        return False
    tolerance = _TOLERANCES[max(min(coarsest, one[1], other[1]), 2)]
    first, second = (own[0].nan_to_num(0, 0, 0) for own in (one, other))
    limit = tolerance * max(first.norm(), second.norm())
    return torch.equal(one[0].isfinite(), other[0].isfinite()) and bool((first - second).norm() <= limit)
