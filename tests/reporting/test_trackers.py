"""Trackers and the run folder, through a whole fit."""

import json
import os
import sys
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, GeneralTracker, get_available_trackers
from accelerate.utils import LoggerType
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from torchmetrics import MeanMetric

from safedist import SafedistError
from safedist._reporting.trackers import check_installed
from tests.evaluation.harness import refusal, rows, scorer
from tests.ranks import Ranks
from tests.run_folder import log_of
from tests.training.cases import collected_warnings


def fit(folder, resume=None, **settings):
    torch.manual_seed(0)
    settings = {"output_dir": folder, "log_every": 1, "max_steps": 4, **settings}
    with collected_warnings() as heard:
        trainer = scorer({"mean": MeanMetric()}, rows(torch.arange(4.0)), **settings)
        before = dict(os.environ), dist.group.WORLD
        trainer.fit(resume)
    assert (dict(os.environ), dist.group.WORLD) == before
    assert not PartialState._shared_state
    return heard


def events(folder, tag):
    return [(event.step, event.value) for event in EventAccumulator(str(folder / "tensorboard")).Reload().Scalars(tag)]


@pytest.mark.parametrize("world_size", [1, 2])
def test_tensorboard_holds_each_step_once_also_after_a_resume(pools, tmp_path, world_size):
    pools[world_size].run(fit, tmp_path, trackers=["tensorboard"])
    assert len(list((tmp_path / "tensorboard").iterdir())) == 1
    earlier = tmp_path / "checkpoints" / "step-00000002"
    pools[world_size].run(fit, tmp_path, earlier, trackers=["tensorboard"], max_steps=6)
    lines = log_of(tmp_path)
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5, 6]
    assert events(tmp_path, "loss") == [(line["step"], pytest.approx(line["loss"])) for line in lines]
    assert events(tmp_path, "val/mean") == [(2, 1.5), (4, 1.5), (6, 1.5)]
    assert json.loads((tmp_path / "metrics.json").read_text()) == {"mean": 1.5}
    assert "Which loss trains which module" in (tmp_path / "report.html").read_text()


def test_tensorboard_gets_the_settings_with_their_types(pools, tmp_path):
    options = {"name": "first", "config": {"width": 3, "note": "wide"}}
    pools[1].run(fit, tmp_path, trackers={"tensorboard": options}, max_grad_norm=0.5)
    contents = EventAccumulator(str(tmp_path / "tensorboard/first")).Reload().PluginTagToContent("hparams")
    found = HParamsPluginData.FromString(contents["_hparams_/session_start_info"]).session_start_info.hparams
    assert (found["max_grad_norm"].number_value, found["width"].number_value, found["note"].string_value) == (
        0.5,
        3,
        "wide",
    )


def fit_with_wandb(folder):
    """The runs that are opened by a launch, its resume, and a program that has its own."""
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HOME=str(folder))
    import wandb

    runs, init = [], wandb.init

    def train(name, trackers, steps):
        settings = {"output_dir": folder / name, "trackers": trackers, "max_steps": steps, "log_every": 1}
        trainer = scorer({"mean": MeanMetric()}, rows(torch.arange(4.0)), **settings)
        trainer.after_evaluation(lambda _: runs[-1].update(config=dict(wandb.run.config), step=wandb.run.step))
        trainer.fit("auto")
        runs[-1]["is_open"] = wandb.run is not None

    def noted_init(**options):
        run = init(**options)
        runs.append({"project": run.project, "name": run.name, "id": run.id})
        return run

    wandb.init = noted_init
    for steps in (2, 4, 4):
        train("cars", {"wandb": {"project": "fleet", "config": {"sizes": (1, 2)}}}, steps)
    wandb.init(project="mine", dir=folder)
    train("own", ["wandb"], 2)
    wandb.teardown()
    return runs


def test_wandb_gets_one_run_in_one_project_and_the_programs_own_stays_open(tmp_path):
    if not find_spec("wandb"):
        pytest.skip("needs wandb")
    with closing(Ranks(1)) as ranks:
        ((first, resumed, own),) = ranks.run(fit_with_wandb, tmp_path)
    assert {(run["project"], run["name"], run["id"], run["is_open"]) for run in (first, resumed)} == {
        ("fleet", "cars", first["id"], False)
    }
    assert [resumed["config"][key] for key in ("max_steps", "max_grad_norm", "sizes")] == [4, None, [1, 2]]
    assert (resumed["step"], own["project"], own["is_open"], own["config"]["max_steps"]) == (4, "mine", True, 2)


def fit_twice_with_dvclive(folder):
    opened = []

    class Live(SimpleNamespace):
        log_params = log_metric = next_step = end = lambda *_, **__: None

        def __init__(self, **options):
            opened.append(options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "dvclive", SimpleNamespace(Live=Live))
        patch.setitem(sys.modules, "dvclive.plots", SimpleNamespace(Metric=SimpleNamespace(could_log=bool)))
        patch.setattr("accelerate.tracking._available_trackers", [LoggerType.DVCLIVE])
        assert not [
            warning for steps in (2, 4) for warning in fit(folder, "auto", trackers=["dvclive"], max_steps=steps)
        ]
    return opened


def test_dvclive_is_told_to_keep_its_logs(pools, tmp_path):
    expected = [{"dir": str(tmp_path / "dvclive"), "resume": resume} for resume in (False, True)]
    assert pools[1].run(fit_twice_with_dvclive, tmp_path) == [expected]


class Flaky(GeneralTracker):
    name, requires_logging_directory, tracker = "flaky", True, None

    def __init__(self, run_name, logging_dir):
        self.file = Path(logging_dir) / f"{run_name}.flaky"

    def store_init_configuration(self, values):
        self.file.write_text(json.dumps(values))

    def log(self, values, step):
        raise ConnectionError("the service is down")


def fit_with_flaky_tracker(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(LOGGER_TYPE_TO_CLASS, "flaky", Flaky)
        return fit(folder, trackers=["flaky"])


def test_tracker_that_fails_is_dropped_with_one_warning(pools, tmp_path):
    ((warning,), others) = pools[2].run(fit_with_flaky_tracker, tmp_path)
    assert "the tracker flaky failed" in warning
    assert "the service is down" in (tmp_path / "report.html").read_text()
    assert others == []
    assert len(log_of(tmp_path)) == 4
    assert json.loads((tmp_path / f"{tmp_path.name}.flaky").read_text())["max_steps"] == 4


def build_with_misspelt_tracker():
    scorer(None, None, trackers=["tensorbord"])


def test_misspelt_tracker_is_refused_on_every_rank(pools):
    expected = "there is no tracker named 'tensorbord'. Did you mean tensorboard?"
    assert pools[2].run(refusal, build_with_misspelt_tracker) == [expected] * 2


def test_missing_tracker_is_an_error():
    name = next(kind.value for kind in LoggerType if kind not in (LoggerType.ALL, *get_available_trackers()))
    with pytest.raises(SafedistError, match=f"the tracker {name} is not installed"):
        check_installed(["tensorboard", name])
