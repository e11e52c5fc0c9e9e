"""Signals only ask for a stop; the loop acts on it where every rank can save."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from types import FrameType

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
INTERRUPTED_STATUS = 143


class Interrupted(BaseException):
    """All ranks have learnt that one of them got a signal."""


@dataclass
class Requests:
    stop: bool = False
    interrupt: bool = False


@contextmanager
def signals_noted(requests: Requests) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def note(number: int, frame: FrameType | None) -> None:
        requests.interrupt = True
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


@cache
def exit_with_parent(parent: int) -> None:
    """Ends this process when its launcher is gone, since a killed launcher cannot."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.25)
        os._exit(1)

    threading.Thread(target=watch, name="safedist-parent", daemon=True).start()


def shield_loader_worker() -> None:
    """Keeps a loader's worker alive through a signal to the whole job, so that its rank can finish the step."""
    owner, parent = multiprocessing.parent_process(), os.getppid()
    if owner is None or not hasattr(signal, "sigtimedwait"):
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)

    def watch() -> None:
        while os.getppid() == parent:
            received = signal.sigtimedwait(STOP_SIGNALS, 0.25)
            if received and received.si_pid == owner.pid:
                break
        os._exit(0)

    threading.Thread(target=watch, name="safedist-signals", daemon=True).start()
