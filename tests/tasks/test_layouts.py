"""Folders as people have them are read right, or refused with a cure that works."""

import io
import json
import shutil
from base64 import b64encode

import numpy as np
import pytest
from PIL import Image

from safedist import SafedistError
from tests.tasks.layouts import LAYOUTS, portrait, save, write
from tests.tasks.more_layouts import MORE, masks, photos
from tests.tasks.truths import assert_true, read

WRITERS = {f"{task}-{writer.__name__}": (task, writer) for task, writer in LAYOUTS}
# Neither the reach of 8-bit depth nor the meaning of bare columns is in the files.
UNTOLD = {
    "depth-densedepth_csv": {"refuse": "data.depth_scale_8bit", "cure": {"depth_scale_8bit": 25.5}},
    "segmentation-without-background": {"refuse": "data.zero_is_background", "cure": {"zero_is_background": True}},
    "detection-visdrone": {"refuse": "data.columns", "cure": {"columns": ["x", "y", "w", "h", "score", "class"]}},
}


def assert_read_right(name, task, root, truth):
    truth = truth | UNTOLD.get(name, {})
    message, cure = truth.pop("refuse", None), truth.pop("cure", {})
    if message:
        with pytest.raises(SafedistError, match=message):
            read(task, root, truth)
    if name == "detection-visdrone":
        write(root / "classes.txt", (f"{number} {name}" for number, name in enumerate(truth["classes"], start=1)))
    if cure or not message:
        data, _ = read(task, root, truth, **cure)
        assert_true(data.data_summary(full=True), truth)
        for loader in (data.train_loader, data.val_loader):
            assert loader.dataset[0]


@pytest.mark.parametrize("name", WRITERS | MORE)
def test_layout_gives_its_truth(tmp_path, name):
    task, writer = (WRITERS | MORE)[name]
    assert_read_right(name, task, tmp_path, writer(tmp_path))


def as_from_an_archive(root):
    """One level deeper, with a Mac's litter and a Windows editor's text."""
    for path in [path for path in root.rglob("*") if path.is_file()]:
        if path.suffix in (".txt", ".csv", ".yaml", ".xml"):
            text = path.read_text().replace("\n", "\r\n")
            path.write_bytes(("\ufeff" + (text if path.suffix == ".xml" else text.replace("/", "\\"))).encode())
        for litter in (path.with_name(f"._{path.name}"), root.parent / "__MACOSX" / path.relative_to(root)):
            write(litter, ["\0\5\26\7"])
    write(root / "README.txt", ["Images for the train and test of 2024."])


def in_capitals(root):
    for path in sorted(root.rglob("*"), reverse=True):
        if path.is_dir() or path.suffix != ".npy":
            path.rename(path.with_name(path.name.upper() if path.is_dir() else path.stem + path.suffix.upper()))


@pytest.mark.parametrize("change", [as_from_an_archive, in_capitals])
@pytest.mark.parametrize("name", WRITERS)
def test_untidy_copy_gives_the_same_truth(tmp_path, name, change):
    task, writer = WRITERS[name]
    truth = writer(tmp_path / "my test set")
    change(tmp_path / "my test set")
    assert_read_right(name, task, tmp_path, truth)


def summary_and_warnings(name, root, **settings):
    data, heard = read(WRITERS[name][0], root, **settings)
    return data.data_summary(full=False), heard


def test_files_without_a_partner_are_counted_and_named(tmp_path):
    WRITERS["segmentation-images_and_masks"][1](tmp_path)
    for name in ("images/003.jpg", "masks/005.png", "masks/006.png"):
        (tmp_path / name).unlink()
    summary, heard = summary_and_warnings("segmentation-images_and_masks", tmp_path)
    assert summary["train"] + summary["val"] == 13
    assert summary["left_out"] == {
        "images without a mask": {"count": 2, "first": ["images/005.jpg", "images/006.jpg"]},
        "masks without an image": {"count": 1, "first": ["masks/003.png"]},
    }
    assert len(heard) == 2


def test_a_frame_never_takes_the_map_of_another_scene(tmp_path):
    MORE["segmentation-scenes-number-alike"][1](tmp_path)
    shutil.rmtree(tmp_path / "train/scene_1/rgb")
    shutil.rmtree(tmp_path / "train/scene_2/semantic")
    pairs = read("segmentation", tmp_path)[0].train_loader.dataset.pairs
    assert [(image.parts[-3], mask.parts[-3]) for image, mask in pairs] == [(f"scene_{n}",) * 2 for n in (3, 4, 5)]


