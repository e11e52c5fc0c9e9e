"""The examples of docs/configuration.md work as they are printed."""

import json
import re
import shlex
from pathlib import Path

import pytest
import torch

from safedist._cli.recipe.loading import load_recipe
from tests.cli.harness import safedist
from tests.commands import build_trainer
from tests.run_folder import log_of

pytestmark = pytest.mark.usefixtures("project")
MANUAL = (Path(__file__).parents[2] / "docs/configuration.md").read_text()
RECIPE, OPTIMIZERS = re.findall(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)


def test_recipe_trains_and_its_schedule_ends_with_the_run():
    Path("mine.yaml").write_text(RECIPE)
    status, stdout, stderr = safedist("launch", "mine.yaml", "data.root=photos", "run.max_epochs=1")
    assert status == 0, stderr
    assert list(json.loads(stdout)) == ["accuracy"]
    (run,) = Path("runs").iterdir()
    assert log_of(run)[-1]["lr"] == 0


def test_optimizers_get_the_parameters_that_they_name():
    Path("mine.yaml").write_text(f"extends: toy.yaml\nmodel: {{_target_: my_project.gan}}\n{OPTIMIZERS}")
    trainer = build_trainer(load_recipe("mine.yaml"))
    generator, critic = trainer.optimizers["generator"], trainer.optimizers["critic"]
    assert (type(generator), type(critic)) == (torch.optim.Adam, torch.optim.SGD)
    names = {parameter: name for name, parameter in trainer.model.named_parameters()}
    groups = [*generator.param_groups, *critic.param_groups]
    assert [([names[one] for one in group["params"]], group["lr"], "initial_lr" in group) for group in groups] == [
        (["generator.head.weight"], 2e-4, False),
        (["generator.backbone.weight"], 1e-5, False),
        (["critic.weight"], 1e-2, True),
    ]


def test_console_example_prints_what_is_shown():
    ((command, output),) = re.findall(r"```console\n\$ safedist (.*)\n((?s:.*?))```", MANUAL)
    assert safedist(*shlex.split(command)) == (1, "", output)
