"""What the depth, segmentation and re-identification tests share: drawn data, and a run beside a plain loop."""

import copy
import itertools
import warnings

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader

from safedist import TrainerConfig
from safedist.errors import SafedistWarning


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, compress_level=1)


def write_set(root, train_maps, val_maps, suffix=""):
    """Writes the maps with an image of noise for each, and lists them in train.txt and val.txt."""
    random = np.random.default_rng(0)
    for split, maps in (("train", train_maps), ("val", val_maps)):
        for number, target in enumerate(maps):
            save(root / "rgb" / f"{split}{number}.png", random.integers(0, 256, (*target.shape[:2], 3), np.uint8))
            save(root / "maps" / f"{split}{number}.png", target)
        lines = [f"rgb/{split}{number}.png maps/{split}{number}.png{suffix}\n" for number in range(len(maps))]
        (root / f"{split}.txt").write_text("".join(lines))
    return root


def write_market(root, train_identities):
    """Noise in the layout of Market-1501: an image from each of two cameras for every identity."""
    random = np.random.default_rng(0)
    for folder, identities in (("bounding_box_train", train_identities), ("query", 3), ("bounding_box_test", 7)):
        for identity, camera in itertools.product(range(1, identities + 1), (1, 2)):
            name = f"{identity:04}_c{camera}s1_000000_00.png"
            save(root / folder / name, random.integers(0, 256, (8, 4, 3), np.uint8))
    return root


def blocks(values, shape, seed, dtype):
    """A map of 8x8 squares, each with one of the values."""
    squares = np.random.default_rng(seed).choice(values, (shape[0] // 8 + 1, shape[1] // 8 + 1))
    return squares.repeat(8, 0).repeat(8, 1)[: shape[0], : shape[1]].astype(dtype)


def build(recipe, root, *overrides):
    from safedist._cli.building import build_trainer
    from safedist._cli.recipe import load_recipe

    return build_trainer(load_recipe(recipe, [f"data.root={root}", "data.workers=0", "run.device=cpu", *overrides]))


def fit_and_predict(recipe, root, out, *overrides, inputs="rgb/val*"):
    """Trains without a warning, and has rank 0 predict the validation images. Gives the scores."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", SafedistWarning)
        trainer = build(recipe, root, f"run.output_dir={out / 'run'}", *overrides)
        scores = trainer.fit()
    if trainer.rank == 0:
        trainer.model.eval()
        with torch.no_grad():
            trainer.predict(sorted(root.glob(inputs)), out)
    return scores


def beside_plain_loop(trainer_class, model, samples, batch_size, plain_loss, out, **options):
    """One epoch in float64 by the trainer and by a plain loop: the largest difference, and the trainer's warnings."""
    model = model.double()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    plain = copy.deepcopy(model)
    loader = DataLoader(samples, batch_size)

    def sgd(network):
        return torch.optim.SGD(network.parameters(), lr=1e-3, momentum=0.9, weight_decay=0.01)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        config = TrainerConfig(max_epochs=1, device="cpu", output_dir=out)
        trainer_class(model, sgd(model), loader, config, **options).fit()

    optimizer = sgd(plain)
    for batch in loader:
        optimizer.zero_grad()
        plain_loss(plain, *batch).backward()
        optimizer.step()
    differences = [(value - plain.state_dict()[key]).abs().max() for key, value in model.state_dict().items()]
    return torch.stack(differences).max().item(), [str(w.message) for w in caught if w.category is SafedistWarning]
