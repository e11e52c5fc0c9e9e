"""Training on an accelerator. Each test runs on the simulated one, and on CUDA where there is a GPU."""

import gc
from contextlib import closing
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torchmetrics import MeanMetric

from tests import gpus
from tests.checkpoints.runs import Run, run
from tests.devices.accelerators import Accelerator
from tests.evaluation.harness import rows, scorer
from tests.ranks import Ranks
from tests.training.blocks import SHARDS, Stacked
from tests.training.cases import Case, CaseTrainer, assert_close, collected_warnings, fit
from tests.training.losses import Contrastive, Mixed
from tests.training.norms import Normed
from tests.training.precision import HalfPrecision, fit_and_count_updates, with_grad_scaler


class GatheringOnDevice(Contrastive):
    def formula(self, model, x, y, index, gather, total):
        return (gather(model(x)) @ gather(model(y)).T).log_softmax(1).diagonal().mean().neg()


PARITY = {
    "batch norm": partial(Normed, samples=23),
    "batch norm with an empty rank": partial(Normed, samples=8),
    "means with accumulation": partial(Mixed, accumulation=2),
    "gathering": partial(GatheringOnDevice, samples=15),
    "clipping": partial(Case, max_grad_norm=0.1),
}


def fit_on_device(case):
    state, warnings = fit(case)
    assert all(value.device.type == case.settings["device"] for value in state.values())
    return state, warnings


def assert_equals_the_plain_loop(accelerator, name, ranks=2):
    case = PARITY[name](device=accelerator.name)
    for state, warnings in accelerator.run(fit_on_device, case, ranks=ranks):
        assert_close(state, case.expected())
        assert warnings == []


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", PARITY)
def test_training_equals_the_plain_loop(accelerator, name, ranks):
    assert_equals_the_plain_loop(accelerator, name, ranks)


@pytest.mark.cuda
def test_two_gloo_ranks_that_share_a_gpu():
    with closing(Ranks(2, partial(gpus.join, "gloo"))) as two:
        for name in PARITY:
            assert_equals_the_plain_loop(Accelerator("cuda", {2: two}), name)


@pytest.mark.parametrize("shard", SHARDS)
@pytest.mark.parametrize("ranks", [2, 3])
def test_a_sharded_run_equals_the_plain_loop_across_a_resume(accelerator, tmp_path, shard, ranks):
    if ranks not in accelerator.pools:
        pytest.skip("a GPU test has two ranks")
    settings = {"shard": shard, "device": accelerator.name, "output_dir": tmp_path, "max_grad_norm": 0.1}
    case = partial(Stacked, norm=True, gathers=True, samples=23, **settings)
    accelerator.run(resumed_on_device, case(steps=2), ranks=ranks)
    for state in accelerator.run(resumed_on_device, case(steps=4), ranks=ranks):
        assert_close(state, case(steps=4).expected())


def resumed_on_device(case):
    trainer = case.trainer()
    trainer.fit("auto")
    return {name: value.clone() for name, value in trainer.model.state_dict().items()}


class SinglePrecision(Case):
    def build_model(self):
        return super().build_model().float()

    def loss(self, model, batch, step):
        return super().loss(model, [batch[0].float(), batch[1].float()], step)


def test_fp32_equals_the_plain_loop(accelerator):
    case = SinglePrecision(device=accelerator.name)
    assert_close(accelerator.run(fit_on_device, case)[1][0], case.expected(), 1e-5)


@pytest.mark.parametrize("shard", ["none", "model"])
@pytest.mark.parametrize("precision, tolerance", [("fp16", 2e-3), ("bf16", 1e-2)])
def test_half_precision_equals_the_plain_loop(accelerator, precision, tolerance, shard):
    case = HalfPrecision(precision=precision, factor=0.1, samples=7, device=accelerator.name, shard=shard)
    (state, applied), (expected, steps) = accelerator.run(fit_and_count_updates, case)[1], with_grad_scaler(case)
    assert applied == steps
    assert_close(state, expected, tolerance)


@pytest.mark.parametrize(("fused", "shard"), [(False, "none"), (True, "none"), (True, "model")])
def test_a_real_fp16_overflow_is_skipped(accelerator, fused, shard):
    where = {"device": accelerator.name, "shard": shard}
    case = HalfPrecision(precision="fp16", factor=1e3, fused=fused, samples=7, steps=16, **where)
    state, applied = accelerator.run(fit_and_count_updates, case)[1]
    assert 0 < applied < 12
    calm = HalfPrecision(precision="fp16", factor=0.1, samples=7, steps=applied)
    assert_close(state, with_grad_scaler(calm)[0], 2e-3)


