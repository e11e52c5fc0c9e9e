"""The last words of a rank: one report for the job, starting `SafedistError:`."""

import json
import os
import re
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import NoReturn

from safedist._runtime.activity import activity_of, is_users, now
from safedist._wording import printable
from safedist.errors import SafedistError

REPORT_FOLDER_VARIABLE = "SAFEDIST_REPORT_FOLDER"
_LOST_CONNECTION = re.compile(r"Connection (closed|reset) by peer|Broken pipe|remote process exited|Read error \[")

# The watchdog sets this. It offers a report to all ranks, and returns the one that came first.
claim_first: Callable[[str], str] | None = None


class PeerLostError(SafedistError):
    """Another rank has gone. Its own failure, if it had one, is the one to show."""


def is_lost_connection(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and bool(_LOST_CONNECTION.search(str(error)))


def is_out_of_memory(error: BaseException) -> bool:
    words = "out of memory", "can't allocate memory", "_ALLOC_FAILED"
    is_torchs = isinstance(error, RuntimeError) and not isinstance(error, SafedistError)
    is_said = is_torchs and any(word in str(error) for word in words)
    return is_said or isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"


def add_note_once(error: BaseException, topic: str, note: str) -> None:
    """An error may pass several places that would explain it."""
    if topic not in (topics := vars(error).setdefault("_safedist_topics", set())):
        topics.add(topic)
        error.add_note(note)


def describe(error: BaseException) -> str:
    if isinstance(error, SafedistError):
        return str(error)
    trace = traceback.TracebackException.from_exception(error)
    first_own = next((index for index, frame in enumerate(trace.stack) if is_users(frame.filename)), 0)
    trace.stack = traceback.StackSummary.from_list(trace.stack[first_own:])
    where = f" {activity}" if (activity := activity_of(error)) else ""
    return f"rank {now.rank} failed{where}.\n{''.join(trace.format()).rstrip()}"


def deliver(report: str, *, is_cause: bool, is_first: bool = True) -> None:
    """Leaves the report for `safedist launch` to choose from, or prints it if nothing will."""
    text = f"SafedistError: {printable(report)}"
    if folder := os.environ.get(REPORT_FOLDER_VARIABLE):
        with suppress(OSError):
            record = {"text": text, "is_cause": is_cause, "time": time.time()}
            report_file(Path(folder)).write_text(json.dumps(record))
            return
    if is_first:
        print(text, file=sys.stderr, flush=True)


def report_file(folder: Path) -> Path:
    return folder / f"rank-{os.environ.get('LOCAL_RANK', 0)}.json"


def report_error(error: BaseException) -> None:
    report = describe(error)
    is_cause = not (isinstance(error, PeerLostError) or is_lost_connection(error))
    # Ranks that raise the same error have the same text, so the rank tells whose claim won.
    claim = f"{now.rank}\n{report}"
    first = claim_first(claim) if claim_first else claim
    deliver(report if is_cause else first.partition("\n")[2], is_cause=is_cause, is_first=first == claim)


def exit_now(status: int) -> NoReturn:
    """Ends the process without the interpreter's clean-up, which can wait for ever on a collective."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)


def report_uncaught_errors() -> None:
    """Needed again after joining, since torch then wraps the hook, and puts a prefix before each line."""
    if getattr(sys.excepthook, "func", None) is not _report_uncaught:
        sys.excepthook = partial(_report_uncaught, sys.excepthook)


def _report_uncaught(
    previous: Callable[..., object], kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    if isinstance(error, SafedistError) or (claim_first and isinstance(error, Exception)):
        report_error(error)
    else:
        previous(kind, error, trace)
