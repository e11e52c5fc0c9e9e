"""A shipped recipe on the whole batch takes the steps of its usual run on one process, in float64."""

import json

import pytest

from tests.commands import succeed
from tests.tasks.tiny_recipes import RECIPES, write_data
from tests.verifying import verify

SMALL = [recipe for recipe in RECIPES if recipe.endswith("/small")]


@pytest.mark.parametrize(
    "recipe", [pytest.param(own, marks=[pytest.mark.long] * (own != "reid/small")) for own in SMALL]
)
def test_whole_batch_changes_no_weight(command_pools, tmp_path, recipe):
    settings = f"data.root={tmp_path / 'data'}", *write_data(recipe, tmp_path / "data"), "data.workers=0"
    same, text = verify(command_pools, 2, tmp_path / "run", recipe, *settings, "run.whole_batch=true")
    assert same, text


@pytest.mark.long
@pytest.mark.parametrize("recipe", SMALL)
def test_a_shipped_recipe_needs_no_cure(command_pools, tmp_path, recipe):
    data = f"data.root={tmp_path / 'data'}", *write_data(recipe, tmp_path / "data"), "data.workers=0"
    succeed(
        command_pools[2],
        "launch",
        recipe,
        *data,
        "run.device=cpu",
        "run.max_steps=2",
        f"run.output_dir={tmp_path / 'run'}",
    )
    assert json.loads((tmp_path / "run" / "split_check.json").read_text()) == {"findings": [], "cannot_tell": []}
