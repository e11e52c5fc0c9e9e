"""Stopping a launch, and launches beside each other."""

import json
import re
import signal
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.cli.harness import assert_trained_as_a_plain_loop, safedist, steps_taken, torchrun, wait_until

SLOW = ("launch", "toy.yaml", "trainer.pause=0.5", "run.max_steps=40", "run.checkpoint_every=100")
WAITER = """
import ctypes, json, os, pathlib, signal, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
import beside
facts = [sys.argv[1:], __name__, os.environ["MASTER_PORT"]]
pathlib.Path(f"{sys.argv[1]}-{os.environ['RANK']}").write_text(json.dumps(facts))
if sys.argv[1] == "wedged":
    ctypes.PyDLL(None).sleep(600)
while not os.path.exists("go"):
    time.sleep(0.05)
"""


def assert_resumes_where_it_stopped():
    (checkpoint,) = Path("run/checkpoints").glob("step-*")
    assert checkpoint.name == f"step-{len(steps_taken()):08}"
    assert 3 < len(steps_taken()) < 40
    resumed = safedist("launch", "toy.yaml", "run.max_steps=40", "run.resume_settings=new", "--resume", "auto")
    assert resumed.status == 0, resumed.stderr
    assert steps_taken() == list(range(40))
    assert_trained_as_a_plain_loop("run", 40)


def assert_saves(job):
    status, _, stderr = job.finish()
    assert status == 143, stderr
    assert "Error" not in stderr
    assert_resumes_where_it_stopped()
    return stderr


def test_sigterm_to_every_process_saves_though_the_loader_has_workers(start):
    job = start(*SLOW, "data.workers=1", "--nproc", 2)
    job.wait_for("training-0", "training-1")
    # As Slurm does.
    for process in job.processes():
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    assert_saves(job)


def test_second_job_on_the_folder_is_refused_and_sigusr1_saves_the_first(start):
    job = start(*SLOW, "--nproc", 2)
    job.wait_for("training-0")
    second = safedist(*SLOW, "--resume", "auto")
    assert (second.status, "run is in use by another live job" in second.stderr) == (1, True), second.stderr
    job.process.send_signal(signal.SIGUSR1)
    assert "\x1b" not in assert_saves(job)


def test_terminal_shows_a_bar_and_ctrl_c_saves(start):
    job = start(*SLOW, "--nproc", 2, on_terminal=True)
    wait_until(lambda: re.search(r"[4-9]/40\S* \S*━", job.stderr) or job.process.poll())
    job.terminal.write(b"\x03")
    shown = assert_saves(job)
    assert "Ctrl-C again" in shown
    assert "samples_per_second" not in shown


def test_closed_terminal_saves_a_single_process(start):
    job = start(*SLOW, "data.workers=1", on_terminal=True)
    job.wait_for("training-0")
    job.terminal.close()
    assert_saves(job)


@pytest.mark.long
def test_sigterm_saves_under_plain_torchrun(start):
    job = start(*SLOW, program=torchrun())
    job.wait_for("training-0", "training-1")
    job.process.terminate()
    assert job.finish().status != 0
    assert_resumes_where_it_stopped()


@pytest.fixture
def waiting(start):
    """`waiting(name)` starts two ranks of a script that ignores SIGTERM, and waits for a file called `go`."""
    Path("scripts").mkdir()
    Path("scripts/wait.py").write_text(WAITER)
    Path("scripts/beside.py").touch()
    return lambda name: start("launch", "scripts/wait.py", "--nproc", 2, "--", name, "--nproc", "a b")


def test_second_ctrl_c_stops_at_once(waiting):
    job = waiting("job")
    job.wait_for("job-0", "job-1")
    job.process.send_signal(signal.SIGINT)
    wait_until(lambda: "Ctrl-C again" in job.stderr)
    assert len(job.processes()) == 3
    job.process.send_signal(signal.SIGINT)
    assert job.finish(seconds=10).status == 143


def test_ranks_that_hold_the_gil_end_when_the_launcher_is_killed(waiting):
    job = waiting("wedged")
    job.wait_for("wedged-0", "wedged-1")
    job.process.kill()
    assert job.finish().status == -signal.SIGKILL


def test_two_jobs_run_at_once_on_private_ports_with_their_own_arguments(waiting):
    jobs = {name: waiting(name) for name in ("first", "second")}
    listening = {}
    for name, job in jobs.items():
        job.wait_for(f"{name}-0", f"{name}-1")
        sockets = [found for process in job.processes() for found in process.net_connections()]
        listening[name] = [tuple(found.laddr) for found in sockets if found.status == psutil.CONN_LISTEN]
    Path("go").touch()
    for name, job in jobs.items():
        assert job.finish() == (0, "", "")
        arguments, module, port = json.loads(Path(f"{name}-1").read_text())
        assert (arguments, module) == ([name, "--nproc", "a b"], "__main__")
        assert listening[name] == [("127.0.0.1", int(port))]
