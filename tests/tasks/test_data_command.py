"""`safedist data`, what a launch says of its data, and runs whose data is read in another way than at their start."""

import io
import json
import warnings
from contextlib import redirect_stderr, redirect_stdout

import numpy as np
import pytest
from PIL import Image

from safedist import SafedistError
from safedist._cli.recipe import jobs
from safedist._cli.recipe.loading import load_recipe, load_run
from safedist.tasks._palette import class_colour
from tests.cli.harness import safedist
from tests.tasks import layouts
from tests.tasks.truths import assert_true, read

TINY = ["model.backbone=test_resnet", "model.pretrained=false", "data.size=[64,64]", "run.device=cpu"]
MAPS = ["model.channels=8", "data.train_size=[64,64]", "data.batch_size=4"]
NEWLY_READ = {
    "detection": (layouts.cvat_xml, ["model.head_convs=1"], "ap"),
    "segmentation": (layouts.coco_polygons, MAPS, "miou"),
    "depth": (layouts.diode_npy, MAPS, "abs_rel"),
    "reid": (layouts.train_query_gallery, ["data.batch_size=4", "data.images_per_identity=2"], "map"),
    "fusion": (layouts.flir_aligned, ["model.head_convs=1"], "ap"),
}


def test_json_is_one_line_with_the_truth(tmp_path):
    truth = layouts.paddlex_lists(tmp_path)
    status, stdout, stderr = safedist("data", "detection/small", f"data.root={tmp_path}", "--json")
    assert (status, stdout.count("\n")) == (0, 1), stderr
    assert_true(json.loads(stdout), truth)


def test_text_names_what_is_left_out_and_spells_out_control_characters(tmp_path):
    layouts.images_and_masks(tmp_path / "set")
    (tmp_path / "set/masks/001.png").rename(tmp_path / "set/masks/x\x1b[2J.png")
    status, stdout, stderr = safedist(
        "data", "segmentation/small", f"data.root={tmp_path}/set", "--out", tmp_path / "a/b"
    )
    assert status == 0, stderr
    assert "images without a mask (1): images/001.jpg" in stdout
    assert r"masks without an image (1): masks/x\x1b[2J.png" in stdout
    assert "\x1b" not in stdout + stderr
    assert sorted(path.name.split("-")[0] for path in (tmp_path / "a/b").iterdir()) == ["train"] * 4 + ["val"] * 3


@pytest.mark.usefixtures("project")
def test_a_users_own_data_gives_its_sizes_and_cannot_draw():
    from tests.cli.project.toy import Points

    size = len(Points(".").train_loader.dataset)
    assert json.loads(safedist("data", "toy.yaml", "--json").stdout)["train"] == size
    status, _, stderr = safedist("data", "toy.yaml", "--out", "drawn")
    assert (status, "Give it `draw_samples(out)`" in stderr) == (1, True)


@pytest.mark.parametrize("task", NEWLY_READ)
def test_each_task_draws_both_splits(tmp_path, task):
    NEWLY_READ[task][0](tmp_path / "set")
    files = read(task, tmp_path / "set")[0].draw_samples(tmp_path)
    assert {path.name.split("-")[0] for path in files} == {"train", "val"}
    assert all(np.asarray(Image.open(path)).std() > 10 for path in files)


def test_a_drawn_mask_colours_its_object(tmp_path):
    layouts.paddleseg_lists(tmp_path / "set")
    read("segmentation", tmp_path / "set")[0].draw_samples(tmp_path)
    scene, picture = layouts.scenes(2, train=1)[0], np.asarray(Image.open(tmp_path / "train-1.jpg"), float)
    overlaid = 2 * picture[:, layouts.WIDTH :] - picture[:, : layouts.WIDTH]
    for label in range(3):
        assert np.median(overlaid[scene.mask() == label], axis=0) == pytest.approx(class_colour(label), abs=25)


def captured(job, *arguments):
    """Runs a command's job on this rank, and gives what it prints and the warnings."""
    stdout, stderr = io.StringIO(), io.StringIO()
    with redirect_stdout(stdout), redirect_stderr(stderr), warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        job(*arguments)
    return stdout.getvalue(), stderr.getvalue(), "\n".join(str(warning.message) for warning in heard)


def recipe_for(task, folder, *settings):
    own = [*TINY, *NEWLY_READ[task][1], f"data.root={folder}/set", f"run.output_dir={folder}/run"]
    return load_recipe(f"{task}/small", [*own, "run.max_steps=2", *settings])


@pytest.mark.parametrize("task", NEWLY_READ)
def test_two_ranks_say_what_they_read_then_train_and_score(pools, tmp_path, task):
    writer, _, score = NEWLY_READ[task]
    truth = writer(tmp_path / "set")
    (stdout, said, warned), (_, others, _) = pools[2].run(captured, jobs.train, recipe_for(task, tmp_path), None)
    assert f"{truth['train']} to train, {truth['val']} to validate" in said.partition("training in")[0]
    assert "to train" not in others
    assert "no sample predictions" not in warned
    assert np.isfinite(json.loads(stdout)[score])


def test_a_run_with_misread_classes_is_scored_but_not_resumed(pools, tmp_path):
    layouts.paddlex_lists(tmp_path / "set")
    pools[1].run(captured, jobs.train, recipe_for("detection", tmp_path, "data.class_file=null"), None)
    change = "the 3 classes were ant, moth, wasp; the 3 now are wasp, ant, moth"

    saved = load_run(tmp_path / "run", ["data.class_file=auto"])
    [(stdout, _, warned)] = pools[1].run(captured, jobs.evaluate, saved, tmp_path / "run", None, False)
    assert "ap/wasp" in json.loads(stdout)
    assert change in warned
    with pytest.raises(SafedistError, match=change):
        jobs.train(recipe_for("detection", tmp_path, "run.resume_settings=new"), str(tmp_path / "run"))


def test_resuming_refuses_a_split_that_changed_and_only_that(pools, tmp_path):
    layouts.images_and_masks(tmp_path / "set")

    def warnings_of(*settings):
        return pools[1].run(captured, jobs.train, recipe_for("segmentation", tmp_path, *settings), "auto")[0][2]

    assert "not read as it was" not in warnings_of() + warnings_of("run.max_steps=3")
    with pytest.raises(Exception, match="the images or their order differ"):
        warnings_of("run.max_steps=4", "data.split_seed=1", "run.resume_settings=new")
