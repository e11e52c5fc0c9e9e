"""Lists of pairs as people write them, and augmentation that keeps an image and its map together."""

import numpy as np
import pytest
import torch
from PIL import Image

from safedist import SafedistError
from safedist.tasks._dense.pairs import Pair, read_pairs
from safedist.tasks._dense.transforms import Augmentation
from safedist.tasks._folders.inventory import Inventory
from safedist.tasks._folders.lists import Listing
from safedist.tasks.depth.data import SIDES, DepthData
from tests.tasks.drawn import blocks, save

IMAGE, MAP = "día 1/a, b.png", "día 1/map 2.png"


@pytest.fixture
def root(tmp_path):
    save(tmp_path / IMAGE, np.zeros((40, 60, 3), np.uint8))
    save(tmp_path / MAP, np.zeros((40, 60), np.uint8))
    return tmp_path


def read(root, text, name="train.txt"):
    (root / name).write_bytes(text.encode())
    return read_pairs(Inventory(root), Listing(root / name, "train"), SIDES)


@pytest.mark.parametrize(
    "text",
    [
        f"{IMAGE} {MAP}",
        f"{IMAGE} {MAP} 518.8579\n",
        f"\ufeff{IMAGE}\t{MAP}\t518\r\n\r\n",
        f"{IMAGE},{MAP},5.188579E+02\n,,\n",
        f"{IMAGE};{MAP};518,8579;\n",
        f'"{IMAGE}", "{MAP}", "518.8"',
        f"  {IMAGE}   {MAP}  ".replace("/", "\\"),
        f"/{IMAGE} /home/maker/data/{MAP}",
        f"# image map\n./{IMAGE} ./{MAP}",
        f'"rgb","depth map",focal_length\n{IMAGE},{MAP},518',
        f"{IMAGE} None 721.5\n{IMAGE} {MAP} 721.5",
    ],
)
def test_an_untidy_list_gives_the_pair_of_a_clean_one(root, text):
    assert read(root, text) == [(root / IMAGE, root / MAP)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"\n{IMAGE} gone.png 518", r"train\.txt, line 2: there is no file gone\.png"),
        (f"my photos/gone.jpg {MAP}", r"line 1: there is no file my photos/gone\.jpg"),
        (f"{IMAGE} {MAP}\nimage map", r"line 2: expected the paths of an image and its map"),
        ("alone.png", r"line 1: expected the paths of an image and its map"),
        (f"{IMAGE} None", r"train\.txt lists no image with a map"),
        ("", r"train\.txt lists no image with a map"),
    ],
)
def test_a_bad_list_is_named_with_its_line(root, text, message):
    with pytest.raises(SafedistError, match=message):
        read(root, text)


def test_a_missing_list_names_its_setting(root):
    read(root, f"{IMAGE} {MAP}")
    with pytest.raises(SafedistError, match=r"data\.val_list.*night\.txt"):
        DepthData(root, val_list="night.txt")


def test_paths_may_start_from_the_folder_of_the_list(root):
    assert read(root, f"a, b.png {MAP}", "día 1/list.txt") == [(root / IMAGE, root / MAP)]


def test_a_map_may_be_coarser_than_its_image_but_not_turned(root):
    pair = Pair(root / IMAGE, root / MAP)
    save(pair.target, np.zeros((20, 30), np.uint8))
    assert [picture.size for picture in pair.open()] == [(60, 40), (30, 20)]
    save(pair.target, np.zeros((60, 40), np.uint8))
    with pytest.raises(SafedistError, match=r"b\.png is 60x40 but .*map 2\.png is 40x60"):
        pair.open()


@pytest.mark.parametrize("seed", range(6))
def test_augmentation_moves_an_image_and_its_map_together(seed):
    target = blocks([0, 2], (32, 48), seed, np.int16).repeat(2, 0).repeat(2, 1)
    image = Image.fromarray((target * 127).astype(np.uint8)).convert("RGB")
    augment = Augmentation((64, 96), (64, 64), zoom=(0.6, 1.6), rotation=20, flip=True, colour_jitter=0, blank=-1)
    torch.manual_seed(seed)

    pixels, moved = augment(image, torch.from_numpy(target))

    assert moved.shape == (64, 64)
    assert set(moved.unique().tolist()) <= {-1, 0, 2}
    brightness = pixels[0] / 255
    # Between squares the image is blended, and either value is right.
    assert set(moved[brightness > 0.95].tolist()) == {2}
    assert set(moved[brightness < 0.05].tolist()) == {0}
