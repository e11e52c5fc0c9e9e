"""`check`, `verify` and the manual's commands, on the re-identification, depth and segmentation recipes."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from safedist._recipe import jobs
from safedist._recipe.loading import load_recipe
from tests.cli.harness import safedist
from tests.tasks.drawn import blocks, save, write_market, write_set
from tests.tasks.runs import build

BACKBONE = ["model.backbone=test_resnet", "model.pretrained=false"]
MAPS = ["data.size=[64,64]", "data.train_size=[64,64]", "data.batch_size=4"]
TINY = {
    "reid": [*BACKBONE, "data.size=[64,32]", "data.batch_size=8", "data.images_per_identity=2"],
    "depth": [*BACKBONE, *MAPS, "model.channels=8", "data.eval_crop=null", "data.benchmark_crop=false"],
    "segmentation": [*BACKBONE, *MAPS, "model.channels=8"],
    "segmentation/bisenetv2": MAPS,
}
SMALL = ["reid/small", "depth/small", "segmentation/small"]
FULL_SIZE = ["reid/bot_r50", "reid/sbs_r50_ibn", "depth/nyu_r50", "depth/kitti_r50", "segmentation/bisenetv2"]


def write_data(recipe, root):
    """Draws a set for the recipe's task, and gives the settings that make the recipe quick on it."""
    task = recipe.split("/")[0]
    if task == "reid":
        write_market(root, 8)
    else:
        values, dtype = ([0, 700, 2500, 4000], np.uint16) if task == "depth" else ([0, 1, 2, 255], np.uint8)
        maps = [blocks(values, (48, 64), seed, dtype) for seed in range(8)]
        write_set(root, maps, maps[:2])
    return TINY.get(recipe, TINY[task])


def findings(*recipe):
    return [finding.message for finding in build(*recipe).check().findings]


@pytest.mark.parametrize("recipe", SMALL + FULL_SIZE)
def test_check_finds_nothing(pools, tmp_path, recipe):
    assert pools[1].run(findings, recipe, tmp_path, *write_data(recipe, tmp_path)) == [[]]


@pytest.mark.parametrize(
    ("name", "extra"),
    [*((name, []) for name in SMALL), ("reid/sbs_r50_ibn", ["trainer.freeze_steps=1"])],
)
def test_verify_passes_on_three_processes(pools, tmp_path, name, extra):
    settings = [*write_data(name, tmp_path / "set"), *extra, "data.workers=0", "run.device=cpu"]
    recipe = load_recipe(name, [f"data.root={tmp_path / 'set'}", f"run.output_dir={tmp_path}", *settings])
    pools[1].run(jobs.record, recipe, tmp_path, 2)
    pools[3].run(jobs.compare, recipe, tmp_path, 2, tmp_path / "verdict.json")
    verdict = json.loads((tmp_path / "verdict.json").read_text())
    assert verdict["same"], verdict["text"]


@pytest.mark.parametrize(
    ("task", "result"),
    [("reid", "matches/photo-matches.jpg"), ("depth", "depths/1-depth.png"), ("segmentation", "labelled/1-labels.png")],
)
def test_the_commands_of_the_manual_run(tmp_path, monkeypatch, task, result):
    page = (Path(__file__).parents[2] / "docs" / f"{task}.md").read_text()
    commands = re.findall(r"^safedist (.+)", page, re.MULTILINE)
    monkeypatch.chdir(tmp_path)
    for photo in ("photo.jpg", "more-photos/1.jpg"):
        save(Path(photo), blocks(range(256), (40, 50), 0, np.uint8))
    for command in commands:
        arguments = shlex.split(command)
        if arguments[0] == "launch":
            arguments += [
                *write_data(arguments[1], Path(re.search(r"data\.root=(\S+)", command)[1])),
                "run.max_steps=1",
            ]
        done = safedist(*arguments)
        assert (done.status, "Warning" in done.stderr) == (0, False), done.stderr
    assert Path(result).is_file()
