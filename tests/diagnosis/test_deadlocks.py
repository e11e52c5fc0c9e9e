"""Ranks that wait for each other in a cycle are named long before the timeout. A slow rank is left alone."""

import atexit
import os
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from safedist import all_sum, process_group
from tests import gpus
from tests.ranks import CONTEXT, become_rank, free_port, kill_tree, rank_environment
from tests.training.cases import Case, CaseTrainer, layers

# Twice what it takes to name a cycle.
SLOW = 9


class Dropping(Case):
    fault, steps, samples = None, 4, 21

    def model(self):
        return layers(body=None, norm=nn.BatchNorm1d(4), **({"expert": None} if self.fault == "skipped_block" else {}))

    def loss(self, model, batch, step):
        hidden = model.body(batch[0])
        if not (self.fault == "layer_drop" and step == 2 and dist.get_rank() == 1):
            hidden = model.norm(hidden)
        if self.fault == "skipped_block" and not (step == 2 and dist.get_rank() == 1):
            hidden = model.expert(hidden)
        return hidden.square().mean()


class Trainer(CaseTrainer):
    def train_step(self, batches):
        if self.step == 2:
            Path("fault").touch()
            getattr(self, self.case.fault, lambda: None)()
        super().train_step(batches)

    def reduce_alone_beside_a_busy_rank(self):
        pair = process_group([0, 1])
        if self.rank == 1:
            dist.all_reduce(torch.ones(1), group=pair)
        if self.rank == 2:
            time.sleep(300)

    def wait_for_a_handle(self):
        if self.rank == 1:
            handle = dist.all_reduce(torch.ones(1), async_op=True)
            handle.wait()

    def unlike_collectives(self):
        if self.rank == 1:
            dist.barrier()
        dist.all_reduce(torch.ones(1))

    def barrier_alone(self):
        if self.rank == 1:
            dist.barrier()

    def both_receive(self):
        dist.recv(torch.ones(1), 1 - self.rank)

    def slow_root(self):
        """Rank 1 is done with the gather, and waits elsewhere. The send leaves the ranks with different counts."""
        if self.rank != 1:
            (dist.send if self.rank else dist.recv)(torch.ones(1), 2 - self.rank)
        time.sleep(SLOW * (self.rank == 2))
        dist.gather(torch.ones(1), None if self.rank else [torch.ones(1) for _ in range(3)])

    def slow_in_a_chain(self):
        pair = process_group([1, 2])
        time.sleep(SLOW * (self.rank == 2))
        if self.rank:
            dist.barrier(pair)

    def slow_behind_a_handle(self):
        """Rank 0 has entered what rank 1 has not, and is busy while rank 1 waits for it."""
        handle = None if self.rank else dist.all_reduce(torch.ones(1), async_op=True)
        time.sleep(SLOW * (self.rank == 0))
        all_sum(torch.ones(1))
        (handle or dist.all_reduce(torch.ones(1), async_op=True)).wait()


def be_rank(environment, folder, fault, settings):
    become_rank(environment, folder)
    os.dup2(os.open("stderr", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    try:
        if settings.get("device") == "cuda":
            gpus.join("nccl")
        sharding = {"shard": "model", "shard_blocks": ["Linear"]} if fault == "skipped_block" else {}
        trainer = Dropping(fault=fault, **sharding, **settings).trainer(Trainer)
        if fault == "fit_alone" and trainer.rank == 1:
            Path("fault").touch()
            dist.barrier()
        trainer.fit()
    except Exception:
        sys.excepthook(*sys.exc_info())
        # multiprocessing leaves these out, and a script would not.
        atexit._run_exitfuncs()
        sys.exit(1)


# The number of ranks, and words in the places of rank 0 and of rank 1.
CYCLES = {
    "layer_drop": (3, "hidden = model.norm(hidden)", "super().train_step(batches)"),
    "reduce_alone_beside_a_busy_rank": (3, "hidden = model.norm(hidden)", "group=pair"),
    "wait_for_a_handle": (2, "hidden = model.norm(hidden)", "handle.wait()"),
    "unlike_collectives": (2, "dist.all_reduce(torch.ones(1))", "dist.barrier()"),
    "both_receive": (2, "dist.recv(", None),
    "skipped_block": (2, "model.expert(hidden)", "Give shard_blocks only blocks that every rank calls"),
    "fit_alone": (2, "trainer.fit()", "dist.barrier()"),
}
SLOW_ONES = {"slow_root": 3, "slow_in_a_chain": 3, "slow_behind_a_handle": 2}


def endings(root, sizes, **settings):
    """The jobs mostly wait, so they run side by side. For each: the statuses, stderr and seconds after the fault."""
    jobs, ended = {}, {}
    try:
        for fault, size in sizes.items():
            (root / fault).mkdir()
            port = free_port()
            places = [rank_environment(rank, size, port) for rank in range(size)]
            arguments = root / fault, fault, settings
            jobs[fault] = [CONTEXT.Process(target=be_rank, args=(place, *arguments)) for place in places]
            for rank in jobs[fault]:
                rank.start()
        deadline = time.monotonic() + 120
        while len(ended) < len(jobs) and time.monotonic() < deadline:
            time.sleep(0.2)
            for fault, ranks in jobs.items():
                if fault not in ended and not any(rank.is_alive() for rank in ranks):
                    stderr = (root / fault / "stderr").read_text()
                    assert (root / fault / "fault").exists(), stderr
                    seconds = time.time() - (root / fault / "fault").stat().st_mtime
                    ended[fault] = [rank.exitcode for rank in ranks], stderr, seconds
    finally:
        for rank in (rank for ranks in jobs.values() for rank in ranks if rank.is_alive()):
            kill_tree(rank.pid)
    assert set(ended) == set(sizes)
    return ended


def test_cycles_are_named_within_seconds_with_each_ranks_line(tmp_path):
    for fault, (statuses, stderr, seconds) in endings(tmp_path, {name: CYCLES[name][0] for name in CYCLES}).items():
        size, *words = CYCLES[fault]
        assert statuses == [1] * size, stderr
        assert seconds < 30, fault
        _, report = stderr.split("SafedistError:")
        assert report.startswith(f" ranks {'0-2' if fault == 'layer_drop' else '0 and 1'} wait for each other"), report
        first, _, second = report.partition("\n  rank 1: ")
        assert words[0] in first and "waiting in a collective" in first, report
        assert words[1] is None or words[1] in second, report


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("fault", "words"), [("barrier_alone", "dist.barrier()"), ("skipped_block", "Give shard_blocks only blocks")]
)
def test_under_nccl_both_ranks_give_their_lines(tmp_path, fault, words):
    statuses, stderr, _ = endings(tmp_path, {fault: 2}, device="cuda", timeout_seconds=20)[fault]
    first, _, second = stderr.rpartition("SafedistError:")[2].partition("\n  rank 1: ")
    assert statuses == [1, 1] and "did not answer" not in stderr, stderr
    assert "super().train_step(batches)" in first or "trainer.fit()" in first, stderr
    assert words in second, stderr


def test_ranks_in_different_collectives_that_wait_for_a_slow_one_are_left_alone(tmp_path):
    for fault, (statuses, stderr, seconds) in endings(tmp_path, SLOW_ONES).items():
        assert statuses == [0] * SLOW_ONES[fault], stderr
        assert "Safedist" not in stderr
        assert seconds > SLOW - 1
