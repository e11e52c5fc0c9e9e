"""safedist leaves a sound program as it is: its random stream, its batches, its teacher and its loaders."""

import copy
import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, Subset
from torchmetrics import MeanSquaredError

from safedist import Mean
from tests.run_folder import log_of
from tests.training.cases import Case, CaseTrainer, assert_close, assert_same, fit, rows


class Unseeded(Case):
    steps = 1

    def build_model(self):
        return self.model().double()

    def loss(self, model, batch, step):
        self.draw = float(torch.rand(()))
        return super().loss(model, batch, step)


def ensemble(program_seed, others_seed):
    """Each member's first weight, and what its loss drew. The program means to seed only torch."""
    np.random.seed(others_seed)
    random.seed(others_seed)
    torch.manual_seed(program_seed)
    members = []
    for _ in range(3):
        trainer = (case := Unseeded()).trainer()
        weight = trainer.model[0].weight[0, 0].item()
        trainer.fit()
        members.append((weight, case.draw))
    return members


def test_models_built_in_a_loop_differ_and_follow_the_programs_seed(pools):
    members = pools[1].run(ensemble, 5, 0)[0]
    torch.manual_seed(5)
    assert members[0][0] == Unseeded().build_model()[0].weight[0, 0].item()
    assert pools[2].run(ensemble, 5, 1)[0][1:] == [pytest.approx(member) for member in members[1:]]
    weights, draws = zip(*members, *pools[1].run(ensemble, 6, 0)[0], strict=True)
    assert (len(set(weights)), len(set(draws))) == (6, 1)


class ChangesItsBatch(Case):
    steps, accumulation, how = 4, 2, None

    def dataset(self):
        return [{"x": x, "y": y} for x, y, _ in rows(self.samples)]

    def loss(self, model, batch, step):
        if self.how == "in place":
            batch["x"][:, :2] *= 2
        elif self.how == "through NumPy":
            batch["x"].numpy()[:] += 1
        elif self.how == "rebinds":
            batch["x"] = batch["x"] * 2
        target = batch.pop("y") if self.how == "pops" else batch["y"]
        return F.mse_loss(model(batch["x"]), target)


@pytest.mark.parametrize("how", ["in place", "through NumPy", "rebinds", "pops"])
def test_a_loss_may_change_its_batch(pools, how):
    assert_same(pools[2], ChangesItsBatch(how=how))


class MomentumEncoder(Case):
    steps, how = 4, None

    def model(self):
        query = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 4))
        # Zero weights make the dry run try made-up ones.
        nn.init.zeros_(query[1].weight)
        return nn.ModuleDict({"query": query, "key": copy.deepcopy(query).requires_grad_(False)})

    def loss(self, model, batch, step):
        queries, keys = list(model.query.parameters()), list(model.key.parameters())
        with torch.no_grad():
            for query, key in zip(queries, keys, strict=True):
                if self.how == "rebinds":
                    key.data = 0.9 * key.data + 0.1 * query.data
                elif self.how == "in place":
                    key.data.mul_(0.9).add_(query.data, alpha=0.1)
            if self.how == "foreach":
                torch.optim.swa_utils.get_ema_multi_avg_fn(0.9)(keys, queries, None)
        return F.mse_loss(model.query(batch[0]) + model.key(batch[0]), batch[1])


@pytest.mark.parametrize("how, world_size", [("rebinds", 1), ("rebinds", 2), ("in place", 2), ("foreach", 2)])
def test_a_momentum_encoder_moves_once_in_a_step(pools, how, world_size):
    assert_same(pools[world_size], MomentumEncoder(how=how))


class Scoring(CaseTrainer):
    def eval_step(self, batch):
        self.metrics["error"].update(self.model(batch[0]), batch[1])


def scores_on_two_sets(starts_with_one):
    first, second = DataLoader(rows(5, seed=1), 3), DataLoader(rows(7, seed=2), 4)
    metrics = {"error": MeanSquaredError().set_dtype(torch.float64)}
    trainer = Case(steps=2).trainer(Scoring, val_loader=first if starts_with_one else None, metrics=metrics)
    trainer.fit()
    scores = []
    for trainer.val_loader in (second, first):
        scores.append(trainer.evaluate()["error"])
    return scores


