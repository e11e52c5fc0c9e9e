"""Tying the life of a rank to that of its launcher, and of a loader's worker to that of its rank."""

import ctypes
import multiprocessing
import os
import signal
import threading
import time
from functools import cache

from safedist._runtime.signals import STOP_SIGNALS

_PR_SET_PDEATHSIG = 1


def die_with_launcher(launcher: int) -> None:
    """For ranks of `safedist launch`. The kernel does it, and so ends even a rank that holds the GIL."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    if os.getppid() != launcher:
        os._exit(1)


@cache
def exit_with_parent(parent: int) -> None:
    """For ranks of any elastic launcher, such as torchrun, which cannot end them once it has been killed."""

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
