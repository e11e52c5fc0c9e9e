"""Settings and terms that the step resolves by itself."""

import time
from unittest import mock

import pytest
import torch

from safedist import Mean, SafedistError
from safedist._step import compiled_graphs
from tests.ranks import own_rank
from tests.run_folder import log_of
from tests.training.cases import Case, assert_close, error_of, fit
from tests.training.compiling import counting_graphs, without_code_generation
from tests.training.norms import Normed


def precision_on(device, has_bf16):
    with mock.patch.object(torch.get_device_module(device), "is_bf16_supported", lambda: has_bf16, create=True):
        return Case(precision="auto", device=device).trainer().config.precision


@pytest.mark.parametrize(
    "device, has_bf16, expected", [("cpu", True, "fp32"), ("sim", True, "bf16"), ("sim", False, "fp16")]
)
def test_auto_precision_follows_the_device(simulated_pools, device, has_bf16, expected):
    assert simulated_pools[1].run(precision_on, device, has_bf16) == [expected]


def graphs_of_two_steps(case):
    with without_code_generation(), counting_graphs() as runs:
        trainer = case.trainer()
        trainer.after_step(trainer.stop)
        trainer.fit()
    return len(runs)


def test_auto_does_not_compile_on_the_cpu(pools):
    assert pools[1].run(graphs_of_two_steps, Case(compile="auto", steps=5000)) == [0]


@pytest.mark.cuda
@pytest.mark.parametrize("accelerator", ["cuda"], indirect=True)
@pytest.mark.parametrize("steps, graphs", [(1999, 0), (2000, 1)])
def test_auto_compiles_a_long_run_on_a_gpu(accelerator, steps, graphs):
    assert accelerator.run(graphs_of_two_steps, Case(compile="auto", steps=steps, device="cuda"), ranks=1) == [graphs]


def fit_with_a_slow_compiler(case):
    with without_code_generation():
        compile_graph = compiled_graphs.inductor

        def slow(*arguments):
            time.sleep(4 * own_rank())
            return compile_graph(*arguments)

        with mock.patch.object(compiled_graphs, "inductor", slow):
            return fit(case)


def test_a_rank_that_compiles_for_longer_is_not_taken_for_hung(pools):
    case = Normed(samples=21, steps=2, compile=True, timeout_seconds=2.5)
    assert_close(pools[2].run(fit_with_a_slow_compiler, case)[0][0], case.expected())


def test_a_mean_is_weighted_by_a_number():
    mean = Mean(torch.tensor(6.0), 4)
    weighted = [2 * mean, mean * 0.5, mean / 3, -mean, torch.tensor(2.0) * mean]
    assert [(float(own.total), own.count) for own in weighted] == [(12, 4), (3, 4), (2, 4), (-6, 4), (12, 4)]
    for add in (lambda: mean + 1, lambda: sum([mean, mean])):
        with pytest.raises(SafedistError, match="Return the terms in a dict"):
            add()


class Grouped(Case):
    def optimizer(self, model):
        first, last = model[0], model[2]
        groups = [{"params": [last.weight]}, {"params": [last.bias]}, {"params": first.parameters(), "lr": 0.01}]
        return torch.optim.SGD(groups, lr=0.1)


def test_the_log_has_each_rate_that_a_group_has(pools, tmp_path):
    pools[1].run(fit, Grouped(steps=1, output_dir=tmp_path))
    (line,) = log_of(tmp_path)
    assert {key: value for key, value in line.items() if "lr" in key} == pytest.approx({"lr": 0.09, "lr/group2": 0.009})


class TensorRate(Case):
    def optimizer(self, model):
        return torch.optim.SGD(model.parameters(), lr=torch.tensor(0.05, dtype=torch.float64))

    def trainer(self):
        trainer = super().trainer()
        trainer.after_step(
            lambda: trainer.optimizers["default"].param_groups[0]["lr"].mul_(1 + trainer.rank * (trainer.step == 3))
        )
        return trainer


def test_ranks_whose_tensor_rates_come_apart_are_stopped(pools):
    assert "disagree on a learning rate" in error_of(pools[2], TensorRate())
