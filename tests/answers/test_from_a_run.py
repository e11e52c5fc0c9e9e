"""The commands and `safedist.load`, on a stored run, and the analysis on several ranks."""

import csv
import json
import shutil

import numpy as np
import pytest
from PIL import Image

import safedist
from safedist._cli.analysis import write_analysis
from tests.answers.photos import KEYS, write_photos
from tests.answers.trainers import TASKS, on_one_rank, untrained
from tests.commands import command, succeed
from tests.readers.growing import add
from tests.tasks.tiny_recipes import task_of


def analyse_into(task, sets, out):
    with untrained(task, sets, f"run.output_dir={out.parent / 'run'}") as trainer:
        return write_analysis(trainer, out)


@pytest.mark.parametrize("task", TASKS)
def test_the_analysis_is_the_same_on_any_number_of_ranks(pools, sets, tmp_path, task):
    files = []
    for ranks in (1, 2):
        scores = pools[ranks].run(analyse_into, task, sets, tmp_path / str(ranks))[0]
        files.append({path.name: path.read_text() for path in (tmp_path / str(ranks)).iterdir()})
    assert files[0] == files[1]
    columns = next(csv.reader(files[0]["samples.csv"].splitlines()))
    assert {key for key in scores if not key.startswith("ap/")} < set(columns)


def load_and_predict(run, items):
    predictor = safedist.load(run, device="cpu")
    return predictor.class_names, predictor(items)


def test_a_run_scores_its_own_held_out_images_and_predicts_without_its_data(command_pools, pools, tmp_path):
    root, run = tmp_path / "set", tmp_path / "run"
    for number in range(1, 11):
        add("segmentation", root, number)
    (root / "classes.txt").write_text("ground\ncat\ndog\n")
    settings = [
        *task_of("segmentation/small").settings,
        f"data.root={root}",
        f"run.output_dir={run}",
        "run.max_steps=1",
    ]
    scores = json.loads(succeed(command_pools[1], "launch", "segmentation/small", *settings, "run.device=cpu"))
    add("segmentation", root, 0)
    assert json.loads(command(command_pools[1], "eval", run, "--out", root / "errors").stdout) == pytest.approx(scores)
    rows = csv.DictReader((root / "errors/samples.csv").read_text().splitlines())
    held_out = json.loads((run / "data-record.json").read_text())["images"]["val"]
    assert [f"images/{row['sample']}" for row in rows] == list(held_out)

    for number in range(11, 30):
        add("segmentation", root, number)
    trained = json.loads((run / "data-record.json").read_text())["images"]["train"]
    tuning = ["launch", "segmentation/small", *settings, "run.device=cpu", f"run.init_from={run / 'best'}"]
    tuning += [f"run.output_dir={tmp_path / 'tuned'}", "scheduler=null"]
    for end in (1, 2):
        result = command(command_pools[1], *tuning, f"run.max_steps={end}", "--resume", "auto")
        assert result.status == 0 and "that trained the weights of run.init_from" in result.stderr, result.stderr
    validating = json.loads((tmp_path / "tuned/data-record.json").read_text())["images"]["val"]
    assert validating and not set(validating) & set(trained)

    shutil.rmtree(root)
    items = write_photos(tmp_path / "photos", "segmentation")
    succeed(command_pools[1], "predict", run, tmp_path / "photos", "--out", tmp_path / "out")
    names, results = on_one_rank(pools, load_and_predict, run, items)
    assert (names, set(results[0])) == (["ground", "cat", "dog"], KEYS["segmentation"])
    for item, result in zip(items, results, strict=True):
        assert np.array_equal(Image.open(tmp_path / f"out/{item.stem}-labels.png"), result["classes"])
