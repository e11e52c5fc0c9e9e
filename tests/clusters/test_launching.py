"""What the launcher tells torchrun, gloo, NCCL and Python, and what it tells Kubernetes by its exit status."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from torch.distributed import run as torchrun

from safedist import SafedistError
from safedist._cli import commands
from safedist._cli.launch import launcher
from safedist._cli.launch.cluster import Cluster
from tests.ranks import free_port

MANIFEST = Path(__file__).parents[2] / "launch" / "kubernetes.yaml"
MEETING = {"nnodes": "2", "rdzv_backend": "c10d", "rdzv_endpoint": "127.0.0.1:29400"}


@pytest.fixture
def variables(monkeypatch, tmp_path):
    """An empty environment, which the launcher may change."""
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path), "OMP_NUM_THREADS": "1"})
    return os.environ


def as_torchrun_reads_it(cluster):
    with cluster.torchrun_flags() as flags:
        return torchrun.config_from_args(torchrun.parse_args([*flags, "script.py"]))[0]


@pytest.mark.parametrize(
    ("given", "gloo", "nccl"),
    [
        ({}, "lo", "=lo"),
        ({"GLOO_SOCKET_IFNAME": "eth1,eth2"}, "eth1,eth2", "=eth1,eth2"),
        ({"NCCL_SOCKET_IFNAME": "^docker"}, "lo", "^docker"),
    ],
)
def test_nccl_gets_the_interface_of_gloo_unless_it_has_its_own(variables, given, gloo, nccl):
    variables.update(given)
    as_torchrun_reads_it(Cluster(**MEETING))
    assert (variables["GLOO_SOCKET_IFNAME"], variables["NCCL_SOCKET_IFNAME"]) == (gloo, nccl)


def test_interface_in_nccls_own_file_is_not_overridden(variables, tmp_path):
    (tmp_path / ".nccl.conf").write_text("NCCL_DEBUG=WARN\nNCCL_SOCKET_IFNAME==ib0\n")
    as_torchrun_reads_it(Cluster(**MEETING))
    assert "NCCL_SOCKET_IFNAME" not in variables


def test_c10d_meets_at_the_master_address(variables):
    config = as_torchrun_reads_it(Cluster("2", master_addr="127.0.0.1", master_port=1234, rdzv_backend="c10d"))
    assert config.rdzv_endpoint == "127.0.0.1:1234"


def test_torchruns_variables_do_not_move_a_job_off_its_machine(variables):
    variables.update(PET_RDZV_BACKEND="c10d", PET_RDZV_ENDPOINT="192.0.2.1:1", PET_VIRTUAL_LOCAL_RANK="1")
    config = as_torchrun_reads_it(Cluster())
    assert (config.rdzv_backend, config.rdzv_endpoint.partition(":")[0]) == ("static", "127.0.0.1")
    assert not getattr(config, "virtual_local_rank", False)
    variables["PET_NNODES"] = "2"
    with pytest.raises(SafedistError, match=r"PET_NNODES is 2.*Give --nnodes"):
        as_torchrun_reads_it(Cluster())


@pytest.mark.parametrize(("pod", "is_host"), [("safedist-0", "true"), ("safedist-1", None)])
def test_first_pod_hosts_the_meeting_before_its_name_is_published(variables, monkeypatch, pod, is_host):
    def unknown_name(address):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "create_server", unknown_name)
    monkeypatch.setattr(socket, "gethostname", lambda: pod)
    cluster = Cluster(**MEETING | {"rdzv_endpoint": "safedist-0.safedist:29400", "local_addr": "127.0.0.1"})
    assert as_torchrun_reads_it(cluster).rdzv_configs.get("is_host") == is_host


@pytest.mark.parametrize(("limit", "cores"), [("max 100000", 64), ("450000 100000", 4), (None, 64)])
def test_threads_follow_a_containers_quota(monkeypatch, tmp_path, limit, cores):
    if limit:
        (tmp_path / "cpu.max").write_text(f"{limit}\n")
    monkeypatch.setattr(launcher, "_CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert launcher._usable_cores() == cores


def test_verify_takes_the_cpu_where_gpus_are_too_few_unless_they_are_asked_for(project, monkeypatch, capsys):
    def launch(job, *_):
        raise SystemExit(job.arguments[0].values["run"]["device"])

    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    monkeypatch.setattr(launcher, "launch", launch)
    with pytest.raises(SystemExit, match="cpu"):
        commands.app(["verify", "toy.yaml", "run.device=auto", "--nproc", "2"])
    assert "Running on the CPU" in capsys.readouterr().err
    with pytest.raises(SafedistError, match=r"this machine has 1\. Lower --nproc, or set run\.device=cpu"):
        commands.app(["verify", "toy.yaml", "run.device=cuda"])


def hash_under(seed):
    line = [sys.executable, "-c", "print(hash('cat'))"]
    return subprocess.check_output(line, env={"PYTHONHASHSEED": seed}, text=True).strip()


@pytest.mark.parametrize("seed", [None, "7"])
def test_single_process_has_the_hash_seed_of_ranks_or_the_users_own(start, monkeypatch, seed):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    Path("hashing.py").write_text("print(hash('cat'))")
    program = ["env", *([f"PYTHONHASHSEED={seed}"] if seed else []), sys.executable, "-m", "safedist"]
    assert start("launch", "hashing.py", "--nproc", 1, program=program).finish().stdout.strip() == hash_under(
        seed or "0"
    )


def kubernetes_action(status, conditions=()):
    """The pod failure policy as Kubernetes applies it: the first rule that fits, and else the failure counts."""
    (job,) = [part for part in yaml.safe_load_all(MANIFEST.read_text()) if part["kind"] == "Job"]
    for rule in job["spec"]["podFailurePolicy"]["rules"]:
        if status in rule.get("onExitCodes", {}).get("values", []):
            return rule["action"]
        if any(wanted["type"] in conditions for wanted in rule.get("onPodConditions", [])):
            return rule["action"]
    return "Count"


def test_kubernetes_counts_a_mistake_and_not_a_pod_that_is_killed_for_another(start):
    assert kubernetes_action(start("launch", "absent.yaml").finish().status) == "Count"
    assert kubernetes_action(start("launch", "toy.yaml", "--nodes=2").finish().status) == "FailJob"
    assert kubernetes_action(137, ["DisruptionTarget"]) == "Ignore"


def test_pod_whose_peer_is_preempted_is_no_failure_and_their_ranks_hash_alike(start, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    # As ranks do in `fit`, both stop when either has got the signal.
    Path("stopping.py").write_text(
        "import os, pathlib, signal, sys, time\n"
        "signal.signal(signal.SIGTERM, lambda *_: pathlib.Path('stop').touch())\n"
        "pathlib.Path('rank-' + os.environ['RANK']).write_text(str(hash('cat')))\n"
        "while not os.path.exists('stop'): time.sleep(0.05)\n"
        "sys.exit(143)\n"
    )
    line = ["launch", "stopping.py", "--nproc=1", "--nnodes=2", "--max-restarts=3", "--rdzv-backend=c10d"]
    line += [f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--rdzv-id=pods"]
    # Not through the command's own start, which would give the launchers the seed already.
    program = [sys.executable, "-c", "from safedist._cli.commands import main; main()"]
    pods = [start(*line, f"--rdzv-conf=is_host={is_host}", program=program) for is_host in (True, False)]
    pods[0].wait_for("rank-0", "rank-1")
    pods[0].process.send_signal(signal.SIGTERM)
    results = [pod.finish() for pod in pods]
    assert [kubernetes_action(result.status) for result in results] == ["Ignore", "Ignore"], results
    assert {Path(f"rank-{rank}").read_text() for rank in (0, 1)} == {hash_under("0")}
