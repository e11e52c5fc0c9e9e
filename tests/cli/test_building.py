"""From a recipe to its objects, and to the recipe that a run keeps."""

from pathlib import Path

import pytest
import torch
import yaml

from safedist import SafedistError
from safedist._cli.recipe.building import Builder
from safedist._cli.recipe.loading import load_recipe, load_run, shipped_recipes
from tests.cli.harness import plain_model
from tests.commands import build_trainer

pytestmark = pytest.mark.usefixtures("project")
SGD = "_target_: torch.optim.SGD"
STEP_LR = "_target_: torch.optim.lr_scheduler.StepLR"


def build(*overrides):
    return build_trainer(load_recipe("toy.yaml", overrides))


def names_by_group(trainer, optimizer):
    names = {parameter: name for name, parameter in trainer.model.named_parameters()}
    return [(group["lr"], [names[parameter] for parameter in group["params"]]) for group in optimizer.param_groups]


def test_seed_is_set_before_the_model_is_built():
    expected = plain_model(steps=0)[0].head.weight
    assert torch.equal(build().model.head.weight, expected)
    assert not torch.equal(build("run.seed=1").model.head.weight, expected)


def test_values_take_the_types_of_the_annotations():
    data = Builder(load_recipe("toy.yaml", ["data.count=1e2", "data.shape=(3,1)", "data.note=1.10"])).data
    assert (len(data.train_loader.dataset), data.shape, data.note) == (100, (3, 1), "1.10")


def test_numbers_in_quotes_or_from_the_environment_are_numbers(monkeypatch):
    monkeypatch.setenv("STEPS", "1e3")
    trainer = build("run.max_steps=${oc.env:STEPS}", "optimizer.lr='0.5'")
    assert (trainer.config.max_steps, trainer.optimizers["default"].defaults["lr"]) == (1000, 0.5)


def test_off_is_a_choice_where_the_setting_has_it():
    assert build("run.split_check=off", "run.compile=off").config.split_check == "off"


def test_nested_targets_may_be_functions_and_get_what_the_data_holds():
    trainer = build("model.anything=[{_target_: torch.square, input: '${dataset:weights}'}]")
    assert torch.equal(trainer.model.anything[0], trainer.val_loader.dataset.tensors[0].std(0) ** 2)


@pytest.mark.parametrize(
    ("overrides", "per_epoch", "total"),
    [
        ([], 3, 12),
        (["run.max_epochs=2"], 3, 6),
        (["run.max_epochs=5"], 3, 15),
        (["run.max_epochs=5", "run.max_steps=13"], 3, 13),
        (["run.max_epochs=5", "run.max_steps=None", "run.accumulation_steps=2"], 2, 10),
    ],
)
def test_steps_count_updates_until_the_first_limit(overrides, per_epoch, total):
    trainer = build(
        "model.anything=['${steps:per_epoch}', '${steps:total}']", "run.eval_every=${steps:per_epoch}", *overrides
    )
    assert (trainer.model.anything, trainer.config.eval_every) == ([per_epoch, total], per_epoch)


def test_parameter_goes_to_the_first_group_that_names_it():
    trainer = build('optimizer.groups=[{params: "*.bias", lr: 1}, {params: head, lr: 2}]')
    (optimizer,) = trainer.optimizers.values()
    expected = [(0.05, ["body.weight"]), (1, ["body.bias", "head.bias"]), (2, ["head.weight"])]
    assert names_by_group(trainer, optimizer) == expected


def test_group_with_a_factor_follows_the_rate_unless_it_gets_its_own():
    groups = "optimizer.groups=[{params: head, lr_factor: 0.25}]"
    for more, expected in (([], [2, 0.5]), (["optimizer.groups.0.lr=7"], [2, 7])):
        optimizer = build(groups, "optimizer.lr=2", *more).optimizers["default"]
        assert [group["lr"] for group in optimizer.param_groups] == expected


def test_subclass_keeps_the_keys_of_its_parent_that_it_takes():
    with open("toy.py", "a") as code:
        code.write("class More(Points): pass\n")
        code.write("class Fixed(Points):\n    def __init__(self, root, count): super().__init__(root, count, 3)\n")
    Path("mine.yaml").write_text("extends: toy.yaml\ndata: {shape: [5, 1], count: 9}")
    Path("child.yaml").write_text("extends: mine.yaml\ndata: {_target_: toy.More}")
    for recipe in (load_recipe("child.yaml"), load_recipe("mine.yaml", ["data._target_=toy.More"])):
        assert (type(data := Builder(recipe).data).__name__, data.shape) == ("More", (5, 1))
    loader = Builder(load_recipe("mine.yaml", ["data._target_=toy.Fixed"])).data.train_loader
    assert (len(loader.dataset), loader.batch_size) == (9, 3)


