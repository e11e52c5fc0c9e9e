"""Small drawn data sets for depth, segmentation and re-identification."""

import itertools

import numpy as np
from PIL import Image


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
