"""What a run's recipe.yaml keeps out, and what it holds a later command to."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml
from omegaconf import OmegaConf

from safedist import SafedistError, load
from safedist._cli.recipe import jobs, loading
from safedist._cli.recipe.building import Builder
from safedist._cli.recipe.loading import load_recipe, load_run
from tests.cli.harness import assert_trained_as_a_plain_loop, plain_model, safedist
from tests.commands import build_trainer

pytestmark = pytest.mark.usefixtures("project")
TOKEN = "hf_planted0123456789"
KEEPING = """
from safedist._runtime.notices import show_warning

class Keeping(Points):
    def __init__(self, **given):
        super().__init__(**given)
        self.train_loader.dataset.token = self.note
        show_warning(f"signed in with {self.note}")
"""


@pytest.fixture(autouse=True)
def allocator_left_alone(monkeypatch):
    monkeypatch.setattr(jobs, "keep_freed_memory", lambda: None)


def launch(*overrides, recipe="toy.yaml"):
    jobs.train(load_recipe(recipe, overrides), "auto")


def files_of(run="run"):
    return {path: path.read_bytes() for path in Path(run).rglob("*") if path.is_file() and path.name != ".lock"}


def test_value_from_the_environment_is_in_no_file_however_it_is_reached(monkeypatch):
    monkeypatch.setenv("TOKEN", TOKEN)
    monkeypatch.setenv("PIN", "7654321")
    with open("toy.py", "a") as code:
        code.write(KEEPING)
    OmegaConf.register_resolver("vault", lambda: TOKEN[::-1], replace=True)
    uses = ["${data.note}", "Bearer ${data.note}", "${dataset:note}", "${oc.select:data.note,x}", "${vault:}"]
    uses += ["${oc.decode:${oc.env:PIN}}", "${model.anything.5}", "${run.seed}"]
    launch(
        "data.note=${oc.env:TOKEN}",
        f"model.anything={uses}",
        "run.seed=${oc.env:PIN}",
        "run.trackers=[tensorboard]",
        "data._target_=toy.Keeping",
        "trainer.fault=${data.note}",
    )
    assert not [
        path for path, content in files_of().items() if TOKEN.encode() in content or TOKEN[::-1].encode() in content
    ]
    assert not [name for name in ("recipe.yaml", "report.html") if "7654321" in Path("run", name).read_text()]
    assert "signed in with ${oc.env:TOKEN}" in Path("run/report.html").read_text()
    expected = [TOKEN, f"Bearer {TOKEN}", TOKEN, TOKEN, TOKEN[::-1], 7654321, 7654321, "7654321"]
    assert build_trainer(load_run(Path("run"), [])).model.anything == expected


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ([], ["model.centred=true"], "model.centred: saved False, now True"),
        (["model.centred=true"], [], "model.centred: saved True, now False"),
        ([], ["data.count=23"], "data.count: saved 22, now 23"),
        ([], ["trainer.fault=x"], "trainer.fault: saved '', now 'x'"),
        ([], ["run.max_grad_norm=1"], "run.max_grad_norm: saved None, now 1"),
    ],
)
def test_resume_that_would_train_another_model_is_refused_and_changes_nothing(first, second, words):
    launch(*first, "run.max_steps=3")
    before = files_of()
    with pytest.raises(SafedistError, match=f"(?s){words}.*resume_settings=saved"):
        launch(*second)
    assert files_of() == before


def test_resume_with_the_saved_values_is_the_unbroken_run_and_asks_again_next_time():
    launch("run.max_steps=3")
    launch("run.max_steps=6", "model.centred=true", "optimizer.lr=1", "run.resume_settings=saved")
    with pytest.raises(SafedistError, match=r"model\.centred"):
        launch("model.centred=true")
    launch("data.workers=1", "model.spare=false", "run.log_every=1")
    assert_trained_as_a_plain_loop("run", 12)


def test_resume_with_the_new_values_stores_them():
    launch("run.max_steps=3")
    launch("model.centred=true", "run.resume_settings=new")
    assert build_trainer(load_run(Path("run"), [])).model.centre.__class__.__name__ == "Centre"


def test_data_may_move():
    Path("here").mkdir()
    launch("run.max_steps=3", "data.root=here")
    Path("here").rename("there")
    launch("data.root=there")
    assert_trained_as_a_plain_loop("run", 12)


@pytest.fixture
def shipped(monkeypatch):
    """toy.yaml as a shipped recipe."""
    file = Path("toy.yaml").rename("shipped.yaml").absolute()
    monkeypatch.setattr(loading, "shipped_recipes", lambda: {"toy": file})
    return file


@pytest.mark.parametrize("is_released", [False, True], ids=["today's", "format 1"])
def test_run_keeps_its_values_where_the_shipped_recipe_has_changed(shipped, is_released):
    launch("run.max_steps=3", recipe="toy")
    if is_released:
        stored = yaml.safe_load(Path("run/recipe.yaml").read_text())
        Path("run/recipe.yaml").write_text(
            yaml.dump({key: stored[key] for key in stored.keys() - {"format", "origin"}})
        )
    shipped.write_text(
        shipped.read_text().replace("lr: 0.05", "lr: 0.5").replace("  features:", "  centred: true\n  features:")
    )
    launch("run.max_steps=6", recipe="toy")
    with pytest.raises(SafedistError, match=r"optimizer\.lr: saved 0\.05, now 0\.5"):
        launch("run.max_steps=12", "optimizer.lr=0.5", recipe="toy")
    launch("run.max_steps=12", recipe="toy")
    assert_trained_as_a_plain_loop("run", 12)


def test_override_of_a_shipped_value_that_is_left_out_is_a_change(shipped):
    launch("run.max_steps=3", "optimizer.lr=0.01", recipe="toy")
    with pytest.raises(SafedistError, match=r"optimizer\.lr: saved 0\.01, now 0\.05"):
        launch(recipe="toy")


def test_run_that_had_two_ends_keeps_both_under_the_command_that_made_it():
    launch("run.max_steps=5", "run.max_epochs=4")
    stored = yaml.safe_load(Path("run/recipe.yaml").read_text())
    Path("run/recipe.yaml").write_text(yaml.dump({key: stored[key] for key in stored.keys() - {"format", "origin"}}))
    Path("toy.yaml").write_text(Path("toy.yaml").read_text().replace("max_steps: 12", "max_steps: 5"))
    launch("run.max_epochs=4")
    assert_trained_as_a_plain_loop("run", 5)


def test_finished_run_that_is_launched_again_changes_no_file():
    launch("run.precision=bf16")
    before = files_of()
    launch()
    assert files_of() == before


@pytest.mark.parametrize("umask", [0o077, 0o022])
def test_every_file_gets_the_umask_in_a_folder_that_all_may_write_to(umask):
    with open("toy.py", "a") as code:
        code.write("\n    def example_input(self):\n        return torch.rand(1, 4, dtype=torch.float64)\n")
    Path("run/checkpoints").mkdir(parents=True)
    for folder in ("run", "run/checkpoints"):
        os.chmod(folder, 0o1777)
    outer = os.umask(umask)
    try:
        launch("run.ema_decay=0.5", "run.monitor=error", "run.profile=[2,2]", "run.trackers=[tensorboard]")
        jobs.export(load_run(Path("run"), []), Path("run"), None, False, Path("run/model.pt2"))
    finally:
        os.umask(outer)
    modes = {str(path): path.stat().st_mode & 0o777 for path in Path("run").rglob("*") if path.name != "checkpoints"}
    assert len(modes) > 15
    assert modes == {name: (0o777 if os.path.isdir(name) else 0o666) & ~umask for name in modes}


def strangers_run(**sections):
    """A run folder whose modules, if they are imported, leave a file."""
    Path("theirs/checkpoints").mkdir(parents=True)
    for name in ("planted", "typer", "safetensors"):
        Path(f"theirs/{name}.py").write_text("open('ran', 'w')\nclass Model: pass")
    recipe = yaml.safe_load(Path("toy.yaml").read_text()) | {"import_paths": [".", os.path.abspath("theirs")]}
    Path("theirs/recipe.yaml").write_text(yaml.dump(recipe | sections))
    return Path("theirs")


@pytest.mark.parametrize(
    "target",
    [
        "os.system",
        "toy.os.system",
        "toy.Path",
        "planted.Model",
        "theirs.planted.Model",
        "torch.load",
        "torch.nn.modules.module.torch.load",
        "safedist.tasks._files.os.system",
        "safedist.tasks.reid.demo.Path",
        "${oc.decode:os.system}",
    ],
)
def test_strangers_run_may_not_name_other_code(target):
    run = strangers_run(model={"_target_": "toy.Network", "features": 4, "anything": {"_target_": target}})
    with pytest.raises(SafedistError, match="add --trust"):
        build_trainer(load_run(run, []))
    assert not Path("ran").exists() and str(run.absolute()) not in sys.path


def test_strangers_run_may_not_reach_code_through_the_data():
    run = strangers_run(model={"_target_": "toy.Network", "features": 4, "anything": "${dataset:weights.apply_}"})
    with pytest.raises(SafedistError, match="add --trust"):
        build_trainer(load_run(run, []))


def test_trust_opens_the_runs_own_modules():
    run = strangers_run(model={"_target_": "toy.Network", "features": 4, "anything": {"_target_": "planted.Model"}})
    build_trainer(load_run(run, [], trust=True))
    del sys.modules["planted"]
    assert Path("ran").exists()


def test_resume_does_not_run_what_only_the_stored_recipe_names():
    launch("run.max_steps=3")
    stored = yaml.safe_load(Path("run/recipe.yaml").read_text())
    stored["model"]["anything"] = {"_target_": "os.mkdir", "path": "ran"}
    Path("run/recipe.yaml").write_text(yaml.dump(stored))
    with pytest.raises(SafedistError, match=r"would run os\.mkdir"):
        launch()
    assert not Path("ran").exists()


def test_modules_of_a_run_are_not_imported_from_inside_it(start, monkeypatch):
    monkeypatch.chdir(strangers_run())
    status, _, stderr = start("eval", ".", "--nproc", 2).finish()
    assert (status, "add --trust" in stderr, Path("ran").exists()) == (1, True, False), stderr


def test_load_predicts_without_the_data_and_leaves_the_program_as_it_was(monkeypatch):
    with open("toy.py", "a") as code:
        code.write("\n    def predict_step(self, inputs):\n        return [{'y': self.model(x)} for x in inputs]\n")
    Path("points").mkdir()
    assert safedist("launch", "toy.yaml", "data.root=points", "run.checkpoint_every=6").status == 0
    shutil.rmtree("points")
    point, earlier, last = torch.randn(4, dtype=torch.float64), plain_model(6)[0], plain_model(12)[0]
    monkeypatch.setenv("WORLD_SIZE", "2")
    before = torch.get_rng_state(), sys.excepthook, files_of()
    predictor = load("run")
    assert torch.equal(torch.get_rng_state(), before[0]) and (sys.excepthook, files_of()) == before[1:]
    assert not torch.distributed.is_initialized()
    torch.testing.assert_close(predictor([point]), [{"y": last(point)}])
    torch.testing.assert_close(
        load("run", checkpoint="run/checkpoints/step-00000006")([point]), [{"y": earlier(point)}]
    )
    with pytest.raises(SafedistError, match="takes a list"):
        predictor("cat.jpg")


def test_rank_takes_its_device_before_it_builds_the_data(monkeypatch):
    launch()
    events, choose, build = [], jobs.world.choose_device, Builder.__init__
    monkeypatch.setattr(jobs.world, "choose_device", lambda wanted: events.append("device") or choose(wanted))
    monkeypatch.setattr(Builder, "__init__", lambda *given: events.append("build") or build(*given))
    for job in (
        lambda: jobs.evaluate(load_run(Path("run"), []), Path("run"), None, False),
        lambda: jobs.inspect(load_recipe("toy.yaml"), "check", False, Path("result.json")),
    ):
        events.clear()
        job()
        assert events[:2] == ["device", "build"]


def test_recipe_of_format_1_gets_the_defaults_of_its_time_and_a_newer_format_is_refused():
    Path("old/checkpoints").mkdir(parents=True)
    task = "safedist.tasks.segmentation.Segmentation"
    stored = {
        "trainer": f"{task}Trainer",
        "data": {"_target_": f"{task}Data", "root": ".", "layout": "auto"},
        "model": {"_target_": f"{task}Model", "num_classes": 2},
        "optimizer": {"_target_": "torch.optim.SGD"},
        "metrics": {"scores": {"_target_": f"{task}Scores", "class_names": ["sky", "road"]}},
    }

    def values(**more):
        Path("old/recipe.yaml").write_text(yaml.dump(stored | more))
        return Builder(load_run(Path("old"), [])).values

    old = values()
    assert (old["model"]["normalisation"], old["trainer"]["class_names"]) == ("imagenet", ["sky", "road"])
    assert (old["data"]["overlap"], old["data"]["layout"]) == ("train", ["coco", "cvat", "labelme", "yolo"])
    stored["metrics"]["scores"]["class_names"][0] = "background"
    assert "zero_is_background" not in old["data"] and values()["data"]["zero_is_background"]
    assert values(format=2)["data"] == stored["data"]
    with pytest.raises(SafedistError, match="has format 3"):
        values(format=3)
