"""Features crossed with the shipped recipes, through the command: each run is stopped, resumed, scored and used."""

import json
import shutil
from contextlib import ExitStack

import pytest

from tests.commands import command, succeed
from tests.run_folder import log_of, saved_steps
from tests.tasks.own_parts import OWN_PARTS
from tests.tasks.tiny_recipes import RECIPES, task_of, write_data
from tests.training.compiling import without_code_generation

EVERY_RUN = ["data.workers=0", "run.device=cpu", "run.max_steps=4", "run.log_every=1", "run.split_check=error"]
# A feature is a list of overrides, and the recipes that meet it. To add one, add a line.
FEATURES = {
    "as-shipped": ([], RECIPES),
    "bf16": (["run.precision=bf16"], RECIPES),
    "ema_decay": (["run.ema_decay=0.5"], ["depth/small"]),
    "recompute": (["run.recompute=[BasicBlock]"], ["demo"]),
    "profile": (["run.profile=[1,3]", "run.trackers=[tensorboard]"], ["demo"]),
    "max_time": (["run.max_time=1h"], ["demo"]),
    "micro_batch_size": (["run.micro_batch_size=1", "run.batch_norm=local"], ["depth/small"]),
    "shard the model": (["run.shard=model"], [recipe for recipe in RECIPES if "fusion" not in recipe]),
    # `succeed` fails on the warning of a loss that does not compile.
    "compile": (["run.compile=true"], RECIPES),
    "own parts": (OWN_PARTS, [recipe for recipe in RECIPES if recipe.endswith("/small")]),
    "a plain ViT": (["model.backbone=test_vit"], [recipe for recipe in RECIPES if recipe.endswith("/small")]),
    # The first epoch has three steps, so the run is stopped before these end, and goes on past their end.
    "mosaic": (
        ["data.mosaic=0.7", "data.colour_jitter=0.3", "data.augment_epochs=1"],
        ["detection/small", "fusion/small"],
    ),
    "whole_batch": (["run.whole_batch=true"], [recipe for recipe in RECIPES if recipe.endswith("/small")]),
    "shard the optimizer": (["run.shard=optimizer"], ["fusion/small", "fusion/m3fd"]),
}
# `make test` takes every recipe as it ships, and these rows.
QUICK = {("demo", "shard the model"), ("demo", "max_time"), ("depth/small", "micro_batch_size"), ("demo", "bf16")}
TABLE = [
    pytest.param(
        recipe, feature, marks=[pytest.mark.long] * (feature != "as-shipped" and (recipe, feature) not in QUICK)
    )
    for feature, (_, recipes) in FEATURES.items()
    for recipe in recipes
]
# The others move to one rank, which costs a third.
MOVE_TO_THREE = {"reid/small", "depth/small", "detection/small"}
# Each rank has a random stream of its own, so these losses depend on the number of ranks.
DRAW_IN_THE_LOSS = {"detection/faster_rcnn_r50", "segmentation/bisenetv2", "segmentation/small"}


_patches = ExitStack()


def skip_code_generation(skips):
    _patches.enter_context(without_code_generation()) if skips else _patches.close()


@pytest.fixture
def quick_compiler(command_pools, feature):
    pools = [command_pools[size] for size in (1, 2, 3) if feature == "compile"]
    for pool in pools:
        pool.run(skip_code_generation, True)
    yield
    for pool in pools:
        pool.run(skip_code_generation, False)


def losses(run):
    return {line["step"]: line["loss"] for line in log_of(run) if "loss" in line}


def weights(run):
    return {path.name: path.read_bytes() for path in run.glob("*.safetensors")}


def predictions(ranks, run, inputs, out, *more):
    succeed(ranks, "predict", run, inputs, "--out", out, *more)
    return {path.name: path.read_bytes() for path in out.iterdir()}


def check_the_average(ranks, run, scores, inputs):
    """`--ema` must act as the file of averaged weights does, when it is given as the weights."""
    averaged = {key.removeprefix("ema/"): score for key, score in scores.items() if key.startswith("ema/")}
    assert json.loads(succeed(ranks, "eval", run, "--ema")) == pytest.approx(averaged, rel=1e-4)
    choices = {"last": [], "ema": ["--ema"], "file": ["--checkpoint", run / "model_ema.safetensors"]}
    last, ema, file = (predictions(ranks, run, inputs, run / name, *more) for name, more in choices.items())
    assert last != ema == file


# One test for a row, so that its two runs are made once, also where several processes share the tests.
@pytest.mark.usefixtures("quick_compiler")
@pytest.mark.parametrize(("recipe", "feature"), TABLE)
def test_a_stopped_run_resumes_to_the_same_bytes_and_on_other_ranks(command_pools, tmp_path, recipe, feature):
    two, other = command_pools[2], command_pools[3 if recipe in MOVE_TO_THREE else 1]
    data, unbroken, stopped, moved = (tmp_path / name for name in ("data", "unbroken", "stopped", "moved"))
    launch = ["launch", recipe, f"data.root={data}", *write_data(recipe, data), *EVERY_RUN, *FEATURES[feature][0]]

    scores = succeed(two, *launch, f"run.output_dir={unbroken}")
    if feature == "max_time":
        succeed(two, *launch, f"run.output_dir={stopped}", "run.max_time=0.001")
    else:
        assert command(two, *launch, f"run.output_dir={stopped}", stop_after=1).status == 143
    (stop,) = saved_steps(stopped)
    assert 0 < stop < 3
    assert [line["epoch"] for line in log_of(unbroken) if "loss" in line] == [0, 0, 0, 1]
    shutil.copytree(stopped, moved)

    resumed = succeed(two, *launch, f"run.output_dir={stopped}", "--resume", "auto")
    if feature == "compile":
        # Which steps run eagerly depends on where the run was resumed, and the two ways round differently.
        assert losses(stopped) == pytest.approx(losses(unbroken), rel=1e-4)
        scores = resumed
    else:
        assert resumed == scores
        assert losses(stopped) == losses(unbroken)
        assert weights(stopped) == weights(unbroken) != {}

    succeed(other, *launch, f"run.output_dir={moved}", "--resume", "auto")
    assert list(losses(moved)) == list(losses(unbroken))
    if recipe not in DRAW_IN_THE_LOSS:
        # The same weights meet the same batches, so the losses differ by the rounding of their sums.
        assert losses(moved) == pytest.approx(losses(unbroken), rel=2**-6 if "bf16" in feature else 1e-4)
    assert json.loads(succeed(command_pools[1], "eval", stopped)) == pytest.approx(json.loads(scores), rel=1e-4)

    task = task_of(recipe)
    succeed(command_pools[1], "predict", moved, data / task.inputs, "--out", tmp_path / "out")
    assert (tmp_path / "out" / task.prediction).is_file(), list((tmp_path / "out").iterdir())

    if feature == "as-shipped" and recipe.endswith("/small"):
        folder = data / task.many_inputs
        alone = predictions(command_pools[1], moved, folder, tmp_path / "alone")
        assert predictions(command_pools[3], moved, folder, tmp_path / "shared") == alone
        assert len(alone) > 3
    if feature in ("own parts", "a plain ViT"):
        succeed(command_pools[1], "export", moved, "--out", tmp_path / "model.pt2")
    if feature == "ema_decay":
        check_the_average(two, stopped, json.loads(scores), data / task.inputs)
    if feature == "recompute":
        succeed(two, *launch, "run.recompute=[]", f"run.output_dir={tmp_path / 'plain'}")
        assert weights(tmp_path / "plain") == weights(unbroken)
