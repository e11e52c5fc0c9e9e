"""A shipped recipe on the whole batch takes the steps of its usual run on one process, in float64."""

import pytest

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
