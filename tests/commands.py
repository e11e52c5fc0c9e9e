"""The `safedist` command on ranks that are running already, as under torchrun, without the seconds of a launch."""

import itertools
import os
import runpy
import signal
import sys
import tempfile
import warnings
from contextlib import ExitStack, chdir, redirect_stderr, redirect_stdout
from pathlib import Path

import pytest
from torch.optim.optimizer import register_optimizer_step_post_hook

from safedist._cli.recipe.building import Builder
from tests.cli.harness import Result
from tests.ranks import own_rank


def _signal_after(updates):
    count = itertools.count(1)

    def hook(*_):
        if next(count) == updates:
            signal.raise_signal(signal.SIGTERM)

    return register_optimizer_step_post_hook(hook)


def _command(arguments, folder, outputs, stop_after):
    with ExitStack() as stack:
        stack.enter_context(chdir(folder))
        stack.enter_context(warnings.catch_warnings())
        for redirect, name in ((redirect_stdout, "out"), (redirect_stderr, "err")):
            stack.enter_context(redirect(stack.enter_context(open(outputs / f"{own_rank()}.{name}", "w", buffering=1))))
        if stop_after and own_rank() == int(os.environ["WORLD_SIZE"]) - 1:
            stack.enter_context(_signal_after(stop_after))
        sys.argv = ["safedist", *arguments]
        try:
            runpy.run_module("safedist", run_name="__main__")
        except SystemExit as ending:
            return ending.code or 0
    return 0


def command(ranks, *arguments, stop_after=None):
    """Rank 0's stdout, and all ranks' stderr. The last rank gets SIGTERM in update number `stop_after`.

    The command keeps its signal handlers and its allocator's settings, so give it ranks from `command_pools`.
    """
    with tempfile.TemporaryDirectory() as name:
        outputs = Path(name)

        def stderr():
            return "".join(path.read_text() for path in sorted(outputs.glob("*.err")))

        try:
            statuses = ranks.run(_command, list(map(str, arguments)), os.getcwd(), outputs, stop_after)
        except (EOFError, ConnectionResetError):
            pytest.fail(f"safedist {arguments[0]} ended a rank:\n{stderr()}", pytrace=False)
        assert len(set(statuses)) == 1, statuses
        return Result(statuses[0], (outputs / "0.out").read_text(), stderr())


def succeed(ranks, *arguments):
    """The stdout of a command that must end well and warn of nothing."""
    done = command(ranks, *arguments)
    assert done.status == 0 and "Warning" not in done.stderr, done
    return done.stdout


def build_trainer(recipe):
    return Builder(recipe).trainer()
