"""The two jobs of `safedist verify`, on ranks that are running already."""

import json

from safedist._cli.recipe import jobs
from safedist._cli.recipe.loading import load_recipe


def verify(pools, world_size, folder, recipe, *overrides, steps=2):
    """Whether `world_size` processes give the result of one, and the text that the command prints."""
    loaded = load_recipe(recipe, [*overrides, f"run.output_dir={folder}", "run.device=cpu"])
    pools[1].run(jobs.inspect, loaded, "record", folder, steps)
    pools[world_size].run(jobs.inspect, loaded, "compare", folder, steps, folder / "verdict.json")
    verdict = json.loads((folder / "verdict.json").read_text())
    return verdict["same"], verdict["text"]
