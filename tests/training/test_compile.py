"""`compile=True` changes the speed, and nothing else."""

import shutil
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from safedist import Mean
from tests.run_folder import log_of
from tests.training.cases import Case, CaseTrainer, assert_close, collected_warnings, layers
from tests.training.compiling import counting_graphs, without_code_generation
from tests.training.losses import Contrastive, Mixed
from tests.training.norms import Normed


def fit_compiled(case, generates_code=False):
    """The weights, the warnings, and for each graph how often it ran."""
    case.settings["compile"] = True
    backend = nullcontext() if generates_code else without_code_generation()
    with collected_warnings() as messages, backend, counting_graphs() as runs:
        trainer = case.trainer()
        trainer.fit()
    return trainer.model.state_dict(), messages, runs


def assert_same_compiled(ranks, case, **options):
    results = ranks.run(fit_compiled, case, time_limit=360, **options)
    for state, *_ in results:
        assert_close(state, case.expected())
    return results[0][1:]


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler on the CPU")
@pytest.mark.timeout(400)
def test_generated_code_with_batch_norm_equals_the_plain_loop(pools):
    # The comparison, and all steps but the two short ones.
    assert assert_same_compiled(pools[2], Normed(samples=24), generates_code=True) == ([], [9])


class Labelled(Case):
    weight = None

    def loss(self, model, batch, step):
        labels = batch[1].argmax(1).masked_fill((batch[2] % 7 > 3) & (batch[2] > 7), -100)
        weight = self.weight and batch[0].new_tensor(self.weight)
        return F.cross_entropy(model(batch[0]), labels, weight).double()


class Gathering(Contrastive):
    def formula(self, model, x, y, index, gather, total):
        similarities = gather(model(x)) @ gather(model(y)).T
        return similarities.log_softmax(1).diagonal().mean().neg() + 0.01 * total(model(x).sum()).square()


class Masked(Case):
    def errors(self, model, batch):
        return (model(batch[0]) - batch[1]).square() * (batch[1] > 0), (batch[1] > 0).sum()

    def loss(self, model, batch, step):
        errors, count = self.errors(model, batch)
        return {"masked": 2 * Mean(errors.sum(), count), "all": errors.mean()}

    def plain_loss(self, model, batch, step):
        errors, count = self.errors(model, batch)
        return 2 * errors.sum() / count + errors.mean()


class WithIdleHead(Case):
    def model(self):
        return layers(body=None, idle=None)

    def loss(self, model, batch, step):
        model.idle(batch[0])
        return F.mse_loss(model.body(batch[0]), batch[1])


class Activated(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).tanh()


class WithSubclass(Case):
    def model(self):
        return nn.Sequential(nn.Linear(4, 4), Activated(4), nn.Linear(4, 4))


ONE_GRAPH = {
    "batch norm": Normed(samples=21),
    "a subclass of batch norm": WithSubclass(samples=21),
    "all_gather and all_sum": Gathering(samples=21),
    "Mean, accumulated and clipped": Masked(samples=28, accumulation=2, max_grad_norm=0.5),
    "class weights": Labelled(samples=21, weight=[1.0, 2.0, 0.5, 3.0]),
    "an idle head": WithIdleHead(samples=21, unused_parameters="ignore"),
}


@pytest.mark.parametrize("name", ONE_GRAPH)
def test_the_loss_is_one_graph_and_equals_the_plain_loop(pools, name):
    warnings, runs = assert_same_compiled(pools[2], case := ONE_GRAPH[name])
    assert (warnings, runs) == ([], [(1 + case.steps) * case.accumulation])


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize("kind", [Normed, Gathering])
def test_other_numbers_of_ranks_with_a_short_last_batch(pools, world_size, kind):
    warnings, runs = assert_same_compiled(pools[world_size], kind(samples=23))
    assert (warnings, runs) == ([], [9])


def test_labels_that_are_ignored_only_later_get_their_true_weight(pools):
    assert assert_same_compiled(pools[2], Labelled(samples=21))[0] == []


def test_a_loss_with_graph_breaks_equals_the_plain_loop(pools):
    assert_same_compiled(pools[2], Mixed(samples=21))


class Ramped(Normed):
    def loss(self, model, batch, step):
        return (1 + step) / 10 * super().loss(model, batch, step)


def test_a_loss_that_reads_the_step_goes_on_eagerly_and_says_so(pools):
    (warning,), _ = assert_same_compiled(pools[2], Ramped(samples=21))
    assert "would keep recompiling" in warning


