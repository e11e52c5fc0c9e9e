"""What the hosts tell each other in an update. Each message is sent early, and read once the device has its work."""

from collections.abc import Iterable, Sequence
from functools import reduce
from operator import and_
from typing import NamedTuple

import numpy as np
import torch

from safedist._runtime import world
from safedist._runtime.communication import gather_objects, raise_out_of_step
from safedist._runtime.signals import Requests
from safedist._step.messages import Post
from safedist._step.terms import TermKey
from safedist._step.window import SHAPE_SLOTS, Window
from safedist._wording import by_ranks
from safedist.errors import SafedistError

_BITS = 52


class Flags(NamedTuple):
    """What a rank has met in its forward passes. In a roll call, what any rank has."""

    has_news: bool = False
    """A term, or a collective between micro-batches, that the plan lacks."""
    is_off_route: bool = False
    has_ended: bool = True
    """Whether the loss returned, which it may not do off the route."""
    ran_eagerly: bool = False
    """No compiled graph fitted."""
    ran_partly_compiled: bool = False


class RollCall(NamedTuple):
    """The same on every rank."""

    requests: Requests
    flags: Flags
    terms: list[TermKey]
    """Those that some rank had."""
    shapes: list[tuple[int, ...]]
    """Each rank's `Window.shapes`."""
    lacks_gradient_cache: bool = False


class Rows:
    """A row of integers from each host. They travel as float64, which holds 52 bits."""

    def __init__(self, row: Sequence[int], post: Post) -> None:
        self._rows, self._message = [list(row)], None
        if world.size() > 1:
            table = np.zeros((world.size(), len(row)))
            table[world.rank()] = row
            self._message = post.send(torch.from_numpy(table.reshape(-1)))

    def columns(self) -> list[tuple[int, ...]]:
        if self._message:
            table = self._message.summed().numpy().astype(np.int64)
            self._rows, self._message = table.reshape(world.size(), -1).tolist(), None
        return list(zip(*self._rows, strict=True))


def call_roll(
    window: Window, requests: Requests, flags: Flags, terms: Iterable[TermKey], checksum: int, post: Post
) -> Rows:
    batches = sum(part.digest + part.total for part in window.parts) % 2**32
    digests = batches, window.program.optimizers.digest_of_rates(window.optimizer), checksum
    wishes = requests.wants_stop, requests.interrupt, bool(requests.doubts)
    shapes = [digest % 2**_BITS for digest in window.shapes]
    return Rows([*digests, *shapes, *wishes, *flags, *map(set(terms).__contains__, window.plan.terms)], post)


def read_roll(window: Window, message: Rows) -> RollCall:
    """Raises on every rank if they are not doing the same."""
    batches, rates, checksums, *columns = message.columns()
    shapes, columns = list(zip(*columns[:SHAPE_SLOTS], strict=True)), columns[SHAPE_SLOTS:]
    if len(set(batches)) > 1:
        _refuse_other_batches(window, batches)
    if len(set(rates)) > 1:
        window.program.optimizers.require_equal_settings()
    stop, interrupt, doubt, *rest = map(any, columns)
    flags, present = Flags(*rest[: len(Flags._fields)]), rest[len(Flags._fields) :]
    if len(set(checksums)) > 1 and not flags.is_off_route:
        raise_out_of_step("the end of a forward pass that took other batch-norm layers")
    terms = [key for key, is_present in zip(window.plan.terms, present, strict=True) if is_present]
    return RollCall(Requests(stop, interrupt, doubt), flags, terms, shapes)


def _refuse_other_batches(window: Window, digests: Sequence[int]) -> None:
    seen = list(zip(digests, gather_objects("the sizes of the batches", window.samples), strict=True))
    views = "; ".join(f"{ranks} saw {samples} samples, digest {digest}" for ranks, (digest, samples) in by_ranks(seen))
    raise SafedistError(
        f"the ranks disagree on which samples the global batch holds ({views}).\n"
        "Every rank must build the same loader. A sampler or stream must draw from torch's, NumPy's or Python's global "
        "generator, or from one with a fixed seed. A stream that gives each rank its own samples needs "
        "shards_itself = True."
    )


class Attendance:
    """What the ranks learn only in backward. It is needed before the optimizer only by a rank with idle parameters."""

    def __init__(self, idle: list[bool], is_late: bool, is_irregular: bool, post: Post) -> None:
        self._idle = idle
        words = [_as_word(idle[start : start + _BITS]) for start in range(0, len(idle), _BITS)] if any(idle) else None
        self._message = Rows([is_late, is_irregular, *(words or [0] * -(-len(idle) // _BITS))], post)

    def unused(self) -> list[bool]:
        """For each parameter, whether it was idle on every rank."""
        if not any(self._idle):
            return self._idle
        words = [reduce(and_, column) for column in self._message.columns()[2:]]
        return [bool(words[n // _BITS] >> n % _BITS & 1) for n in range(len(self._idle))]

    def has_late_gradient(self) -> bool:
        return any(self._message.columns()[0])

    def is_irregular(self) -> bool:
        return any(self._message.columns()[1])


def _as_word(flags: list[bool]) -> int:
    return sum(flag << place for place, flag in enumerate(flags))
