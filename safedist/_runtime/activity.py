"""What this rank is doing, for reports on a rank that is stuck or failing."""

import sysconfig
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

_PACKAGE = Path(__file__).parents[1]
_PYTHONS_OWN = (f"{sysconfig.get_path('stdlib')}/", "<frozen")
# A rank that waits for another is often inside psutil, to see whether that one lives.
_PLUMBING = tuple(f"{Path(str(spec.origin)).parent}/" for spec in map(find_spec, ("torch", "psutil")) if spec)


class Collective(NamedTuple):
    """One of safedist's own that this rank has entered."""

    work: Any
    group: str
    number: int
    """Among those of its group."""
    operation: str
    is_nccl: bool = False

    def is_done(self) -> bool:
        # NCCL's is_completed asks the CUDA driver while it holds the GIL. Behind a stuck collective that call can
        # block, and with it every thread. This future is completed by a thread of torch's own.
        return self.work.get_future_result().done() if self.is_nccl else self.work.is_completed()


@dataclass
class Activity:
    rank: int = 0
    step: int = 0
    phase: str | None = None
    advice: str = ""
    """What to do about a rank that is stuck in this phase."""
    is_compiling: bool = False
    """All ranks compile at the same step, and one may take minutes longer than another."""
    observer: Any = None
    """In a step that is timed or traced, it gets `enter(name)` and `leave()` for each phase. A wait has no name."""
    latest: Collective | None = None
    awaited: Collective | None = None
    on_device: Collective | None = None
    """The latest of NCCL that the device was told to wait for. The host goes on, and may block anywhere later."""
    collectives_entered: dict[str, int] = field(default_factory=dict)
    """For each of safedist's own groups."""

    def describe(self) -> str:
        return f"at step {self.step}, {self.phase or 'outside the trainer'}"

    def unfinished(self, *, is_awaited: bool) -> Collective | None:
        candidates = self.awaited if is_awaited else self.latest, self.on_device
        return next((own for own in candidates if own and not own.is_done()), None)

    def details(self, frame: FrameType | None = None) -> str:
        """The user's own lines, and any advice."""
        return f"{users_frames(frame)}\n{self.advice}".strip("\n")


now = Activity()


@contextmanager
def phase(name: str | None, advice: str = "") -> Iterator[None]:
    outer, now.phase, now.advice = (now.phase, now.advice), name, advice
    if observer := now.observer:
        observer.enter(name)
    try:
        yield
    except BaseException as error:
        # By the time that anything reports the error, the phase has ended.
        vars(error).setdefault("_safedist_activity", now.describe())
        raise
    finally:
        now.phase, now.advice = outer
        if observer:
            observer.leave()


def wait_for(function: Callable[[], Any]) -> Any:
    """Calls a function that waits for the device or for other ranks, so that its time is not taken for work."""
    if not (observer := now.observer):
        return function()
    observer.enter(None)
    try:
        return function()
    finally:
        observer.leave()


def activity_of(error: BaseException) -> str | None:
    return vars(error).get("_safedist_activity")


@cache
def is_users(filename: str) -> bool:
    if filename.startswith(f"{_PACKAGE}/"):
        return filename.startswith(f"{_PACKAGE}/tasks/")
    is_pythons_own = filename.startswith(_PYTHONS_OWN) and "site-packages" not in filename
    return not (is_pythons_own or filename.startswith(_PLUMBING))


def users_frames(frame: FrameType | None = None, most: int = 6) -> str:
    """The innermost frames of the user's own code, as a traceback shows them."""
    stack = reversed(traceback.extract_stack(frame))
    # What lies outside the command is the library that parsed it.
    inside = takewhile(lambda entry: not entry.filename.startswith(f"{_PACKAGE}/_cli/launch/"), stack)
    frames = [entry for entry in inside if is_users(entry.filename)]
    # Python makes the constructors of dataclasses and named tuples from strings, as it does a program given to -c.
    frames = [entry for entry in frames if entry.filename != "<string>"] or frames
    return "".join(traceback.format_list(frames[:most][::-1])).rstrip()
