"""Trackers and the run folder, through a whole fit."""

import json
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, GeneralTracker, get_available_trackers
from accelerate.utils import LoggerType
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torchmetrics import MeanMetric

from safedist import SafedistError
from safedist._reporting.trackers import check_installed
from tests.evaluation.harness import refusal, rows, scorer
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
