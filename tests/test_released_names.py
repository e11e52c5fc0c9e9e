"""Flags, recipes, their keys and the tasks' names. To release a new one, add its line to released_names.txt."""

import inspect
from importlib import import_module
from pathlib import Path

import typer

from safedist._cli.commands import app
from safedist._cli.recipe.loading import shipped_recipes

TASKS = ("reid", "detection", "depth", "segmentation", "fusion", "schedules")


def current_names():
    for name, command in typer.main.get_command(app).commands.items():
        yield f"command {name}", [flag for option in command.params for flag in option.opts if flag[0] == "-"]
    yield "recipes", list(shipped_recipes())
    for task in TASKS:
        module = import_module(f"safedist.tasks.{task}")
        for name in module.__all__:
            parameters = inspect.signature(getattr(module, name)).parameters.values()
            yield (
                f"{task}.{name}",
                [one.name for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)],
            )


def test_nothing_released_is_gone_and_nothing_is_public_by_accident():
    lines = (Path(__file__).parent / "released_names.txt").read_text().splitlines()
    assert [f"{owner}: {' '.join(names)}".rstrip() for owner, names in current_names()] == lines
