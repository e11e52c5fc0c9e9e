"""Signals only ask for a stop; the loop acts on it where every rank can save."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
INTERRUPTED_STATUS = 143


class Interrupted(BaseException):
    """All ranks have learnt that one of them got a signal."""


@dataclass
class Requests:
    stop: bool = False
    interrupt: bool = False
    doubt: bool = False
    """Whether the ranks' weights should be compared."""
    deadline: float = math.inf
    doubts: set[str] = field(default_factory=set)
    """What has happened on this rank that may have set the ranks' weights apart."""

    @property
    def wants_stop(self) -> bool:
        return self.stop or time.monotonic() >= self.deadline


@contextmanager
def signals_noted(requests: Requests) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    received: list[int] = []

    def note(number: int, frame: FrameType | None) -> None:
        requests.interrupt = True
        received.append(number)
        if number == signal.SIGINT:
            # The default action ends the process even while it waits inside a collective.
            signal.signal(signal.SIGINT, signal.SIG_DFL)

    previous = {number: signal.signal(number, note) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        requests.interrupt = False
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
    if received:
        # It came after the ranks last asked each other, and all is saved.
        raise SystemExit(INTERRUPTED_STATUS)