class OverflowsOnce(HalfPrecision):
    def loss(self, model, batch, step):
        if step == 2:
            return (model(batch[0].float()) * 1e30).square().sum()
        return super().loss(model, batch, step)


def test_a_real_bf16_overflow_is_skipped(accelerator):
    case = OverflowsOnce(precision="bf16", samples=7, device=accelerator.name)
    state, applied = accelerator.run(fit_and_count_updates, case)[1]
    assert applied == 9
    assert_close(state, with_grad_scaler(HalfPrecision(precision="bf16", samples=7, steps=9))[0], 1e-2)


def with_sync_batch_norm(case):
    """DDP as it is written by hand, on batches that divide evenly."""
    model = nn.SyncBatchNorm.convert_sync_batchnorm(case.build_model()).to(case.settings["device"])
    network, optimizer = nn.parallel.DistributedDataParallel(model), case.optimizer(model)
    scheduler = case.scheduler(optimizer)
    for step, batch in enumerate(case.loader()):
        optimizer.zero_grad()
        part = [column.chunk(2)[dist.get_rank()].to(case.settings["device"]) for column in batch]
        case.loss(network, part, step).backward()
        optimizer.step()
        scheduler.step()
    return model.state_dict()


def test_global_batch_norm_equals_sync_batch_norm(accelerator):
    case = Normed(samples=32, batch_size=8, steps=4, device=accelerator.name)
    ours, _ = accelerator.run(fit_on_device, case)[1]
    assert_close(ours, accelerator.run(with_sync_batch_norm, case)[1])


def run_deterministically(case):
    torch.use_deterministic_algorithms(True)
    try:
        return run(case)["state"]
    finally:
        torch.use_deterministic_algorithms(False)


def test_resuming_with_dropout_is_exact(accelerator, tmp_path):
    settings = {"device": accelerator.name, "checkpoint_every": 5}
    unbroken = accelerator.run(run_deterministically, Run(output_dir=tmp_path / "unbroken", **settings))[1]
    accelerator.run(run_deterministically, Run(output_dir=tmp_path / "run", crash_at=7, **settings))
    assert_close(accelerator.run(run_deterministically, Run(output_dir=tmp_path / "run", **settings))[1], unbroken, 0)


class Averaging(CaseTrainer):
    average = seen = None

    def train_step(self, batches):
        mean = batches[0][0].mean(0)
        self.average = mean if self.average is None else 0.9 * self.average + 0.1 * mean
        self.seen = mean.cpu() if self.seen is None else self.seen + mean.cpu()
        super().train_step(batches)

    def state_dict(self):
        return {"average": self.average, "seen": [self.seen]}

    def load_state_dict(self, state):
        self.average, (self.seen,) = state["average"], state["seen"]


def devices_of_own_state(name, folder):
    for steps in (2, 4):
        trainer = Case(steps=steps, device=name, output_dir=folder).trainer(Averaging)
        trainer.fit("auto")
    return trainer.average.device.type, trainer.seen.device.type


def test_own_state_returns_to_the_device_that_it_left(accelerator, tmp_path):
    assert accelerator.run(devices_of_own_state, accelerator.name, tmp_path) == [(accelerator.name, "cpu")] * 2


def memory_after_each_evaluation(name):
    trainer, readings = Run(device=name).trainer(), []
    # Earlier tests have left garbage on these ranks.
    gc.collect()
    for _ in range(100):
        trainer.evaluate()
        readings.append(torch.get_device_module(name).memory_allocated())
    return readings


def test_memory_is_flat_over_evaluations(accelerator):
    for readings in accelerator.run(memory_after_each_evaluation, accelerator.name):
        assert readings[-1] == readings[5] > 0


def warnings_of_a_leak(name):
    kept = []

    def on_batch(trainer, batch):
        kept.append(torch.empty(500_000, dtype=torch.uint8, device=name))
        trainer.metrics["mean"].update(batch[0])

    gc.collect()
    with collected_warnings() as heard:
        trainer = scorer({"mean": MeanMetric()}, rows(torch.arange(3.0)), on_batch, device=name)
        for _ in range(12):
            trainer.evaluate()
    return heard


def test_a_leak_on_the_device_is_named(accelerator):
    [heard] = accelerator.run(warnings_of_a_leak, accelerator.name, ranks=1)
    assert "GPU memory on rank 0: 0.5 MB more for each" in "".join(heard)
