"""What only a GPU can show. One is enough for all but the last test."""

import os

import pytest
import torch
import torch.distributed as dist

from tests.checkpoints.runs import Run, run
from tests.ranks import Ranks
from tests.training.cases import assert_close, fit
from tests.training.losses import Contrastive, Mixed
from tests.training.norms import Normed
from tests.training.precision import HalfPrecision, fit_and_count_updates, with_grad_scaler

pytestmark = pytest.mark.cuda


@pytest.fixture
def fresh():
    """`fresh(n, backend)` gives new ranks that have joined the default group."""
    started = []

    def start(world_size, backend=None):
        started.append(Ranks(world_size))
        if backend:
            started[-1].run(dist.init_process_group, backend)
        return started[-1]

    yield start
    for ranks in started:
        ranks.close()


def on_cpu(state):
    return {name: value.cpu() for name, value in state.items()}


class GatheringOnDevice(Contrastive):
    def formula(self, model, x, y, index, gather, total):
        return (gather(model(x)) @ gather(model(y)).T).log_softmax(1).diagonal().mean().neg()


def assert_all_equal_the_plain_loop(ranks):
    for case in (Normed(samples=23), Mixed(accumulation=2), GatheringOnDevice(samples=15)):
        case.settings["device"] = "cuda"
        for state, _ in ranks.run(fit, case):
            assert all(value.is_cuda for value in state.values())
            assert_close(on_cpu(state), case.expected())


def test_nccl_with_one_rank(fresh):
    assert_all_equal_the_plain_loop(fresh(1, "nccl"))


def test_two_gloo_ranks_that_share_a_gpu(fresh):
    assert_all_equal_the_plain_loop(fresh(2, "gloo"))


@pytest.mark.parametrize("fused", [False, True])
def test_a_real_fp16_overflow_is_skipped(fresh, fused):
    case = HalfPrecision(precision="fp16", factor=1e3, fused=fused, samples=7, steps=16, device="cuda")
    state, applied = fresh(2, "gloo").run(fit_and_count_updates, case)[1]
    assert 0 < applied < 12
    calm = HalfPrecision(precision="fp16", factor=0.1, samples=7, steps=applied)
    assert_close(on_cpu(state), with_grad_scaler(calm)[0], 2e-3)


class OverflowsOnce(HalfPrecision):
    def loss(self, model, batch, step):
        if step == 2:
            return (model(batch[0].float()) * 1e30).square().sum()
        return super().loss(model, batch, step)


def test_a_real_bf16_overflow_is_skipped(fresh):
    state, applied = fresh(2, "gloo").run(
        fit_and_count_updates, OverflowsOnce(precision="bf16", samples=7, device="cuda")
    )[1]
    assert applied == 9
    assert_close(on_cpu(state), with_grad_scaler(HalfPrecision(precision="bf16", samples=7, steps=9))[0], 1e-2)


def run_deterministically(case):
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    return on_cpu(run(case)["state"])


def test_resuming_with_dropout_is_exact(fresh, tmp_path):
    ranks, settings = fresh(2, "gloo"), {"device": "cuda", "checkpoint_every": 5}
    unbroken = ranks.run(run_deterministically, Run(output_dir=tmp_path / "unbroken", **settings))[1]
    ranks.run(run_deterministically, Run(output_dir=tmp_path / "run", crash_at=7, **settings))
    assert_close(ranks.run(run_deterministically, Run(output_dir=tmp_path / "run", **settings))[1], unbroken, 0)


def memory_after_each_evaluation():
    trainer, readings = Run(device="cuda").trainer(), []
    for _ in range(100):
        trainer.evaluate()
        readings.append(torch.cuda.memory_allocated())
    return readings


def test_memory_is_flat_over_evaluations(fresh):
    for readings in fresh(2, "gloo").run(memory_after_each_evaluation):
        assert readings[-1] == readings[5] > 0


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_nccl_with_two_gpus(fresh):
    assert_all_equal_the_plain_loop(fresh(2))
