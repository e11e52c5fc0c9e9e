"""launch/slurm.sbatch against stand-ins for srun and scontrol, and tasks that srun starts with no launcher."""

import os
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from safedist._runtime.environment import adopt_slurm_environment
from tests.cli.harness import assert_trained_as_a_plain_loop, safedist, steps_taken
from tests.ranks import CONTEXT, free_port, kill_tree

SCRIPT = Path(__file__).parents[2] / "launch" / "slurm.sbatch"
STAND_INS = Path(__file__).parent / "slurm"


@pytest.fixture
def job_id():
    """One whose port, 20000 plus its last four digits, is free."""
    for number in range(os.getpid() % 9000, 10_000):
        with suppress(OSError), socket.create_server(("127.0.0.1", 20_000 + number)):
            return 70_000 + number


@pytest.fixture
def sbatch(start, job_id, monkeypatch):
    monkeypatch.setenv("PATH", f"{STAND_INS}{os.pathsep}{os.environ['PATH']}")

    def submit(*arguments, nodes, **more):
        variables = {
            "ENVIRONMENT": "BATCH",
            "SLURM_PROCID": 0,
            "SLURM_NTASKS": nodes,
            "SLURM_JOB_ID": job_id,
            "SLURM_JOB_NUM_NODES": nodes,
            "SLURM_JOB_NODELIST": "127.0.0.[1-2]" if nodes == 2 else "127.0.0.1",
        }
        settings = [f"{name}={value}" for name, value in (variables | more).items()]
        return start(*arguments, program=["env", *settings, "bash", SCRIPT])

    return submit


def test_job_resumes_its_own_run_saves_before_its_time_limit_and_is_requeued(sbatch, job_id):
    # The job's earlier and later turns need no cluster.
    turn = ["launch", "toy.yaml", f"run.output_dir=runs/slurm-{job_id}", "run.resume_settings=new", "--resume", "auto"]
    assert safedist(*turn, "run.max_steps=2").status == 0
    job = sbatch("toy.yaml", "trainer.pause=0.5", "run.resume_settings=new", nodes=2)
    job.wait_for("training-0", "training-1")
    # What `--signal=USR1@120` does: the tasks get the signal, and the script does not.
    assert "#SBATCH --signal=USR1@" in SCRIPT.read_text()
    for task in Path("slurm-tasks").read_text().split():
        os.kill(int(task), signal.SIGUSR1)
    status, _, stderr = job.finish()
    assert (status, Path("slurm-requeued").read_text()) == (143, f"{job_id}\n"), stderr

    assert safedist(*turn).status == 0
    assert steps_taken() == list(range(12))
    assert_trained_as_a_plain_loop(f"runs/slurm-{job_id}", 12)


def test_mistake_in_the_recipe_is_not_requeued(sbatch):
    status, _, stderr = sbatch("toy.yaml", "run.max_step=1", nodes=2).finish()
    assert (status, stderr.count("Did you mean run.max_steps?"), Path("slurm-requeued").exists()) == (1, 2, False)


@pytest.mark.parametrize(("nodes", "ending"), [(2, 1), (2, 0), (1, 0)])
def test_job_keeps_the_status_of_its_nodes_though_one_ends_later(sbatch, tmp_path, nodes, ending):
    slow = tmp_path / "bin" / "safedist"
    slow.parent.mkdir()
    slow.write_text(f'#!/bin/sh\n[ "$SLURM_PROCID" = 0 ] || sleep 0.5\nexit {ending}\n')
    slow.chmod(0o755)
    status, _, _ = sbatch("toy.yaml", nodes=nodes, PATH=f"{slow.parent}{os.pathsep}{os.environ['PATH']}").finish()
    assert (status, Path("slurm-requeued").exists()) == (ending, False)


def _task(number, port, folder):
    import torch

    from safedist._cli.commands import main

    os.chdir(folder)
    os.environ.update(SLURM_STEP_ID="0", SLURM_STEP_NUM_TASKS="2", MASTER_PORT=str(port))
    os.environ.update(SLURM_PROCID=str(number), SLURM_LOCALID=str(number))
    # Each task sees all of the node's devices, and must not start a rank for each.
    torch.accelerator.device_count = lambda: 2
    sys.argv = ["safedist", "launch", "toy.yaml"]
    main()


def test_tasks_of_srun_are_the_ranks_of_one_job(project):
    port = free_port()
    tasks = [CONTEXT.Process(target=_task, args=(number, port, project)) for number in (0, 1)]
    for task in tasks:
        task.start()
    for task in tasks:
        task.join(60)
        if task.is_alive():
            kill_tree(task.pid)
    assert [task.exitcode for task in tasks] == [0, 0]
    assert steps_taken(rank=1)[-1] == 11
    assert_trained_as_a_plain_loop("run", 12)


def adopted(monkeypatch, **variables):
    monkeypatch.setattr(os, "environ", dict(variables))
    adopt_slurm_environment()
    return {name: value for name, value in os.environ.items() if name not in variables}


def test_batch_script_is_one_process_though_it_exports_master_addr(monkeypatch):
    assert adopted(monkeypatch, ENVIRONMENT="BATCH", SLURM_PROCID="0", SLURM_NTASKS="8", MASTER_ADDR="node1") == {}


def test_tasks_on_one_node_talk_over_loopback_with_either_back_end(monkeypatch):
    found = adopted(monkeypatch, SLURM_STEP_ID="0", SLURM_STEP_NUM_TASKS="4", SLURM_PROCID="3", SLURM_LOCALID="3")
    assert (found["MASTER_ADDR"], found["GLOO_SOCKET_IFNAME"], found["NCCL_SOCKET_IFNAME"]) == (
        "127.0.0.1",
        "lo",
        "=lo",
    )


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a,b", "a"), ("gpu[007,009-012],cpu1", "gpu007"), ("rack[2-3]n[01-04]", "rack2n01"), ("x1,y[1-2]", "x1")],
)
def test_first_node_is_found_without_scontrol(monkeypatch, tmp_path, nodes, first):
    step = {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2", "SLURM_PROCID": "1"}
    assert adopted(monkeypatch, PATH=str(tmp_path), SLURM_STEP_NODELIST=nodes, **step)["MASTER_ADDR"] == first
