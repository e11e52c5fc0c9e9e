"""What a step asks of the simulated device: its waits, its operators, and when its gradients go out."""

import cProfile
import pstats
from contextlib import ExitStack, suppress

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from safedist import SafeTrainer, TrainerConfig
from tests.simulated import device
from tests.training.cases import Case, assert_close, fit, layers


def count_a_step_of_resnet50(batch_norm, fused):
    import torchvision

    class Counted(SafeTrainer):
        # From one loss to the next is one whole turn of the loop. Overriding train_step would change that turn.
        def compute_loss(self, batch):
            if self.step == 3:
                raise InterruptedError
            if self.step == 2:
                counted.append(window.enter_context(device.counting()))
            return F.cross_entropy(self.model(batch[0]), batch[1])

    counted, model = [], torchvision.models.resnet50(num_classes=3)
    loader = DataLoader(TensorDataset(torch.randn(20, 3, 32, 32), torch.arange(20) % 3), 4)
    config = TrainerConfig(max_steps=4, batch_norm=batch_norm, split_check="off")
    with ExitStack() as window, suppress(InterruptedError):
        Counted(
            model, torch.optim.SGD(model.parameters(), lr=1e-6, momentum=0.9, fused=fused or None), loader, config
        ).fit()
    (counts,) = counted
    return counts


@pytest.mark.parametrize("batch_norm, fused, most_operators", [("sync", True, 1300), ("local", False, 650)])
def test_resnet50_launches_few_operators_and_never_waits_for_a_fused_optimizer(
    simulated_pools, batch_norm, fused, most_operators
):
    for counts in simulated_pools[2].run(count_a_step_of_resnet50, batch_norm, fused, time_limit=240):
        print(counts.operators.total(), counts)
        assert counts.operators["convolution_backward"] == 53
        assert counts.waits.total() == (0 if fused else 1)
        assert counts.operators.total() <= most_operators


def calls_in_a_step_of_resnet50():
    """Under safedist, and in the plain loop. cProfile counts the built-in functions too."""
    import torchvision

    def loss(batch):
        steps.append(None)
        if (trainer and trainer.step == 4) or (not trainer and len(steps) == 3):
            profile.disable()
            raise InterruptedError
        if (trainer and trainer.step == 3) or (not trainer and len(steps) == 2):
            profile.enable()
        return F.cross_entropy(model(batch[0]), batch[1])

    model, calls = torchvision.models.resnet50(num_classes=3), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    loader = DataLoader(TensorDataset(torch.randn(24, 3, 32, 32), torch.arange(24) % 3), 4)
    for trainer in (SafeTrainer(model, optimizer, loader, TrainerConfig(max_steps=6, device="cpu")), None):
        profile, steps = cProfile.Profile(), []
        with suppress(InterruptedError):
            if trainer:
                trainer.compute_loss = loss
                trainer.fit()
            for batch in loader:
                optimizer.zero_grad()
                loss(batch).backward()
                optimizer.step()
        calls.append(pstats.Stats(profile).total_calls)
    return calls


def test_a_step_makes_few_more_calls_than_the_plain_loop(pools):
    [(ours, plain)] = pools[1].run(calls_in_a_step_of_resnet50)
    assert 0 < ours - plain <= 1000


class WithIdleHead(Case):
    steps = 4

    def model(self):
        return layers(body=None, idle=None)

    def loss(self, model, batch, step):
        if step == 2 and batch[0].device.type == "sim":
            self.counts = self.window.enter_context(device.counting())
        elif step == 3 and batch[0].device.type == "sim":
            self.window.close()
        return F.mse_loss(model.body(batch[0]), batch[1])


def fit_and_count_waits(case):
    with ExitStack() as case.window:
        state, _ = fit(case)
    return {name: value.cpu() for name, value in state.items()}, case.counts.waits


def test_an_idle_head_keeps_its_weights_and_costs_no_wait(simulated_pools):
    case = WithIdleHead(device="sim", split_check="off")
    for state, waits in simulated_pools[2].run(fit_and_count_waits, case):
        assert waits.total() == 1
        assert_close(state, case.expected())


class Wide(Case):
    """Its last layers fill the first bucket, and each rank of `Wide(swapped=True)` reaches one at another time."""

    steps, samples, swapped = 3, 21, False

    def model(self):
        norms = {"early": nn.BatchNorm1d(400), "late": nn.BatchNorm1d(400)}
        return layers(stem=nn.Linear(4, 400), **norms, side=nn.Linear(400, 400), head=nn.Linear(400, 4))

    def loss(self, model, batch, step):
        stem = model.stem(batch[0])
        hidden = model.early(stem)
        if self.swapped and 0 in batch[2] % 7:
            side, hidden = model.side(hidden), model.late(hidden.tanh())
        else:
            hidden, side = model.late(hidden.tanh()), model.side(hidden)
        if step == 2 and stem.device.type == "sim":
            counts = self.window.enter_context(device.counting())
            stem.register_hook(lambda _: self.sums.append(counts.collectives["all_reduce"]))
        return F.mse_loss(model.head((hidden + side).tanh()), batch[1])


def sums_before_the_first_layer(case):
    case.sums = []
    with ExitStack() as case.window:
        state, _ = fit(case)
    return {name: value.cpu() for name, value in state.items()}, case.sums


@pytest.mark.parametrize("swapped", [False, True])
def test_gradients_go_out_during_backward_once_its_own_collectives_are_done(simulated_pools, swapped):
    """The back end refuses ranks whose order of collectives differs, across all groups."""
    case = Wide(swapped=swapped, device="sim", split_check="off")
    for state, sums in simulated_pools[2].run(sums_before_the_first_layer, case):
        # Each batch norm has one sum of its own.
        assert sums == [2 + 1]
        assert_close(state, case.expected())
