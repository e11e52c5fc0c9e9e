"""A script that others start: it trains as a plain loop does, and on one machine listens only on loopback."""

import json
import os
import socket
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from safedist._runtime import world
from safedist._runtime.environment import are_all_ranks_local
from tests.cli.harness import assert_trained_as_a_plain_loop
from tests.ranks import Ranks, free_port

SCRIPT = """
import json, psutil, torch, toy
from safedist import TrainerConfig
torch.manual_seed(0)
model = toy.Network(4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
trainer = toy.Regression(model, optimizer, toy.Points(".").train_loader, TrainerConfig(max_steps=4, output_dir="run"))
trainer.fit()
listening = {one.laddr.ip for one in psutil.Process().net_connections() if one.status == psutil.CONN_LISTEN}
with open(f"rank-{trainer.rank}", "w") as file:
    json.dump([trainer.world_size, *listening], file)
"""
LAUNCHERS = {
    "torchrun": ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port={}"],
    "accelerate": ["accelerate.commands.launch", "--multi_gpu", "--num_processes=2", "--main_process_port={}"],
}


@pytest.mark.parametrize("flags", LAUNCHERS.values(), ids=LAUNCHERS)
def test_script_gives_the_plain_loops_weights(start, monkeypatch, flags):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    Path("train.py").write_text(SCRIPT)
    done = start("train.py", program=[sys.executable, "-m", *(flag.format(free_port()) for flag in flags)]).finish()
    assert done.status == 0, done.stderr
    assert_trained_as_a_plain_loop("run", 4)
    assert [json.loads(Path(f"rank-{rank}").read_text()) for rank in (0, 1)] == [[2, "127.0.0.1"]] * 2


def join_as_a_task_of_srun():
    env = os.environ
    env.update(SLURM_STEP_ID="0", SLURM_STEP_NUM_TASKS="2", SLURM_STEP_NUM_NODES="1", SLURM_PROCID=env["RANK"])
    env["MASTER_ADDR"] = socket.gethostname()
    for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GLOO_SOCKET_IFNAME"):
        del env[name]
    world.join(world.choose_device("cpu"), 60)
    return {one.laddr.ip for one in psutil.Process().net_connections() if one.status == psutil.CONN_LISTEN}


def test_tasks_of_one_node_listen_on_loopback_though_they_are_given_its_name():
    with closing(Ranks(2)) as ranks:
        assert ranks.run(join_as_a_task_of_srun) == [{"127.0.0.1"}] * 2


@pytest.mark.parametrize(
    "variables",
    [
        {"LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"},
        {"SLURM_STEP_NUM_NODES": "2", "SLURM_STEP_NUM_TASKS": "4", "MASTER_ADDR": "localhost"},
        {"MASTER_ADDR": "node1"},
    ],
)
def test_job_on_several_machines_keeps_its_network(monkeypatch, variables):
    monkeypatch.setattr(os, "environ", variables | {"WORLD_SIZE": "4"})
    assert not are_all_ranks_local()