def test_named_optimizers_get_their_parameters_and_schedulers():
    Path("two.yaml").write_text(f"""
        extends: toy.yaml
        optimizer:
          body: {{{SGD}, lr: 0.1, params: "body.*"}}
          head: {{{SGD}, lr: 0.2, params: [head.weight, head.bias]}}
        scheduler:
          head:
            _target_: torch.optim.lr_scheduler.ChainedScheduler
            schedulers: [{{{STEP_LR}, step_size: 1, gamma: 0.5}}]
        run: {{max_steps: 2}}
    """)
    trainer = build_trainer(load_recipe("two.yaml"))
    trainer.fit()
    assert names_by_group(trainer, trainer.optimizers["body"]) == [(0.1, ["body.weight", "body.bias"])]
    assert names_by_group(trainer, trainer.optimizers["head"]) == [(0.05, ["head.weight", "head.bias"])]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.bach_size=4", "data.bach_size is not a key of toy.Points. Did you mean data.batch_size"),
        ("trainer.falt=x", "Did you mean trainer.fault"),
        ("trainer.metrics=1", "safedist hands it"),
        ("optimizer.momentun=0", "Did you mean optimizer.momentum"),
        ("metrics.error.sqared=true", "Did you mean metrics.error.squared"),
        ("model={_target_: torchvision.models.resnet18, num_clases: 2}", "Did you mean model.num_classes"),
        ("data.count=many", "data.count is 'many'. It should be a valid integer"),
        ("data.count=2.5", "data.count is 2.5"),
        ("data.count=true", "data.count is True"),
        ("data.shape=4", "data.shape is 4. It should be a list"),
        ("model.spare=flase", "model.spare is 'flase'"),
        ("optimizer.lr=fast", "optimizer.lr is 'fast'"),
        ("optimizer.lr=-1", "optimizer: .*Invalid learning rate"),
        ("run.max_steps=ten", "run.max_steps must be a whole number"),
        ("data.root=???", r"the recipe needs data.root"),
        ("model._target_=toy.Network.missing", "toy.Network has no missing"),
        ("model._target_=toy.Netwrk", "Did you mean Network"),
        ("model._target_=absent.Network", "there is no module absent"),
        ("optimizer._target_=torch.optim.Sgd", "Did you mean SGD"),
        (f"scheduler={{{STEP_LR}}}", "Set scheduler.step_size"),
        ("scheduler={target: a.B}", "Write target as _target_"),
        (f"scheduler.critic={{{STEP_LR}, step_size: 1}}", "scheduler.critic has no optimizer"),
        ("optimizer.params=haed.*", r"Did you mean head.\*"),
        ("optimizer.groups=[{params: head, rl: 1}]", "optimizer.groups.0.rl is not a key"),
        ("model.features=${dataset:feature}", "Did you mean features"),
        ("model.features=${data.cont}", "Did you mean data.count"),
        ("model.features=${model.features}", "model.features is"),
        ("model.features=${steps:totl}", "Did you mean total"),
        ("data.count=${dataset:features}", "they come from the data"),
        ("data.note=${oops", "data.note"),
    ],
)
def test_mistake_is_named_with_its_key(override, message):
    with pytest.raises(SafedistError, match=message):
        build(override)


def test_library_may_take_more_than_it_declares():
    Builder(load_recipe("toy.yaml", ["model={_target_: torchvision.models.resnet18, weights: DEFAULT}"]))
    assert build("metrics.error.sync_on_compute=false").metrics["error"].sync_on_compute is False


@pytest.mark.parametrize("name", sorted(set(shipped_recipes()) - {"demo"}))
def test_shipped_recipe_needs_only_its_root_and_a_misspelling_of_it_is_named(name):
    with pytest.raises(SafedistError, match=r"the recipe needs data.root\. "):
        Builder(load_recipe(name))
    with pytest.raises(SafedistError, match=r"Did you mean data\.root"):
        Builder(load_recipe(name, ["data.rot=photos"]))


def save(*overrides):
    Path("run").mkdir()
    Path("run/recipe.yaml").write_text(build(*overrides)._recipe_text)
    return yaml.safe_load(Path("run/recipe.yaml").read_text())


def test_saved_recipe_holds_values_and_whole_paths(project):
    Path("001").mkdir()
    saved = save(
        "data.root=001", "trainer.shape=${data.shape}", f"scheduler={{{STEP_LR}, step_size: '${{steps:total}}'}}"
    )
    assert (saved["model"]["features"], saved["trainer"]["shape"], saved["scheduler"]["step_size"]) == (4, [2, 2], 12)
    assert (saved["data"]["root"], saved["import_paths"]) == (str(project / "001"), [str(project)])


def test_saved_value_follows_its_source_when_that_is_overridden():
    save("trainer.shape=${data.shape}", "model.anything=${steps:total}")
    trainer = build_trainer(load_recipe("run/recipe.yaml", ["data.shape=[1,4]", "run.max_steps=50"]))
    assert (trainer.shape, trainer.model.anything) == ([1, 4], 50)


def test_saved_text_and_tensors_come_back_as_they_were():
    save(
        r"data.note=\${price} 1e4", "model.anything=['${dataset:note}', '${dataset:weights}']", "model.pretrained=true"
    )
    trainer = build_trainer(load_run(Path("run"), []))
    assert trainer.model.anything[0] == "${price} 1e4"
    assert torch.equal(trainer.model.anything[1], trainer.val_loader.dataset.tensors[0].std(0))
    assert trainer.model.pretrained is False