class Switched(Normed):
    def trainer(self):
        trainer, self.is_late = super().trainer(), False
        trainer.after_step(lambda: setattr(self, "is_late", trainer.step >= 3))
        return trainer

    def loss(self, model, batch, step):
        return (0.5 if self.is_late else 1.0) * super().loss(model, batch, step)

    def plain_loss(self, model, batch, step):
        return (0.5 if step >= 3 else 1.0) * super().loss(model, batch, step)


def test_a_flag_that_a_hook_changes_gets_a_second_graph(pools):
    # Two steps run eagerly before it is worth compiling again.
    assert assert_same_compiled(pools[2], Switched(samples=21)) == ([], [1 + 3, 1 + 5])


class FlaggedOnOneRank(Switched):
    def loss(self, model, batch, step):
        value = Normed.loss(self, model, batch, step)
        return value + 0.0 if self.is_late else value

    def trainer(self):
        trainer, self.is_late = Normed.trainer(self), False
        trainer.after_step(lambda: setattr(self, "is_late", trainer.rank == 1 and trainer.step == 4))
        return trainer

    def plain_loss(self, model, batch, step):
        return Normed.loss(self, model, batch, step)


def test_an_eager_rank_meets_a_compiled_one_in_batch_norm(pools):
    results = pools[2].run(fit_compiled, case := FlaggedOnOneRank(samples=21))
    # The step in which the loss changes is checked, and taken again.
    assert [runs for *_, runs in results] == [[12], [10]]
    assert_close(results[1][0], case.expected())


class Treacherous(Case):
    def loss(self, model, batch, step):
        return super().loss(model, batch, step) * (1.01 if torch.compiler.is_compiling() else 1.0)


def test_a_compiled_pass_that_differs_is_not_used(pools):
    (warning,), runs = assert_same_compiled(pools[2], Treacherous(samples=21))
    assert "differs from the eager one in the loss (by 1.0e-02)" in warning
    assert runs == [1]


class Single(Case):
    def build_model(self):
        return super().build_model().float()

    def loss(self, model, batch, step):
        return F.mse_loss(model(batch[0].float()), batch[1].float()) * (1.2 if torch.compiler.is_compiling() else 1.0)


def test_rounding_does_not_excuse_a_difference_in_float32(pools):
    [(state, (warning,), _)] = pools[1].run(fit_compiled, case := Single(samples=21))
    assert "differs from the eager one" in warning
    assert_close(state, case.expected(), 1e-6)


def fit_where_one_rank_cannot_compile(case):
    def fail(*_):
        raise RuntimeError("no compiler")

    case.settings["compile"] = True
    with collected_warnings() as messages, without_code_generation():
        trainer = case.trainer()
        with mock.patch("safedist._step.compiled_graphs.inductor", fail) if trainer.rank else nullcontext():
            trainer.fit()
    return trainer.model.state_dict(), messages


def test_a_failure_on_one_rank_makes_all_go_on_eagerly(pools):
    state, (warning,) = pools[2].run(fit_where_one_rank_cannot_compile, case := Normed(samples=21))[0]
    assert "failed to compile (RuntimeError: no compiler)" in warning
    assert_close(state, case.expected())


class Logging(CaseTrainer):
    def compute_loss(self, batch):
        self.log("first", batch[2].double().mean())
        return super().compute_loss(batch)


def logged_when_compiled(folder):
    with without_code_generation(), counting_graphs() as runs:
        Case(samples=21, steps=3, compile=True, log_every=1, output_dir=folder).trainer(Logging).fit()
    return runs


def test_a_compiled_loss_may_log(pools, tmp_path):
    assert pools[2].run(logged_when_compiled, tmp_path) == [[4], [4]]
    assert [line["first"] for line in log_of(tmp_path)] == [3, 10, 17]


def resumed(folder, first, second):
    for steps, compiles in ((4, first), (10, second)):
        with without_code_generation():
            trainer = Normed(samples=21, steps=steps, compile=compiles, output_dir=folder).trainer()
            trainer.fit("auto")
    return trainer.model.state_dict()


@pytest.mark.parametrize("first", [False, True])
def test_compiled_and_eager_runs_resume_each_other(pools, tmp_path, first):
    assert_close(pools[2].run(resumed, tmp_path, first, not first)[1], Normed(samples=21).expected())
