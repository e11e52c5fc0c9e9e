"""Keeping the ranks' collectives of sharded blocks in one order, with no message where the order is known.

FSDP2 mixes up the weights, or hangs, if ranks call different blocks. So each rank remembers what followed what in
earlier steps. It goes on without a word where only one thing has ever come next, and asks the others anywhere else.
A rank that leaves the known order alone thus enters no wrong collective: it waits, and the watchdog reports why.
"""

from collections import defaultdict
from collections.abc import Hashable

from safedist._runtime.activity import phase
from safedist._runtime.communication import gather_objects
from safedist._wording import table_by_ranks
from safedist.errors import SafedistError

_CURE = (
    "In training under shard='model', every rank must call the same blocks in the same order. Give shard_blocks only "
    "blocks that every rank calls, such as the layer around some experts, or set shard='optimizer'."
)
_END = "call no further block"


class CollectiveOrder:
    def __init__(self) -> None:
        self._successors: dict[Hashable, set[str]] = defaultdict(set)
        self.start(None)

    def start(self, section: Hashable) -> None:
        """Begins a section of a step. Those of one name are expected to take the same collectives."""
        self.section, self._count, self._latest = section, 0, ""

    def end(self) -> None:
        self.follow(_END)

    def follow(self, action: str) -> None:
        """Returns if `action` is what every rank does next."""
        known = self._successors[self.section, self._count, self._latest]
        if known != {action}:
            require_everywhere(action)
            known.add(action)
        self._count, self._latest = self._count + 1, action


def require_everywhere(action: str) -> None:
    with phase(f"about to {action}", advice=_CURE):
        actions = gather_objects("the next sharded block", f"is about to {action}")
    if len(set(actions)) > 1:
        raise SafedistError(f"the ranks call different sharded blocks.\n{table_by_ranks(actions)}\n{_CURE}")