def test_each_image_gets_the_map_that_is_nearest_in_time(tmp_path):
    truth = WRITERS["depth-tum_rgbd"][1](tmp_path)
    data, _ = read("depth", tmp_path, truth)
    gaps = [float(target.stem) - float(image.stem) for image, target in data.train_loader.dataset.pairs]
    assert gaps == pytest.approx([0.011] * 13, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "settings", "doubt"),
    [
        ("depth-tum_rgbd", {}, r"at data\.depth_scale=1000, .* to 20 m, and 5\d% of the readings lie outside"),
        ("depth-newcrfs_kitti", {}, r"at data\.depth_scale=1000, .* 4\d% of the readings lie outside"),
        ("depth-rgb_and_depth", {"depth_scale": 5000}, "to 0.8 m, and they fill little of the range"),
    ],
)
def test_implausible_depths_are_refused(tmp_path, name, settings, doubt):
    WRITERS[name][1](tmp_path)
    with pytest.raises(SafedistError, match=doubt):
        read("depth", tmp_path, **settings)
    assert read("depth", tmp_path, **settings, check_depth_scale=False)[0].samples


def test_a_cameras_own_scale_is_compared(tmp_path):
    WRITERS["depth-rgb_and_depth"][1](tmp_path)
    for stated in (0.001, 1000):
        write(tmp_path / "camera.json", [f'{{"depth_scale": {stated}}}'])
        assert read("depth", tmp_path)[1] == []
    write(tmp_path / "camera.json", ['{"depth_scale": 0.00025}'])
    with pytest.raises(SafedistError, match=r"camera\.json gives a depth scale of 0\.00025.*data\.check_depth_scale"):
        read("depth", tmp_path)


def test_a_link_to_a_folder_above_adds_nothing(tmp_path):
    truth = WRITERS["detection-labelme"][1](tmp_path)
    (tmp_path / "again").symlink_to(tmp_path)
    assert_read_right("", "detection", tmp_path, truth)


def test_a_few_identities_may_have_the_names_of_splits(tmp_path):
    for identity, name in enumerate(["train", "Val Smith", *"abcdefghijklmn"]):
        for shot in range(2):
            save(tmp_path / f"{name}/{shot}.jpg", portrait(identity, shot))
    assert_true(read("reid", tmp_path)[0].data_summary(full=False), {"train": 16, "val": 16, "identities": 8})


def test_shapes_cover_the_areas_worked_out_on_paper(tmp_path):
    patch = io.BytesIO()
    Image.new("L", (5, 4), 1).save(patch, "PNG")
    drawn = [
        {"label": "a", "shape_type": "circle", "points": [[20, 20], [20, 30]]},
        {
            "label": "b",
            "shape_type": "mask",
            "points": [[50, 2], [54, 5]],
            "mask": b64encode(patch.getvalue()).decode(),
        },
        {"label": "c", "shape_type": "point", "points": [[1, 1]]},
    ]
    shapes = '<box label="a" xtl="10" ytl="20" xbr="40" ybr="30" rotation="90"/>'
    shapes += '<mask label="b" rle="1, 3, 2" left="50" top="2" width="3" height="2"/>'
    images = [f'<image name="{name}.png">{shapes}</image>' for name in "12"]
    write(tmp_path / "cvat/all.xml", ["<annotations>", *images, "</annotations>"])
    for name in "12":
        write(tmp_path / f"labelme/{name}.json", [json.dumps({"shapes": drawn})])
        for tool in ("cvat", "labelme"):
            save(tmp_path / f"{tool}/{name}.png", np.zeros((48, 64, 3), np.uint8))

    labelme, cvat = (
        read("segmentation", tmp_path / tool)[0].val_loader.dataset[0][1].numpy() for tool in ("labelme", "cvat")
    )
    assert ((labelme == 1).sum(), (labelme[2:6, 50:55] == 2).sum()) == (pytest.approx(100 * np.pi, rel=0.02), 20)
    assert (cvat == 1).sum() == (cvat[10:40, 20:30] == 1).sum() == 300
    assert np.argwhere(cvat == 2).tolist() == [[2, 51], [2, 52], [3, 50]]


def test_a_picture_beside_the_masks_is_not_taken_for_the_image(tmp_path):
    for step in (
        photos("images/10k/{s}/{n}.jpg"),
        masks("labels/masks/{s}/{n}.png"),
        photos("labels/drawn/{s}/{n}.png"),
    ):
        step(tmp_path)
    assert {image.parts[-3] for image, _ in read("segmentation", tmp_path)[0].train_loader.dataset.pairs} == {"10k"}


def test_a_white_gif_is_all_foreground(tmp_path):
    WRITERS["segmentation-images_and_masks"][1](tmp_path)
    for path in list(tmp_path.glob("masks/*")):
        (Image.new("L", (64, 48), 255) if path.stem == "001" else Image.open(path)).save(path.with_suffix(".gif"))
        path.unlink()
    data, _ = read("segmentation", tmp_path, val_share=0.9, split_seed=None, flip=False)
    assert data.train_loader.dataset[0][1].unique().tolist() == [1]
