"""Running the `safedist` command on the toy project, and what a plain loop makes of that project."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
import torch
from safetensors.torch import load_file

from tests.ranks import CONTEXT, free_port, kill_tree

SAFEDIST = (sys.executable, "-m", "safedist")


def without_extras():
    """The variable that keeps scipy and transformers from a new Python process, which then starts sooner."""
    return {"PYTHONPATH": f"{Path(__file__).with_name('without_extras')}{os.pathsep}{os.environ['PYTHONPATH']}"}


def torchrun():
    """The command on two ranks of plain torchrun, on loopback."""
    flags = ("--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}")
    return ("env", "GLOO_SOCKET_IFNAME=lo", sys.executable, "-m", "torch.distributed.run", *flags, *SAFEDIST[1:])


class Result(NamedTuple):
    status: int
    stdout: str
    stderr: str


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A working folder that holds toy.py and toy.yaml."""
    folder = shutil.copytree(Path(__file__).parent / "project", tmp_path / "project")
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield folder
    sys.modules.pop("toy", None)


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.05)


class Command:
    """A command in a session of its own. A mark in its environment finds every process that it has started."""

    def __init__(self, arguments, program, folder, on_terminal=False):
        self.mark = uuid.uuid4().hex
        self._stdout, self._stderr = folder / f"{self.mark}.out", folder / f"{self.mark}.err"
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        environment = os.environ | {"TEST_MARK": self.mark, "PATH": path, "TMPDIR": str(folder), "TERM": "xterm"}
        environment |= without_extras()
        self.terminal = None
        with self._stdout.open("w") as stdout, self._stderr.open("w") as stderr, ExitStack() as opened:
            session, streams = ["setsid"], {"stdin": subprocess.DEVNULL, "stderr": stderr}
            if on_terminal:
                ours, theirs = os.openpty()
                opened.callback(os.close, theirs)
                os.set_blocking(ours, False)
                self.terminal = os.fdopen(ours, "r+b", buffering=0)
                # Tests that run under nohup would hand down an ignored SIGHUP.
                session = ["setsid", "--ctty", "env", "--default-signal=HUP"]
                streams = {"stdin": theirs, "stderr": theirs}
            line = [*session, *program, *map(str, arguments)]
            self.process = subprocess.Popen(line, stdout=stdout, env=environment, **streams)

    @property
    def stderr(self):
        if self.terminal and not self.terminal.closed:
            # Reading a terminal whose other side has closed is an error, not an end.
            with self._stderr.open("ab") as shown, suppress(OSError):
                while chunk := self.terminal.read(4096):
                    shown.write(chunk)
        return self._stderr.read_text(errors="replace")

    def processes(self):
        found = psutil.process_iter(["environ"])
        return [process for process in found if (process.info["environ"] or {}).get("TEST_MARK") == self.mark]

    def wait_for(self, *files):
        wait_until(lambda: all(Path(file).exists() for file in files) or self.process.poll() is not None)
        assert self.process.poll() is None, self.stderr

    def finish(self, seconds=120):
        """Waits for the end, and checks that no process is left."""
        status = self.process.wait(seconds)
        wait_until(lambda: not self.processes(), seconds=5)
        return Result(status, self._stdout.read_text(), self.stderr)

    def kill(self):
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        self.process.wait()
        if self.terminal:
            self.terminal.close()


@pytest.fixture
def start(project, tmp_path):
    """`start(*arguments)` starts `safedist`, or another `program`, in the working folder."""
    commands = []

    def start_command(*arguments, program=SAFEDIST, on_terminal=False):
        commands.append(Command(arguments, program, tmp_path, on_terminal))
        return commands[-1]

    yield start_command
    for command in commands:
        command.kill()


def _main(arguments, folder, outputs):
    from safedist._cli.commands import main

    os.chdir(folder)
    os.environ.update(without_extras())
    for number, path in enumerate(outputs, start=1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), number)
    sys.argv = ["safedist", *arguments]
    main()


def safedist(*arguments):
    """Runs the command in a process that has torch imported already, which saves seconds."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, "out"), Path(folder, "err")]
        process = CONTEXT.Process(target=_main, args=(list(map(str, arguments)), os.getcwd(), outputs))
        process.start()
        process.join(120)
        if process.is_alive():
            kill_tree(process.pid)
        return Result(process.exitcode, *(path.read_text() for path in outputs))


def plain_model(steps):
    """The model of toy.yaml after an ordinary PyTorch loop, and its mean squared error."""
    from tests.cli.project.toy import Network, Points

    loader = Points(".").train_loader
    torch.manual_seed(0)
    model, batches = Network(4), list(loader)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for step in range(steps):
        inputs, targets = batches[step % len(batches)]
        optimizer.zero_grad()
        (model(inputs) - targets).square().mean().backward()
        optimizer.step()
    inputs, targets = loader.dataset.tensors
    return model, (model(inputs) - targets).square().mean().item()


def assert_trained_as_a_plain_loop(run, steps):
    expected = plain_model(steps)[0].state_dict()
    torch.testing.assert_close(load_file(Path(run, "model.safetensors")), dict(expected), rtol=0, atol=1e-9)


def seconds_since_last_step(folder="."):
    return time.time() - max(file.stat().st_mtime for file in Path(folder).glob("steps-*"))


def steps_taken(folder=".", rank=0):
    return [int(line) for line in Path(folder, f"steps-{rank}").read_text().split()]
