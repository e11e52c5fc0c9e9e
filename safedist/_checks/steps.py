"""What the checks need from the code that takes steps."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

from safedist._compat import Inventory
from safedist._data.feed import Feed
from safedist._data.parts import Part
from safedist._runtime.signals import Requests
from safedist._step.whole_plan import WholePlan
from safedist._step.window import Window

StandIn = Callable[[Window], None]


@dataclass
class Step:
    parts: list[Part]
    inventory: Inventory | None
    """None where a train_step of the user's may change the model before it calls optimize."""
    stand_in: StandIn | None = None
    """What `optimize` does in place of an update, when a whole step is rehearsed."""
    is_whole: bool = False
    is_train_step: bool = True
    """False where the program calls `optimize` by itself."""
    changes_batches: bool = False
    """Whether `optimize` has been given other batches than train_step was."""
    requests: Requests | None = None
    """Those of all ranks, as of the last update."""


class Steps(Protocol):
    current: Step | None
    whole: WholePlan
    is_optimizing: bool

    @property
    def feed(self) -> Feed: ...

    @property
    def is_custom(self) -> bool: ...

    def stepping(self, parts: list[Part], *, stand_in: StandIn, is_whole: bool) -> AbstractContextManager[Step]: ...

    def rehearse(self, parts: list[Part], stand_in: StandIn) -> None: ...

    def go_whole(self, window: Window) -> None: ...


class Watcher:
    """Follows a real `fit`, as `verify` does. This one does nothing."""

    keeps_the_run = True

    def around_step(self, parts: list[Part]) -> AbstractContextManager[list[Part]]:
        return nullcontext(parts)

    def wrap(self, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Returns what is called in place of a loss function or of `eval_step`."""
        return function

    def after_update(self, window: Window, losses: dict[str, float]) -> None:
        pass
