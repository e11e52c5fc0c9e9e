"""The best checkpoint is the one with the best score, and gives that score."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F
from torchmetrics import MeanMetric, MeanSquaredError

from tests.checkpoints import released_program
from tests.run_folder import saved_steps
from tests.training.cases import Case, CaseTrainer, error_of

SCORES = [5, 2, 4, 1, 3, 6, 7, 8]


class Keyed(MeanMetric):
    bare_keys = True

    def compute(self):
        return {"loss": super().compute(), "gain": super().compute()}

    def higher_is_better_for(self, key):
        return {"loss": False, "gain": True}.get(key)


class Lower(MeanMetric):
    higher_is_better = False


class Scripted(CaseTrainer):
    def eval_step(self, batch):
        for metric in self.metrics.values():
            metric.update(torch.full([len(batch[0])], SCORES[self.step - 1]))


def fit_scripted(case):
    metrics = {"plain": MeanMetric(), "lower": Lower(), "keyed": Keyed()}
    trainer = case.trainer(Scripted, val_loader={"day": case.loader()}, metrics=metrics)
    trainer.fit("auto")
    return trainer.step


def scripted(folder, monitor, **settings):
    defaults = {"steps": 5, "eval_every": 1, "keep_checkpoints": 1}
    return Case(output_dir=folder, monitor=monitor, **defaults | settings)


@pytest.mark.parametrize("monitor, best", [("day/lower", 4), ("day/loss", 4), ("day/gain", 1), ("ema/day/lower", 4)])
def test_the_direction_comes_from_the_metric(pools, tmp_path, monitor, best):
    pools[1].run(fit_scripted, scripted(tmp_path, monitor, ema_decay=0.5))
    assert saved_steps(tmp_path) == [best, 5]
    assert (tmp_path / "best").readlink() == Path(f"checkpoints/step-{best:08d}")


def test_a_metric_with_no_direction_is_refused_before_the_first_step(pools, tmp_path):
    assert "Set monitor_mode" in error_of(pools[2], scripted(tmp_path, "day/plain"), fit_scripted)
    assert not (tmp_path / "metrics.jsonl").exists()


def test_a_new_monitor_counts_afresh_and_spares_the_old_best(pools, tmp_path):
    pools[1].run(fit_scripted, scripted(tmp_path, "day/loss"))
    case = scripted(tmp_path, "day/gain", steps=8, patience=2, resume_settings="new")
    assert pools[2].run(fit_scripted, case) == [8, 8]
    assert saved_steps(tmp_path) == [4, 8]
    assert (tmp_path / "best").resolve().name == "step-00000008"


def test_a_copy_that_has_turned_the_link_into_a_folder_goes_on(pools, tmp_path):
    pools[1].run(fit_scripted, scripted(tmp_path / "run", "day/loss", steps=3))
    folder = shutil.copytree(tmp_path / "run", tmp_path / "copy")
    pools[1].run(fit_scripted, scripted(folder, "day/loss"))
    assert (folder / "best").resolve().name == "step-00000004"


def resume_released(folder, higher_is_better):
    released_program.MeanMetric = type("Fit", (MeanMetric,), {"higher_is_better": higher_is_better})
    try:
        released_program.train("plain", folder)
    finally:
        released_program.MeanMetric = MeanMetric


@pytest.mark.parametrize("higher_is_better, choose", [(None, max), (False, min)])
def test_a_run_of_format_2_keeps_its_direction_unless_the_metric_knows_better(
    pools, tmp_path, higher_is_better, choose
):
    folder = shutil.copytree(Path(__file__).parent / "format-2/plain/run", tmp_path / "run")
    pools[2].run(resume_released, folder, higher_is_better)
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    scores = [line["val/fit"] for line in lines if "val/fit" in line]
    assert json.loads((folder / "best/manifest.json").read_text())["score"] == choose(scores)


class Taught(CaseTrainer):
    offset = 0.0

    def eval_step(self, batch):
        self.metrics["error"].update(self.model(batch[0]) + self.teacher(batch[0]) + self.offset, batch[1])

    def state_dict(self):
        return {"offset": self.offset}

    def load_state_dict(self, state):
        self.offset = state["offset"]


def best_again(case, event, target):
    trainer, seen = case.trainer(Taught, val_loader=case.loader(), metrics={"error": MeanSquaredError()}), []
    trainer.teacher = copy.deepcopy(trainer.model).requires_grad_(False)
    trainer.track(teacher=trainer.teacher)
    x, y, _ = case.dataset().tensors

    def spoil(*_):
        trainer.offset += target == "offset"
        if target != "offset":
            getattr(trainer, target)[2].bias.data += 2

    trainer.after_evaluation(
        lambda _: seen.append(F.mse_loss(trainer.model(x) + trainer.teacher(x) + trainer.offset, y).item())
    )
    getattr(trainer, f"after_{event}")(spoil)
    trainer.fit()
    trainer.load_weights("best")
    return trainer.evaluate()["error"], seen


@pytest.mark.parametrize(
    "event, target, shard",
    [
        ("step", "teacher", "none"),
        ("epoch", "model", "optimizer"),
        ("evaluation", "model", "none"),
        ("epoch", "offset", "none"),
    ],
)
def test_the_best_checkpoint_gives_the_best_score(pools, tmp_path, event, target, shard):
    case = Case(output_dir=tmp_path, monitor="error", steps=12, keep_checkpoints=1, shard=shard)
    score, seen = pools[2].run(best_again, case, event, target)[1]
    assert min(seen) < seen[-1]
    assert score == pytest.approx(min(seen), rel=1e-6)
