"""What is kept in a run folder, and what happens when it is damaged, foreign or full."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from tests.checkpoints.runs import DiskFillsUp, Run, run, run_on_a_full_disk
from tests.run_folder import saved_steps
from tests.training.cases import Case, CaseTrainer, assert_close, collected_warnings, error_of, rows

DAMAGE = {
    "truncated": lambda folder: (folder / "state.pt").write_bytes((folder / "state.pt").read_bytes()[:999]),
    "one byte": lambda folder: (path := folder / "model.safetensors").write_bytes(path.read_bytes()[:-1] + b"!"),
    "no manifest": lambda folder: (folder / "manifest.json").unlink(),
}


@pytest.fixture
def finished(pools, tmp_path):
    return pools[2].run(run, Run(output_dir=tmp_path, checkpoint_every=2))[0]


def test_the_newest_checkpoints_and_the_bare_weights_are_kept(finished, tmp_path):
    assert saved_steps(tmp_path) == [8, 10, 11]
    Run().build_model().load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert torch.load(tmp_path / "checkpoints/step-00000011/state.pt", weights_only=True)["own"]["loss_seen"]
    assert json.loads((tmp_path / "metrics.json").read_text()) == finished["scores"]


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_falls_back_with_a_warning(pools, finished, tmp_path, damage):
    DAMAGE[damage](tmp_path / "checkpoints/step-00000011")
    resumed = pools[2].run(run, Run(output_dir=tmp_path))[0]
    (warning,) = resumed["warnings"]
    assert "step-00000011 is damaged" in warning
    assert "step 10 instead" in warning
    assert_close(resumed["state"], finished["state"], 0)


def test_with_all_damaged_the_run_does_not_start_afresh(pools, finished, tmp_path):
    for folder in (tmp_path / "checkpoints").iterdir():
        DAMAGE["truncated"](folder)
    assert "there is no whole checkpoint" in error_of(pools[2], Run(output_dir=tmp_path), run)
    assert saved_steps(tmp_path) == [8, 10, 11]


def test_a_newer_format_is_refused(pools, finished, tmp_path):
    manifest = tmp_path / "checkpoints/step-00000011/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    assert "format 99, which is newer" in error_of(pools[2], Run(output_dir=tmp_path), run)


@pytest.mark.parametrize(
    "change, resume, words",
    [
        ({"width": 5}, "auto", "0.weight (saved [6, 4], here [5, 4])"),
        ({"samples": 30}, "auto", "the length of train_loader's dataset: saved 24, here 32"),
        ({"seed": 1}, "auto", "seed: saved 0, here 1"),
        ({}, None, "already holds the checkpoints of a run"),
        ({}, "nowhere", "nowhere"),
        ({"output_dir": None}, "auto", "Set output_dir"),
    ],
)
def test_another_run_is_refused_by_name(pools, finished, tmp_path, change, resume, words):
    assert words in error_of(pools[2], Run(**{"output_dir": tmp_path, **change}), partial(run, resume=resume))
    assert saved_steps(tmp_path) == [8, 10, 11]


class OtherHead(Run):
    def model(self):
        return torch.nn.Sequential(*super().model()[:4], torch.nn.Linear(self.width, 2))


def test_a_new_run_starts_from_the_weights_that_fit(pools, finished, tmp_path):
    state, step, (warning,) = pools[2].run(start_from, tmp_path)[0]
    assert step == 0
    assert torch.equal(state["0.weight"], finished["state"]["0.weight"])
    assert "another shape: 4.weight (saved [4, 6], here [2, 6])" in warning
    assert_close(pools[2].run(start_from, tmp_path / "model.safetensors")[1][0], state, 0)


def start_from(path):
    with collected_warnings() as messages:
        trainer = OtherHead(init_from=path).trainer()
    return trainer.model.state_dict(), trainer.step, messages


def fit_with_scores(case, scores):
    class Scored(CaseTrainer):
        def eval_step(self, batch):
            self.metrics["score"].update(scores[self.step - 1], len(batch[0]))

    trainer = case.trainer(Scored, val_loader=DataLoader(rows(3), 3), metrics={"score": MeanMetric()})
    return trainer.fit("auto"), trainer.step


@pytest.mark.parametrize("mode, sign", [("max", 1), ("min", -1)])
def test_patience_outlives_a_resume_and_the_best_checkpoint_is_kept(pools, tmp_path, mode, sign):
    scores = [sign * score for score in (1, 5, 2, 5, 3, 4, 9)]
    settings = {"monitor": "score", "monitor_mode": mode, "patience": 4, "keep_checkpoints": 1, "eval_every": 1}
    pools[2].run(fit_with_scores, Case(output_dir=tmp_path, steps=4, **settings), scores)
    results = pools[2].run(fit_with_scores, Case(output_dir=tmp_path, **settings), scores)
    assert results == [({"score": sign * 4}, 6)] * 2
    assert saved_steps(tmp_path) == [2, 6]


def test_a_misspelt_monitor_is_named(pools, tmp_path):
    assert "Did you mean error?" in error_of(pools[2], Run(output_dir=tmp_path, monitor="eror"), run)


def test_a_failed_write_is_a_warning_while_a_later_checkpoint_can_make_up_for_it(pools, tmp_path):
    case = DiskFillsUp(output_dir=tmp_path, checkpoint_every=1, full_steps=(2, 3, 4), steps=8)
    warnings = pools[2].run(run_on_a_full_disk, case)[0]["warnings"]
    assert any("the checkpoint of step 3 could not be written" in warning for warning in warnings)
    assert saved_steps(tmp_path) == [6, 7, 8]


def test_a_failed_last_write_is_an_error_and_the_earlier_checkpoint_stays(pools, tmp_path):
    pools[2].run(run, DiskFillsUp(output_dir=tmp_path, steps=2))
    case = DiskFillsUp(output_dir=tmp_path, steps=4, full_steps=(3,), keep_checkpoints=1)
    assert "the checkpoint of step 4 could not be written" in error_of(pools[2], case, run_on_a_full_disk)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000002"]


def fit_with_unsafe_state(case):
    class Unsafe(CaseTrainer):
        def state_dict(self):
            return {"steps": range(3), "loader": json.JSONDecodeError("", "", 0)}

    case.trainer(Unsafe).fit()


def test_state_that_could_not_be_loaded_is_refused_before_the_first_step(pools):
    assert "JSONDecodeError" in error_of(pools[2], Case(), fit_with_unsafe_state)
