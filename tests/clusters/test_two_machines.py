"""Two launchers, each in a network namespace and a working folder of its own, train one model."""

import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.cli.harness import SAFEDIST, assert_trained_as_a_plain_loop, seconds_since_last_step, steps_taken, wait_until
from tests.ranks import free_port

SCRIPT = Path(__file__).parents[2] / "launch" / "two_machines.sh"


class Machines(NamedTuple):
    first_address: str
    prefixes: list[list[str]]


def ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True)


@pytest.fixture
def machines(project):
    """Two namespaces with one link between them and no other way out, or loopback where they are not allowed."""
    folders = [shutil.copytree(project, project.parent / name) for name in ("first", "second")]
    prefixes = [["env", "--chdir", str(folder)] for folder in folders]
    names, made = [f"safedist-{os.getpid()}-{number}" for number in (1, 2)], []
    try:
        for name in names:
            ip(f"netns add {name}")
            made.append(name)
        ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for number, name in enumerate(names, start=1):
            ip(f"-n {name} address add 192.0.2.{number}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
    except (FileNotFoundError, subprocess.CalledProcessError):
        found = Machines("127.0.0.1", prefixes)
    else:
        found = Machines("192.0.2.1", [["ip", "netns", "exec", n, *p] for n, p in zip(names, prefixes, strict=True)])
    yield found
    for name in made:
        ip(f"netns delete {name}")


def reports(machines, start, *overrides):
    """Launches a job that fails on both machines, and gives the one report of each."""
    meeting = ["--nnodes=2", f"--master_addr={machines.first_address}", f"--master_port={free_port()}"]
    jobs = [
        start("launch", "toy.yaml", *overrides, *meeting, f"--node_rank={rank}", program=[*prefix, *SAFEDIST])
        for rank, prefix in enumerate(machines.prefixes)
    ]
    results = [job.finish() for job in jobs]
    assert [(status, stderr.count("SafedistError:")) for status, _, stderr in results] == [(1, 1), (1, 1)], results
    return [result.stderr.partition("SafedistError:")[2] for result in results]


def test_data_that_one_machine_lacks_is_named_on_both(machines, start, project):
    (project.parent / "first/points").mkdir()
    for report in reports(machines, start, "data.root=points"):
        assert "there is no folder points\nSeen by rank 1, on " in report


@pytest.mark.long
def test_loader_that_hangs_on_one_machine_is_named_on_both(machines, start, project):
    for report in reports(machines, start, "data.stalls=true", "run.timeout_seconds=3"):
        assert "rank 1: at step 1, loading from train_loader" in report
        assert "time.sleep(601)" in report
    assert seconds_since_last_step(project.parent / "first") < 3 + 10


def test_killed_machine_comes_back_and_the_run_ends_as_a_plain_loop_does(machines, start, project):
    folders = [project.parent / "first", project.parent / "second"]
    line = [f"{machines.first_address}:{free_port()}", "run", "toy.yaml", "run.max_steps=24", "trainer.pause=0.1"]
    # torchrun would take 15 s to notice that a machine is gone.
    line += ["--rdzv-conf", "keep_alive_interval=1"]
    first, second = (start(*line, program=[*prefix, SCRIPT]) for prefix in machines.prefixes)
    wait_until(lambda: any(any(folder.glob("run/checkpoints/step-*")) for folder in folders) or first.process.poll())
    second.kill()
    assert not any((folder / "run/model.safetensors").exists() for folder in folders), first.stderr

    second = start(*line, program=[*machines.prefixes[1], SCRIPT])
    for job in (first, second):
        status, _, stderr = job.finish()
        assert status == 0, stderr
    (writer,) = [folder for folder in folders if (folder / "run/model.safetensors").exists()]
    assert_trained_as_a_plain_loop(writer / "run", 24)
    assert sum(steps_taken(folder).count(0) for folder in folders if (folder / "steps-0").exists()) == 1
