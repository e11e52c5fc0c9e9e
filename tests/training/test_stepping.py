"""Unscale, clip, step, then the scheduler; or a skip on every rank."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from tests.run_folder import log_of
from tests.training import plain
from tests.training.cases import Case, CaseTrainer, assert_close, assert_same, error_of, fit, rows
from tests.training.precision import HalfPrecision, fit_and_count_updates, with_grad_scaler


def test_clipping_sees_the_global_gradient(ranks):
    assert_same(ranks, Case(max_grad_norm=0.05, accumulation=2))


class Fused(Case):
    def optimizer(self, model):
        return torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)


def test_a_fused_optimizer(ranks):
    assert_same(ranks, Fused())


class Poisoned(Case):
    """Sample 13, in the second batch, is NaN."""

    samples = 21

    def model(self):
        return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))

    def dataset(self):
        dataset = rows(self.samples)
        dataset.tensors[0][13] = torch.nan
        return dataset


def fit_and_read_log(case):
    trainer = case.trainer()
    trainer.fit()
    return trainer.model.state_dict(), trainer.step, log_of(trainer.config.output_dir) if trainer.rank == 0 else []


def test_one_bad_sample_makes_all_ranks_skip_and_changes_nothing(ranks):
    case = Poisoned(steps=9, log_every=1)
    model, clean = case.build_model(), [sample for sample in case.dataset() if not 7 <= sample[2] < 14]
    optimizer = case.optimizer(model)
    scheduler = case.scheduler(optimizer)
    expected = plain.train(model, optimizer, clean, case.loss, batch_size=7, steps=6, scheduler=scheduler)
    results = ranks.run(fit_and_read_log, case)
    for state, step, _ in results:
        assert_close(state, expected)
        assert step == 9
    assert [line["skipped"] for line in results[0][2]] == [0, 1, 0] * 3


@pytest.mark.parametrize("precision, tolerance", [("bf16", 5e-3), ("fp16", 5e-4)])
@pytest.mark.parametrize("extra", [{}, {"max_grad_norm": 0.1}, {"as_mean": True, "accumulation": 2}], ids=str)
def test_mixed_precision_follows_pytorchs_recipe(ranks, precision, tolerance, extra):
    case = HalfPrecision(precision=precision, factor=0.1, samples=28, **extra)
    expected, updates = with_grad_scaler(case)
    for state, applied in ranks.run(fit_and_count_updates, case):
        assert applied == updates == 10
        assert_close(state, expected, tolerance)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_an_overflow_holds_back_the_scheduler_until_the_scale_fits(pools, world_size, fused):
    case = HalfPrecision(precision="fp16", factor=1e3, fused=fused, samples=7, steps=16)
    results = pools[world_size].run(fit_and_count_updates, case)
    (applied,) = {applied for _, applied in results}
    # A rank's part of a gradient is smaller than the whole, so it may fit one halving earlier.
    assert 0 < with_grad_scaler(case)[1] <= applied < 12
    unscaled = HalfPrecision(precision="fp16", factor=0.1, samples=7, steps=applied)
    assert_close(results[-1][0], with_grad_scaler(unscaled)[0], 2e-3)


def rates_of_each_step(case, scores=()):
    class Recorder(CaseTrainer):
        def train_step(self, batches):
            rates.append(self.optimizers["default"].param_groups[0]["lr"])
            super().train_step(batches)

        def eval_step(self, batch):
            self.metrics["score"].update(scores[self.step - 1], len(batch[0]))

    rates = []
    evaluation = {"val_loader": DataLoader(rows(3), 3), "metrics": {"score": MeanMetric()}} if scores else {}
    case.trainer(Recorder, **evaluation).fit()
    return rates


def test_an_epoch_scheduler_moves_once_in_an_epoch(pools):
    for rates in pools[2].run(rates_of_each_step, Case(scheduler_interval="epoch")):
        assert rates == pytest.approx([0.05] * 4 + [0.045] * 4 + [0.0405] * 2)


class Plateau(Case):
    def scheduler(self, optimizer):
        return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=0)


def test_a_plateau_scheduler_follows_the_monitored_score(pools):
    for rates in pools[2].run(
        rates_of_each_step, Plateau(steps=5, monitor="score", monitor_mode="max", eval_every=1), [1, 2, 2, 3, 3]
    ):
        assert rates == [0.05, 0.05, 0.05, 0.025, 0.025]
    assert "Set monitor" in error_of(pools[2], Plateau())


class StoppedByOneRank(CaseTrainer):
    def compute_loss(self, batch):
        if self.rank == self.world_size - 1:
            self.log("only_here", self.step)
            if self.step == 2:
                self.stop()
        self.log("index", batch[2].double().mean())
        return super().compute_loss(batch)


class Stopping(Case):
    def trainer(self):
        return super().trainer(StoppedByOneRank)


def test_one_rank_may_stop_the_run_and_log_by_itself(ranks):
    results = ranks.run(fit_and_read_log, Stopping(log_every=1))
    for state, step, _ in results:
        assert step == 3
        assert_close(state, Case(steps=3).expected())
    assert [(line["only_here"], line["index"]) for line in results[0][2]] == [(0, 3), (1, 10), (2, 17)]
    x, y, _ = rows(22)[:7]
    assert results[0][2][0]["loss"] == pytest.approx(F.mse_loss(Case().build_model()(x), y).item())


def test_the_first_limit_ends_the_run(pools):
    assert pools[2].run(fit_and_read_log, Case(max_epochs=2))[1][1] == 8


class AllInEvalMode(Case):
    def model(self):
        return super().model().eval()


def test_a_model_in_eval_mode_gets_a_warning(pools):
    (warning,) = pools[2].run(fit, AllInEvalMode())[0][1]
    assert "the whole model is in eval mode" in warning
