"""With a fused optimizer the device decides on an update by itself, and the host hears of it later."""

import copy
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint

from safedist import Mean, all_gather, all_sum
from safedist._parallel.batch_norm_kernels import FUSED, PLAIN
from safedist._runtime import communication
from safedist._step.ledger import Ledger
from tests.run_folder import log_of
from tests.simulated import device
from tests.training import plain
from tests.training.cases import Case, assert_close, caught_error, fit, layers
from tests.training.losses import Meeting, same
from tests.training.norms import NORMS, Normed
from tests.training.precision import HalfPrecision, fit_and_count_updates, with_grad_scaler


class Fused:
    def optimizer(self, model):
        return torch.optim.AdamW(model.parameters(), lr=0.02, eps=1e-3, weight_decay=0.1, fused=True)


class FusedNormed(Fused, Normed):
    pass


class Labelled(Fused, Case):
    """From the second batch on some labels are ignored, and in the third all of the last rank's."""

    def loss(self, model, batch, step):
        ignored = (batch[2] == 8) | (batch[2] >= 18)
        return F.cross_entropy(model(batch[0]), batch[1].argmax(1).masked_fill(ignored, -100))


class Masked(Fused, Case):
    def quotient(self, model, batch):
        return ((model(batch[0]) - batch[1]).square() * (batch[1] > 0)).sum(), (batch[1] > 0).sum()

    def loss(self, model, batch, step):
        return Mean(*self.quotient(model, batch))

    def plain_loss(self, model, batch, step):
        return torch.div(*self.quotient(model, batch))


class Gathering(Fused, Meeting):
    def formula(self, model, x, y, index, gather, total):
        similarities = gather(model(x)) @ gather(model(y)).T
        return similarities.log_softmax(1).diagonal().mean().neg() + 0.01 * total(model(x).sum()).square()


CALM = {
    "batch norm": (FusedNormed, {}),
    "ignored labels": (Labelled, {}),
    "ignored labels, accumulated": (Labelled, {"accumulation": 3}),
    "a Mean, accumulated and clipped": (Masked, {"accumulation": 3, "max_grad_norm": 0.2}),
    "all_gather and all_sum": (Gathering, {}),
    "an average": (FusedNormed, {"ema_decay": 0.9}),
    "ZeRO-1": (FusedNormed, {"shard": "optimizer"}),
}


def fit_and_count_the_fifth_step(case):
    """Its waits for the device, and its messages between the hosts that are waited for as soon as they are sent."""
    dataset, marks, blocking = case.dataset(), ExitStack(), []
    case.dataset = lambda: torch.utils.data.ConcatDataset([dataset] * case.steps)
    trainer, start = case.trainer(), communication.gather_stacked
    loss, counts = trainer.compute_loss, []

    def noting(tensor, purpose):
        blocking.extend([purpose] * tensor.is_cpu)
        return start(tensor, purpose)

    def compute_loss(batch):
        if trainer.step == 4 and not counts:
            counts.append(marks.enter_context(device.counting()))
            marks.enter_context(mock.patch.object(communication, "gather_stacked", noting))
        elif trainer.step == 5:
            marks.close()
        return loss(batch)

    trainer.compute_loss = compute_loss
    with marks:
        trainer.fit()
    return counts[0].waits, blocking


@pytest.mark.parametrize("name", CALM)
def test_a_step_waits_neither_for_the_device_nor_for_a_host(simulated_pools, name):
    kind, settings = CALM[name]
    case = kind(device="sim", samples=21, steps=7, **settings)
    assert simulated_pools[2].run(fit_and_count_the_fifth_step, case) == [({}, [])] * 2


def with_late_news(function, *arguments):
    """As on a busy GPU, whose results never arrive before they are needed."""
    with mock.patch.object(Ledger, "has_arrived", lambda _: False):
        return function(*arguments)


@pytest.mark.parametrize("name", CALM)
def test_such_steps_equal_the_plain_loop(accelerator, name):
    kind, settings = CALM[name]
    case = kind(device=accelerator.name, samples=21, steps=6, **settings)
    for state, _ in accelerator.run(with_late_news, fit, case):
        assert_close(state, case.expected())


class Poisoned(FusedNormed):
    bad_steps = (3, 5, 6)

    def loss(self, model, batch, step):
        x = batch[0].masked_fill((batch[2] % 7 == 6)[:, None], torch.nan) if step in self.bad_steps else batch[0]
        return F.mse_loss(model(x), batch[1])

    def expected(self):
        model = self.build_model()
        optimizer, epoch = self.optimizer(model), plain.windows(self.dataset(), self.batch_size)
        average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.7))
        scheduler = self.scheduler(optimizer)
        for step in (step for step in range(self.steps) if step not in self.bad_steps):
            optimizer.zero_grad()
            self.loss(model, torch.utils.data.default_collate(epoch[step % len(epoch)][0]), step).backward()
            optimizer.step()
            scheduler.step()
            average.update_parameters(model)
        return everything(model, average.module, optimizer)


def everything(model, average, optimizer):
    moments = {
        f"{name} {n}": value for n, own in optimizer.state_dict()["state"].items() for name, value in own.items()
    }
    averages = {f"average {name}": value.detach() for name, value in average.named_parameters()}
    return model.state_dict() | moments | averages | {"lr": torch.tensor(optimizer.param_groups[0]["lr"])}


