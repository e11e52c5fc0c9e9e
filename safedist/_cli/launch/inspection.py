"""What each rank does for `check` and `verify`. They act on the first `fit` of a script, or on a recipe's."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safedist._checks import verify
from safedist._checks.verify import Done, Fit
from safedist._cli.launch.worker import run_script
from safedist._runtime import world
from safedist._runtime.failures import describe
from safedist.errors import SafedistError
from safedist.trainer import SafeTrainer


def check(program: Fit, as_json: bool, result_file: Path) -> None:
    def check_and_end(trainer: Any) -> None:
        report = trainer.check()
        _leave_result(result_file, not report.findings, json.dumps(report.as_dict()) if as_json else str(report))
        raise Done

    with suppress(Done):
        program(check_and_end)


def compare(program: Fit, folder: Path, steps: int, result_file: Path) -> None:
    _leave_result(result_file, *verify.compare(program, folder, steps))


def on_fit(function: str, program: Fit, *arguments: Any) -> None:
    functions: dict[str, Callable[..., None]] = {"check": check, "record": verify.record, "compare": compare}
    with stdout_reserved():
        functions[function](program, *arguments)


def on_script(function: str, command: list[str], *arguments: Any) -> None:
    on_fit(function, lambda take: _run_to_its_fit(command, take), *arguments)


def _run_to_its_fit(command: list[str], take: Callable[[Any], None]) -> None:
    trainers: list[Any] = []

    def take_the_first(trainer: Any) -> None:
        # The script may catch everything, and go on.
        if trainers:
            raise Done
        trainers.append(trainer)
        take(trainer)

    SafeTrainer._before_fit.append(take_the_first)
    try:
        run_script(*command)
    except SystemExit as ending:
        if ending.code and not trainers:
            raise SafedistError(f"{command[0]} exited with {ending.code!r} before it called fit.") from None
    except Exception as error:
        if trainers:
            raise
        raise SafedistError(f"{command[0]} failed by itself, before it called fit: {describe(error)}") from None
    finally:
        SafeTrainer._before_fit.clear()
    if not trainers:
        raise SafedistError(
            f"{command[0]} ended without calling fit on a SafeTrainer, so there is nothing to look at.\n"
            "Give the script that trains, with its arguments after --."
        )


def _leave_result(file: Path, is_sound: bool, text: str) -> None:
    if world.rank() == 0:
        file.write_text(json.dumps({"same": is_sound, "text": text}))


@contextmanager
def stdout_reserved() -> Iterator[None]:
    """Sends all that is printed to stderr, by C++ too, so that stdout can be piped to a reader of JSON."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
