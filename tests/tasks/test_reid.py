"""The re-identification recipes, from the files to the scores and the pictures."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F
from torch.utils.data import DataLoader

from safedist import TrainerConfig
from safedist.tasks.reid import ReidModel, ReidTrainer

TINY = ["model.backbone=test_resnet", "model.pretrained=false", "data.workers=0", "run.device=cpu"]
SMALL_BATCHES = ["data.size=[64,32]", "data.batch_size=8", "data.images_per_identity=2", "data.val_batch_size=5"]


def draw_noise(root, train_identities):
    noise = np.random.default_rng(0)
    for folder, identities in (("bounding_box_train", train_identities), ("query", 2), ("bounding_box_test", 3)):
        (root / folder).mkdir(parents=True)
        for identity in range(1, identities + 1):
            for camera in (1, 2):
                image = Image.fromarray(noise.integers(0, 256, (8, 4, 3), dtype=np.uint8))
                image.save(root / folder / f"{identity:04}_c{camera}s1_000000_00.png")
    return root


@pytest.fixture(scope="module")
def market(tmp_path_factory):
    return draw_noise(tmp_path_factory.mktemp("market"), train_identities=8)


def safedist(folder, *arguments):
    done = subprocess.run(
        [sys.executable, "-m", "safedist", *map(str, arguments)], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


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