def fit_everything(case):
    trainer = case.trainer()
    trainer.fit()
    return copy.deepcopy(everything(trainer.model, trainer.ema_model, trainer.optimizers["default"]))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_skipped_step_leaves_weights_buffers_moments_average_and_schedule(accelerator, tmp_path, ranks):
    case = Poisoned(device=accelerator.name, samples=70, ema_decay=0.7, output_dir=tmp_path, log_every=5)
    for state in accelerator.run(with_late_news, fit_everything, case, ranks=ranks):
        assert_close(state, case.expected())
    assert [line["skipped"] for line in log_of(tmp_path)] == [1, 2]


def test_a_run_that_diverges_is_explained(accelerator):
    case = Poisoned(device=accelerator.name, samples=70, bad_steps=range(3, 10), max_skipped_steps=3)
    for message in accelerator.run(with_late_news, caught_error, case):
        assert "3 updates in a row were skipped, up to step 5" in message


class OverflowsLater(HalfPrecision):
    def loss(self, model, batch, step):
        return super().loss(model, batch, step) * (1e4 if step == 4 else 1.0)


def test_fp16_halves_its_scale_as_the_grad_scaler_does(accelerator):
    case = OverflowsLater(precision="fp16", factor=0.1, fused=True, samples=70, device=accelerator.name)
    (state, applied), (expected, steps) = (
        accelerator.run(with_late_news, fit_and_count_updates, case)[1],
        with_grad_scaler(case),
    )
    assert applied == steps == 9
    assert_close(state, expected, 2e-3)


class Surprising(Fused, Case):
    """The dry run sees a plain loss, and the fifth step something else."""

    surprise = None

    def model(self):
        return layers(stem=None, block=None, norm=nn.BatchNorm1d(4), side=nn.BatchNorm1d(4), late=None)

    def formula(self, model, batch, is_late, gather, total):
        (x, y, index), surprise = batch, self.surprise if is_late else None
        hidden = model.block(model.norm(model.stem(x)))
        side = model.side(hidden.tanh())
        if surprise == "a reentrant checkpoint":
            hidden = checkpoint(model.block, hidden, use_reentrant=True)
        if surprise == "an idle layer wakes":
            hidden = model.late(hidden)
        if surprise == "another gather comes first":
            hidden = hidden + gather(torch.cat([hidden, hidden])).mean(0)
        rows = gather(hidden[index % 7 != 1] if surprise == "a gather loses rows" else hidden)
        loss = F.mse_loss(hidden, y) + 0.1 * rows.logsumexp(0).mean()
        return loss if surprise == "a batch norm drops out" else loss + 0.1 * (side * y).mean()

    def loss(self, model, batch, step):
        return self.formula(model, batch, step >= 4, all_gather, all_sum)

    def plain_loss(self, model, batch, step):
        return self.formula(model, batch, step >= 4, same, same)


@pytest.mark.parametrize(
    "surprise",
    [
        "a reentrant checkpoint",
        "an idle layer wakes",
        "another gather comes first",
        "a gather loses rows",
        "a batch norm drops out",
    ],
)
def test_a_surprise_changes_the_plan_and_not_the_result(accelerator, surprise):
    case = Surprising(surprise=surprise, device=accelerator.name, samples=49, steps=7, unused_parameters="ignore")
    for state, _ in accelerator.run(with_late_news, fit, case):
        assert_close(state, case.expected())


@pytest.mark.parametrize("norm", NORMS)
def test_every_kind_of_batch_norm_equals_the_plain_loop(accelerator, norm):
    case = Normed(norm=norm, samples=23, steps=4, device=accelerator.name)
    assert_close(accelerator.run(fit, case)[1][0], case.expected())


@pytest.mark.cuda
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dtype, tolerance", [(torch.float64, 1e-12), (torch.float32, 1e-4), (torch.bfloat16, 3e-2)])
def test_the_fused_kernels_follow_the_plain_arithmetic(layout, dtype, tolerance):
    torch.manual_seed(0)
    x, dy = (own.to(dtype).contiguous(memory_format=layout) for own in torch.randn(2, 7, 6, 5, 4, device="cuda"))
    wide = torch.promote_types(dtype, torch.float32)
    weight, bias = torch.randn(2, 6, device="cuda", dtype=wide)
    results = []
    for kernels in (PLAIN, FUSED):
        running = [torch.zeros_like(bias), torch.ones_like(bias)]
        # The first rank has nothing.
        parts = [(torch.ones_like(bias),) * 2, kernels.statistics(x[:3], 1e-5), kernels.statistics(x[3:], 1e-5)]
        means, invstds = map(torch.stack, zip(*parts, strict=True))
        counts = weight.new_tensor([1e-30, 60, 80])
        mean, invstd = kernels.merge(x, means, invstds, *running, 0.1, 1e-5, counts)
        sums = kernels.gradient_sums(dy, x, mean, invstd, weight, True, True, True)
        dx = kernels.input_gradient(dy, x, mean, invstd, weight, *sums[:2], counts.int())
        results.append([kernels.normalise(x, weight, bias, mean, invstd, 1e-5), dx, *sums, *running])
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)
