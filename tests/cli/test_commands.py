"""Each command, from its arguments to its output and exit status."""

import json
import shutil
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import torch

from tests.cli.harness import assert_trained_as_a_plain_loop, plain_model, safedist

pytestmark = pytest.mark.usefixtures("project")


def test_demo_trains_on_two_ranks_then_scores_alike_on_one_and_three_and_predicts(start, tmp_path, monkeypatch):
    trained = start("launch", "demo", "run.max_steps=10", "--nproc", 2).finish()
    assert trained.status == 0, trained.stderr
    assert "Warning" not in trained.stderr
    (run,), query = Path("runs").absolute().iterdir(), min(Path("demo-data/query").absolute().iterdir())
    scores = json.loads(trained.stdout)
    assert scores == json.loads((run / "metrics.json").read_text())
    assert any((run / "samples").iterdir())
    assert "data:image/" in (run / "report.html").read_text()

    monkeypatch.chdir(tmp_path)
    for processes in (1, 3):
        evaluated = safedist("eval", run, "--nproc", processes)
        assert json.loads(evaluated.stdout) == pytest.approx(scores, abs=1e-6), evaluated.stderr
    assert safedist("predict", run, query, "--out", "found").status == 0
    assert any(Path("found").iterdir())
    assert not Path("runs").exists()


def test_own_project_is_scored_and_predicts_from_elsewhere_and_without_its_data(project, tmp_path, monkeypatch):
    Path("points").mkdir()
    trained = safedist("launch", "toy.yaml", "data.root=points", "run.checkpoint_every=6")
    model, error = plain_model(12)
    assert json.loads(trained.stdout) == {"error": pytest.approx(error, rel=1e-5)}, trained.stderr
    assert_trained_as_a_plain_loop("run", 12)

    monkeypatch.chdir(tmp_path)
    before = {file: file.read_bytes() for file in (project / "run").rglob("*") if file.is_file()}
    earlier = safedist("eval", "project/run", "--checkpoint", "project/run/checkpoints/step-00000006", "--trust")
    assert json.loads(earlier.stdout) == {"error": pytest.approx(plain_model(6)[1], rel=1e-5)}, earlier.stderr
    shutil.rmtree(project / "points")
    Path("point.txt").write_text("1 2 3 4")
    predicted = safedist("predict", "project/run", "point.txt", "--out", "out", "--trust")
    assert predicted.status == 0, predicted.stderr
    assert float(Path("out/point.txt").read_text()) == pytest.approx(
        model(torch.tensor([1.0, 2, 3, 4]).double()).item()
    )
    assert before == {file: file.read_bytes() for file in (project / "run").rglob("*") if file.is_file()}


def test_warning_about_the_data_is_shown_once_and_reaches_the_report():
    trained = safedist("launch", "toy.yaml", "data.note=doubtful")
    assert trained.stderr.count("SafedistWarning: some points are doubtful\n") == 1
    assert "some points are doubtful" in Path("run/report.html").read_text()


def test_refused_launch_leaves_the_earlier_run_and_its_recipe():
    assert safedist("launch", "toy.yaml").status == 0
    recipe = Path("run/recipe.yaml").read_text()
    again = safedist("launch", "toy.yaml", "optimizer.lr=1")
    assert again.status == 1
    assert "resume" in again.stderr
    assert Path("run/recipe.yaml").read_text() == recipe


def test_check_exits_with_1_on_a_finding_and_writes_nothing():
    assert safedist("check", "toy.yaml").status == 0
    found = safedist("check", "toy.yaml", "model.spare=true", "--json")
    assert found.status == 1
    assert "spare" in json.dumps(json.loads(found.stdout)["findings"])
    assert not Path("run").exists()


def test_verify_passes_an_ordinary_model_and_writes_no_run():
    same = safedist("verify", "toy.yaml", "run.precision=bf16")
    assert same.status == 0, same.stdout + same.stderr
    assert not Path("run").exists()


def test_verify_names_a_module_that_subtracts_the_mean_of_its_own_part():
    different = safedist("verify", "toy.yaml", "model.centred=true", "run.split_check=off", "--steps", 1)
    assert different.status == 1
    assert "centre" in different.stdout, different.stderr


def test_help_and_recipes_import_no_torch(start):
    importing = (sys.executable, "-X", "importtime", "-m", "safedist")
    for argument, expected in (
        ("--help", "verify"),
        ("recipes", "reid/small "),
        ("--version", f"safedist {version('safedist')}\n"),
    ):
        status, stdout, imports = start(argument, program=importing).finish()
        assert (status, expected in stdout) == (0, True)
        assert "typer" in imports
        assert "torch" not in imports


def test_printed_recipe_is_its_file():
    assert (
        safedist("recipes", "reid/small").stdout == (Path(__file__).parents[2] / "recipes/reid/small.yaml").read_text()
    )


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("launch reid/smal", "Did you mean reid/small?"),
        ("launch toy.yaml run.max_step=1 --nproc 2", "Did you mean run.max_steps?"),
        ("launch toy.yaml data.cont=1", "Did you mean data.count?"),
        ("launch toy.yaml data.root=[b]\x1b[2J", "no folder [b]\\x1b[2J"),
        ("launch toy.yaml trainer=toy.Points", "not a subclass of safedist.SafeTrainer"),
        ("launch absent.py", "there is no script absent.py"),
        ("launch toy.py --resume auto", "--resume is for recipes"),
        ("launch toy.yaml --nnodes two", "--nnodes must be"),
        ("launch toy.yaml --nnodes 2", "needs a place to meet"),
        ("launch toy.yaml --nnodes 2 --node_rank=2", "--node-rank is 2"),
        ("launch demo --max_restarts 1", "Set run.output_dir"),
        ("eval .", "has no recipe.yaml"),
        ("recipes dpeth/small", "Did you mean depth/small?"),
    ],
)
def test_mistake_gets_one_line(command, message):
    status, stdout, stderr = safedist(*command.split())
    assert (status, stdout) == (1, "")
    assert stderr.startswith("SafedistError: ")
    assert message in stderr
    assert stderr.count("\n") == 1


def test_processes_follow_the_gpus_unless_the_device_is_the_cpu(monkeypatch):
    from safedist import SafedistError
    from safedist._cli.launch.launcher import count_processes

    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 4)
    assert [count_processes(None, "auto"), count_processes(3, "auto"), count_processes(5, "cpu")] == [4, 3, 5]
    with pytest.raises(SafedistError, match="this machine has 4"):
        count_processes(5, "auto")
