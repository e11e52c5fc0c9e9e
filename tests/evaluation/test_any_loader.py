"""Scoring and collecting on any loader, with any weights."""

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchmetrics import MeanSquaredError

from safedist import SafeTrainer, TrainerConfig
from tests.training.cases import Case, CaseTrainer, assert_close, error_of, rows
from tests.training.loaders import Stream


class Scoring(CaseTrainer):
    def eval_step(self, batch):
        self.metrics["error"].update(self.model(batch[0]), batch[1])


def error_on(model, count, seed):
    x, y, _ = rows(count, seed=seed).tensors
    return pytest.approx(F.mse_loss(model(x), y).item(), rel=1e-6)


def bare_trainer(**settings):
    config = TrainerConfig(device="cpu", **settings)
    return Scoring(Case().build_model(), None, None, config, metrics={"error": MeanSquaredError()})


def score_sets(**settings):
    trainer = bare_trainer(**settings)
    trainer.val_loader = {"day": DataLoader(rows(7, seed=1), 5), "night": DataLoader(rows(2, seed=2), 5)}
    return trainer.evaluate(), trainer.evaluate(DataLoader(rows(11, seed=3), 8))


@pytest.mark.parametrize("world_size, size", [(1, None), (2, 2), (3, None)])
def test_each_set_is_scored_by_itself_with_no_optimizer(pools, world_size, size):
    model = Case().build_model()
    for sets, other in pools[world_size].run(score_sets, micro_batch_size=size):
        assert sets == {"day/error": error_on(model, 7, 1), "night/error": error_on(model, 2, 2)}
        assert other == {"error": error_on(model, 11, 3)}


LOADERS = {
    "in order": lambda: DataLoader(rows(11), 5),
    "shuffled and dropping": lambda: DataLoader(rows(11), 5, shuffle=True, drop_last=True),
    "a stream": lambda: DataLoader(Stream(11), 5),
    "ready-made": lambda: list(DataLoader(rows(11), 5)),
}


def collect(name, size):
    trainer = bare_trainer(micro_batch_size=size)

    def describe(batch):
        assert not (torch.is_grad_enabled() or trainer.model.training)
        assert len(batch[0]) <= (size or 5)
        return {"output": trainer.model(batch[0]), "both": (batch[2].numpy(), [f"row {n}" for n in batch[2].tolist()])}

    return trainer.collect(describe, LOADERS[name]())


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.parametrize("world_size, size", [(1, None), (2, 2), (3, None)])
def test_collect_gives_each_sample_once_and_in_order(pools, name, world_size, size):
    expected = Case().build_model()(rows(11).tensors[0]).detach()
    for result in pools[world_size].run(collect, name, size):
        torch.testing.assert_close(result["output"], expected, rtol=0, atol=1e-12)
        assert (result["both"][0].tolist(), result["both"][1]) == ([*range(11)], [f"row {n}" for n in range(11)])


MISTAKES = {
    "it is a scalar for a whole batch": lambda trainer: trainer.collect(
        lambda batch: batch[0].mean(), LOADERS["in order"]()
    ),
    "the result['x']: its rows have the shapes": lambda trainer: trainer.collect(
        lambda batch: {"x": batch[0][:, : len(batch[0])]}, LOADERS["in order"]()
    ),
    "has no best checkpoint. Train with monitor": lambda trainer: trainer.load_weights("best"),
    "there are no weights at nowhere": lambda trainer: trainer.load_weights("nowhere"),
    "fit needs an optimizer and a train_loader": SafeTrainer.fit,
}


def make_mistake(words):
    MISTAKES[words](bare_trainer())


@pytest.mark.parametrize("words", MISTAKES)
def test_a_mistake_is_named_on_every_rank(pools, words):
    assert words in error_of(pools[2], words, make_mistake)


def weights_from(folder):
    case = Case(output_dir=folder, monitor="error", eval_every=1, checkpoint_every=4, steps=5)
    trainer, found = case.trainer(Scoring, val_loader=case.loader(), metrics={"error": MeanSquaredError()}), []
    trainer.fit()
    for source in ("best", folder / "checkpoints/step-00000004", folder, folder / "model.safetensors"):
        trainer.model[0].weight.data.zero_()
        trainer.load_weights(source)
        found.append({name: value.clone() for name, value in trainer.model.state_dict().items()})
    return found


def load_into_another_model(folder):
    SafeTrainer(torch.nn.Sequential(torch.nn.Linear(4, 5))).load_weights(folder)


def test_weights_come_from_any_source_and_must_fit(pools, tmp_path):
    x, y, _ = rows(22).tensors
    model, errors = Case().build_model(), []
    for steps in range(1, 6):
        model.load_state_dict(Case(steps=steps).expected())
        errors.append(F.mse_loss(model(x), y).item())
    for state, steps in zip(
        pools[2].run(weights_from, tmp_path)[1], [errors.index(min(errors)) + 1, 4, 5, 5], strict=True
    ):
        assert_close(state, Case(steps=steps).expected())
    assert_close(load_file(tmp_path / "model.safetensors"), state, 0)
    assert "0.weight (saved [6, 4], here [5, 4])" in error_of(pools[2], tmp_path, load_into_another_model)
