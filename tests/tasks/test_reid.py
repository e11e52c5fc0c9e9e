"""The re-identification recipes, from the files to the scores and the pictures."""

import copy
import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F
from torch.utils.data import DataLoader

from safedist import TrainerConfig
from safedist.tasks.reid import ReidModel, ReidTrainer, draw_demo_set
from tests.cli.harness import safedist
from tests.tasks.drawn import write_market
from tests.tasks.runs import build, fit_and_predict

TINY = ["model.backbone=test_resnet", "model.pretrained=false"]
SMALL_BATCHES = ["data.size=[64,32]", "data.batch_size=8", "data.images_per_identity=2", "data.val_batch_size=5"]


def model_and_batches():
    torch.manual_seed(0)
    model = ReidModel(3, "test_resnet", pretrained=False, ibn=True, non_local=True, pooling="gem").double()
    identities = [0, 0, 1, 1, 2, 2, 0, 1] * 4
    samples = [{"image": torch.randn(3, 32, 32, dtype=torch.float64), "identity": i} for i in identities]
    return model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=0.01), DataLoader(samples, 8)


def train_with_freeze(folder):
    model, optimizer, loader = model_and_batches()
    config = TrainerConfig(max_epochs=1, output_dir=folder, device="cpu")
    ReidTrainer(model, optimizer, loader, config, freeze_steps=2).fit()
    return model.state_dict()


def test_ranks_mine_the_global_batch_and_thaw_the_backbone_as_a_plain_loop_does(ranks, tmp_path):
    model, optimizer, loader = model_and_batches()
    for step, batch in enumerate(loader):
        model.backbone.train(step >= 2).requires_grad_(step >= 2)
        (pooled, embedding), identities = model(batch["image"]), batch["identity"]
        loss = F.cross_entropy(embedding @ model.classifier.weight.T, identities, label_smoothing=0.1)
        for anchor, identity in zip(pooled, identities, strict=True):
            distances = (pooled - anchor).norm(dim=1)
            gap = distances[identities == identity].max() - distances[identities != identity].min()
            loss = loss + (gap + 0.3).relu() / 8
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    for weights in ranks.run(train_with_freeze, tmp_path):
        torch.testing.assert_close(weights, model.state_dict(), rtol=0, atol=1e-9)


def read_table(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("recipe", ["reid/small", "reid/bot_r50"])
def test_scores_and_matches_on_three_ranks_are_those_of_the_predicted_embeddings(pools, tmp_path, recipe):
    root, settings = write_market(tmp_path / "set", 8), [*TINY, *SMALL_BATCHES, "run.max_steps=2"]
    scores = pools[3].run(fit_and_predict, recipe, root, tmp_path, *settings, inputs="*[yt]/*.png")

    saved, table = np.load(tmp_path / "embeddings.npz"), read_table(tmp_path / "matches.csv")
    embedding = dict(zip(map(Path, saved["paths"]), saved["embeddings"].astype(float), strict=True))
    places = []
    for query in root.glob("query/*"):
        order = sorted(root.glob("bounding_box_test/*"), key=lambda other: -embedding[query] @ embedding[other])
        assert [Path(row["match"]) for row in table if row["query"] == str(query)] == order[:10]
        assert Image.open(tmp_path / f"{query.stem}-matches.jpg").height > 128
        # A name holds only the identity and the camera, and one image of the gallery is a match.
        places.append([other.name[:4] for other in order if other.name != query.name].index(query.name[:4]) + 1)
    expected = {f"rank{k}": np.mean(np.array(places) <= k) for k in (1, 5, 10)}
    expected |= dict.fromkeys(["map", "minp"], np.mean(1 / np.array(places)))
    assert scores[0] == scores[1] == scores[2] == pytest.approx(expected, abs=1e-12)


def train_ships(root, *settings):
    trainer = build("reid/sbs_r50_ibn", root, *settings)
    before = copy.deepcopy(trainer.model.state_dict())
    trainer.fit()
    weights = {name: value.detach() for name, value in trainer.model.named_parameters()}
    return weights, [name for name, value in weights.items() if torch.equal(value, before[name])]


@pytest.mark.long
def test_sgd_under_fp16_with_74_identities_changes_the_weights(pools, tmp_path):
    """With flattened parameters, this set-up fails under AMP and learns nothing without it."""
    sgd = ["optimizer._target_=torch.optim.SGD", "optimizer.lr=0.01", "optimizer.momentum=0.9"]
    data = ["data.size=[256,256]", "data.batch_size=4", "data.images_per_identity=2"]
    run = ["run.precision=fp16", "run.max_steps=20", "trainer.freeze_steps=14", f"run.output_dir={tmp_path / 'run'}"]

    first, second = pools[2].run(train_ships, write_market(tmp_path / "set", 74), *TINY, *sgd, *data, *run)

    torch.testing.assert_close(first[0], second[0], rtol=0, atol=0)
    assert len(first[0]["classifier.weight"]) == 74
    assert not {"backbone.conv1.0.weight", "pool.power", "neck.weight", "classifier.weight"} & set(first[1])
    assert "neck.bias" in first[1]


def fit(*recipe):
    return build(*recipe).fit()


def test_the_demo_learns(pools, tmp_path):
    settings = ["run.eval_every=150", f"run.output_dir={tmp_path / 'run'}"]
    [scores] = pools[1].run(fit, "demo", draw_demo_set(tmp_path / "set"), *settings)
    # There are 24 identities to choose from.
    assert scores["rank1"] > 0.5


@pytest.mark.long
def test_the_demo_learns_and_predicts_without_its_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trained = safedist("launch", "demo", "data.root.folder=drawn", "run.output_dir=run", "run.eval_every=150")
    assert (trained.status, "Warning" in trained.stderr) == (0, False), trained.stderr
    # There are 24 identities to choose from.
    assert json.loads(trained.stdout)["rank1"] > 0.5

    Path("photos").mkdir()
    photos = [shutil.copy(path, "photos") for path in sorted(Path("drawn/query").iterdir())[:3]]
    refused = safedist("predict", "run", "photos", "data.root=absent", "--out", "out")
    assert (refused.status, "trainer.match_inputs=true" in refused.stderr) == (1, True)
    predicted = safedist("predict", "run", "photos", "data.root=absent", "trainer.match_inputs=true", "--out", "out")
    assert predicted.status == 0, predicted.stderr
    pairs = {(row["query"], row["match"]) for row in read_table(Path("out/matches.csv"))}
    assert pairs == {(query, match) for query in photos for match in photos if query != match}
