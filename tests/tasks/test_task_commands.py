"""`check`, `verify` and the manual's commands, on the re-identification, depth and segmentation recipes."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from tests.cli.harness import safedist
from tests.tasks.drawn import blocks, save
from tests.tasks.runs import build
from tests.tasks.tiny_recipes import write_data
from tests.verifying import verify

SMALL = ["reid/small", "depth/small", "segmentation/small"]
FULL_SIZE = ["reid/bot_r50", "reid/sbs_r50_ibn", "depth/nyu_r50", "depth/kitti_r50", "segmentation/bisenetv2"]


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
    settings = [f"data.root={tmp_path / 'set'}", *write_data(name, tmp_path / "set"), *extra, "data.workers=0"]
    same, text = verify(pools, 3, tmp_path, name, *settings)
    assert same, text


@pytest.mark.parametrize(
    ("task", "result"),
    [("reid", "matches/photo-matches.jpg"), ("depth", "depths/1-depth.png"), ("segmentation", "labelled/1-labels.png")],
)
@pytest.mark.long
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
