"""A rank fails: the job ends promptly, with one report and no process left."""

import time
from pathlib import Path

import pytest

from tests.cli.harness import assert_trained_as_a_plain_loop, seconds_since_last_step, steps_taken, torchrun

NOISE = ("ChildFailedError", "torch.distributed.elastic", "by peer")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("raise", ["rank 1 failed at step 3", 'raise KeyError("the planted fault")', "KeyError: 'the planted fault'"]),
        ("kill", ["rank 1 was killed by SIGKILL", "out of memory"]),
        ("hang", ["timeout_seconds (3 s)", "time.sleep(600)"]),
        ("edit", ["drifted apart", "head.bias: fingerprint"]),
        ("nan", ["3 updates in a row were skipped", "rank 1: the term loss is nan"]),
    ],
)
def test_first_failure_is_shown_once(start, fault, words):
    timeout = 3 if fault == "hang" else 600
    settings = [f"trainer.fault={fault}", f"run.timeout_seconds={timeout}", "run.max_skipped_steps=3"]
    job = start("launch", "toy.yaml", *settings, "--nproc", 2)
    status, stdout, stderr = job.finish()
    assert seconds_since_last_step() < 10 + 3 * (fault == "hang")
    assert (status, stdout, stderr.count("SafedistError:")) == (1, "", 1), stderr
    report = stderr.partition("SafedistError:")[2]
    assert [report.count(phrase) for phrase in words] == [1] * len(words), stderr
    assert not [phrase for phrase in NOISE if phrase in stderr]
    assert stderr.count("Traceback") == (fault == "raise")


@pytest.mark.long
def test_barrier_on_one_rank_is_named_under_plain_torchrun(start):
    job = start("launch", "toy.yaml", "trainer.fault=barrier", "run.timeout_seconds=3", program=torchrun())
    status, _, stderr = job.finish()
    assert seconds_since_last_step() < 3 + 10
    assert (status, stderr.count("SafedistError:")) == (1, 1), stderr
    first, _, second = stderr.partition("SafedistError:")[2].partition("rank 1: at step 3")
    assert "rank 0: at step 3" in first
    assert "super().train_step(batches)" in first
    assert "torch.distributed.barrier()" in second
    assert "typer" not in stderr


def test_exit_status_is_kept_though_the_other_rank_ignores_sigterm(start):
    Path("quit.py").write_text(
        "import os, pathlib, signal, subprocess, sys, time\n"
        "signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
        "subprocess.Popen(['sleep', '600'])\n"
        "pathlib.Path('started').touch()\n"
        "time.sleep(1 if os.environ['RANK'] == '1' else 600)\n"
        "sys.exit(7)\n"
    )
    status, _, stderr = start("launch", "quit.py", "--nproc", 2).finish()
    assert time.time() - Path("started").stat().st_mtime < 1 + 10
    assert (status, stderr) == (7, "SafedistError: rank 1 exited with status 7.\n")


def test_restart_resumes_from_the_checkpoint(start):
    options = ["trainer.fault=kill once", "run.checkpoint_every=1", "--nproc", 2, "--max-restarts", 1]
    status, _, stderr = start("launch", "toy.yaml", *options).finish()
    assert (status, stderr.count("rank 1 was killed")) == (0, 1), stderr
    assert steps_taken().count(0) == 1
    assert_trained_as_a_plain_loop("run", 12)
