"""One rank of a launch: runs its job, and ends with a status and at most one report."""

import gc
import os
import pickle
import runpy
import signal
import sys
import warnings
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from safedist._runtime import notices
from safedist._runtime.activity import now
from safedist._runtime.failures import exit_now, report_error
from safedist._runtime.lifetime import die_with_launcher
from safedist._runtime.signals import INTERRUPTED_STATUS, STOP_SIGNALS
from safedist.errors import SafedistWarning

# Not `python -m`, which would search the working folder first. It may be a stranger's run.
_START = "import runpy, sys; sys.path.append(sys.argv.pop(1)); runpy.run_module(sys.argv.pop(1), run_name='__main__')"
COMMAND = (sys.executable, "-u", "-P", "-c", _START, str(Path(__file__).parents[3]), __name__)


class Job(NamedTuple):
    """A call for each rank to make. The function goes by name, since its module may import torch."""

    module: str
    function: str
    arguments: tuple[Any, ...]


def perform(job: Job) -> None:
    _show_warnings_plainly()
    now.rank = int(os.environ.get("RANK", 0))
    try:
        getattr(import_quickly(job.module), job.function)(*job.arguments)
    except KeyboardInterrupt:
        raise SystemExit(INTERRUPTED_STATUS) from None
    except Exception as error:
        report_error(error)
        exit_now(1)


def import_quickly(name: str) -> ModuleType:
    """Imports with the garbage collector off. It would spend seconds on torch's objects, which live until exit."""
    gc.disable()
    try:
        return import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def run_script(script: str, *arguments: str) -> None:
    sys.argv = [script, *arguments]
    sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    runpy.run_path(os.path.abspath(script), run_name="__main__")


def _show_warnings_plainly() -> None:
    standard = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
        if not issubclass(category, SafedistWarning):
            return standard(message, category, *place, **more)
        # Those of the data and the tasks belong in the report too.
        notices.show_warning(str(message))

    warnings.showwarning = show


def exit_on_signals() -> None:
    """Outside `fit` there is nothing to save. `fit` has handlers of its own."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: sys.exit(INTERRUPTED_STATUS))
    # A closed terminal is one more way to ask for a stop, except under nohup.
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))


if __name__ == "__main__":
    launcher, job_file = sys.argv[1:]
    die_with_launcher(int(launcher))
    perform(Job(*pickle.loads(Path(job_file).read_bytes())))