@pytest.mark.parametrize("starts_with_one", [True, False])
def test_an_assigned_val_loader_is_the_one_that_is_scored(pools, starts_with_one):
    model = Case().build_model()
    model.load_state_dict(Case(steps=2).expected())
    expected = [F.mse_loss(model(x), y).item() for x, y, _ in (rows(7, seed=2).tensors, rows(5, seed=1).tensors)]
    assert pools[2].run(scores_on_two_sets, starts_with_one) == [pytest.approx(expected, abs=1e-9)] * 2


class Endless(torch.utils.data.Sampler):
    def __iter__(self):
        return itertools.cycle(range(21))


class OnlyBatches(Dataset):
    def __len__(self):
        return 22

    def __getitems__(self, indices):
        return [rows()[index] for index in indices]


class OddLoader(Case):
    steps, kind = 5, None

    def dataset(self):
        return Subset(rows(), range(21))

    def loader(self):
        if self.kind == "endless sampler":
            return DataLoader(rows(), 7, sampler=Endless())
        if self.kind == "endless batch sampler":
            return DataLoader(rows(), batch_sampler=itertools.cycle(np.arange(21).reshape(3, 7).tolist()))
        inner = Subset(OnlyBatches(), list(range(22))) if self.kind == "nested subsets" else OnlyBatches()
        return DataLoader(Subset(inner, list(range(21))), 7)


@pytest.mark.parametrize("kind", ["endless sampler", "endless batch sampler", "subset", "nested subsets"])
def test_a_loader_that_torch_accepts_trains(pools, kind):
    assert_same(pools[2], OddLoader(kind=kind))


class WithAValue(Case):
    steps, how = 2, None

    def loss(self, model, batch, step):
        output = model(batch[0])
        error = F.mse_loss(output, batch[1])
        accuracy = (output.argmax(1) == batch[1].argmax(1)).double().mean()
        return {"error": error, "shown": {"detach": error.detach(), "item": error.item(), "argmax": accuracy}[self.how]}


@pytest.mark.parametrize("how", ["detach", "item", "argmax"])
def test_a_value_among_the_terms_is_pointed_to_log(pools, tmp_path, how):
    weights, (warning,) = pools[2].run(fit, WithAValue(how=how, output_dir=tmp_path))[0]
    assert "self.log('shown', value)" in warning
    assert_close(weights, Case(steps=2).expected())
    line = log_of(tmp_path)[-1]
    assert line["loss"] == pytest.approx(line["loss/error"] + line["loss/shown"])


class SecondLoader(CaseTrainer):
    def compute_loss(self, batch):
        return {"labelled": super().compute_loss(batch), "other": self.model(next(self.unlabelled)).square().mean()}


class SemiSupervised(Case):
    def unlabelled(self):
        return rows(2 * self.steps, seed=3).tensors[0].split(2)

    def trainer(self):
        trainer = super().trainer(SecondLoader)
        trainer.unlabelled = iter(self.unlabelled())
        return trainer

    def plain_loss(self, model, batch, step):
        return self.loss(model, batch, step) + model(self.unlabelled()[step]).square().mean()


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_rehearsal_takes_nothing_from_a_second_loader(pools, world_size):
    assert assert_same(pools[world_size], SemiSupervised()) == []


def test_every_piece_gets_the_same_item_of_a_second_loader(pools):
    assert assert_same(pools[1], SemiSupervised(micro_batch_size=3)) == []


class LateMean(SemiSupervised):
    """The step in which a Mean first appears is taken again."""

    def loss(self, model, batch, step):
        errors = (model(batch[0]) - batch[1]).square()
        return Mean(errors.sum(), errors.numel()) if step >= 2 else None

    def plain_loss(self, model, batch, step):
        return F.mse_loss(model(batch[0]), batch[1]) * (step >= 2) + model(self.unlabelled()[step]).square().mean()


def test_a_pass_that_is_taken_again_takes_nothing_more_from_a_second_loader(pools):
    assert assert_same(pools[2], LateMean()) == []
