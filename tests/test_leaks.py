"""Evaluations leak nothing, and a user's leak gets one warning with its rate."""

import os
import re
import threading
from contextlib import ExitStack

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from torchmetrics import CatMetric, MeanMetric

from safedist import process_group
from safedist._checks.leaks import steady_rate
from tests.evaluation.harness import rows, scorer, update_all
from tests.training.cases import collected_warnings


def resources():
    process = psutil.Process()
    return len(dist.distributed_c10d._world.pg_map), process.num_threads(), process.num_fds()


def evaluate_often():
    def on_batch(trainer, batch):
        process_group([0, 1])
        update_all(trainer, batch)

    with collected_warnings() as heard:
        trainer = scorer({"mean": MeanMetric()}, rows(torch.arange(3.0)), on_batch)
        trainer.evaluate()
        before = resources()
        scores = {trainer.evaluate()["mean"] for _ in range(1000)}
    return before, resources(), scores, heard


@pytest.mark.long
def test_thousand_evaluations_leave_groups_threads_and_files_where_they_were(pools):
    for before, after, scores, heard in pools[2].run(evaluate_often, time_limit=240):
        assert after == before
        assert scores == {1.0}
        assert heard == []


def leak_groups(cleanup, rank):
    cleanup.callback(dist.destroy_process_group, dist.new_group())


def leak_threads(cleanup, rank):
    for _ in range(2 * rank):
        release = threading.Event()
        thread = threading.Thread(target=release.wait)
        thread.start()
        cleanup.callback(thread.join)
        cleanup.callback(release.set)


def leak_files(cleanup, rank):
    cleanup.callback(os.close, os.open(os.devnull, os.O_RDONLY))


def leak_tensors(cleanup, rank):
    cleanup.callback(len, torch.ones(750_000 * rank))


def warnings_about(leak):
    with collected_warnings() as heard, ExitStack() as cleanup:
        trainer = scorer(None, rows(torch.arange(2.0)), lambda trainer, batch: leak(cleanup, trainer.rank))
        for _ in range(20):
            trainer.evaluate()
    return heard


@pytest.mark.parametrize(
    ("leak", "what", "rate", "cure"),
    [
        (leak_groups, "process groups on ranks 0 and 1", 1, "safedist.process_group"),
        (leak_threads, "threads on rank 1", 2, "shut it down"),
        (leak_files, "open files on ranks 0 and 1", 1, "Close each file"),
        (leak_tensors, "host memory on rank 1", pytest.approx(3, rel=0.1), "tensors that eval_step"),
    ],
)
def test_planted_leak_warns_once_with_its_rate(pools, leak, what, rate, cure):
    heard, heard_by_rank_1 = pools[2].run(warnings_about, leak)
    (warning,) = heard
    assert float(re.match(rf"a leak of {what}: ([\d.]+)( MB)? more for each", warning)[1]) == rate
    assert cure in warning
    assert heard_by_rank_1 == []


def long_run():
    with collected_warnings() as heard:
        settings = {"max_steps": 2000, "eval_every": 10, "checkpoint_every": 50}
        trainer = scorer({"all": CatMetric()}, rows(torch.arange(3.0)), **settings)
        trainer.fit()
    return trainer.step, heard


@pytest.mark.long
def test_two_thousand_steps_with_two_hundred_evaluations_raise_no_alarm(pools):
    assert pools[2].run(long_run, time_limit=240) == [(2000, [])] * 2


EVALUATIONS = np.arange(200)
NOISE = np.random.default_rng(0).normal(size=200)


def first_alarm(levels):
    return next((end for end in range(12, 201) if steady_rate(list(levels[end - 12 : end]), 1.0)), None)


@pytest.mark.parametrize(
    "levels",
    [
        500 * (1 - 0.8**EVALUATIONS),
        np.minimum(EVALUATIONS, 6) * 100,
        (EVALUATIONS > 50) * 300,
        (EVALUATIONS % 5 == 0) * 300,
        EVALUATIONS % 4 * 50,
        NOISE,
    ],
    ids=["warm-up", "cache that fills", "one jump", "checkpoint buffers", "sawtooth", "noise"],
)
def test_growth_that_is_not_steady_is_no_leak(levels):
    assert first_alarm(levels) is None


def test_leak_shows_through_noise_and_spikes():
    assert first_alarm(3 * EVALUATIONS + NOISE + (EVALUATIONS % 5 == 0) * 300) <= 20
