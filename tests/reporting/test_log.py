"""metrics.jsonl and the other files that the reporter keeps, through resumes and a full disk."""

import math
import resource
import signal

import pytest

from safedist import TrainerConfig
from safedist._reporting.reporter import Reporter
from safedist._runtime import notices
from safedist.errors import SafedistWarning
from tests.run_folder import log_of, strict_json
from tests.training.cases import collected_warnings


@pytest.fixture(autouse=True)
def no_earlier_warnings():
    notices.unreported.clear()


def started(folder, step=0):
    reporter = Reporter(TrainerConfig(max_steps=100, output_dir=folder), 100)
    reporter.start(step)
    return reporter


def test_each_line_is_on_disk_at_once_and_is_strict_json(tmp_path):
    reporter = started(tmp_path)
    reporter.record(1, 0, {"loss": math.nan, "grad_norm": math.inf, "größe\n": 0.5})
    reporter.evaluated({"map": 0.25, "auroc": math.nan})
    assert log_of(tmp_path) == [{"step": 1, "epoch": 0, "loss": None, "grad_norm": None, "größe\n": 0.5}]
    assert strict_json((tmp_path / "metrics.json").read_text()) == {"map": 0.25, "auroc": None}


def test_two_records_of_one_step_make_one_line(tmp_path):
    reporter = started(tmp_path)
    reporter.record(1, 0, {"loss": 3.0})
    reporter.record(2, 0, {"loss": 2.123456789})
    reporter.record(2, 0, {"loss": 2.0, "val/a": 1.0})
    reporter.record(2, 0, {"val/b": 0.0})
    assert log_of(tmp_path)[1:] == [{"step": 2, "epoch": 0, "loss": 2.0, "val/a": 1.0, "val/b": 0.0}]


def test_users_value_cannot_replace_the_step(tmp_path):
    started(tmp_path).record(7, 1, {"step": 0.5, "epoch": 0.5})
    assert log_of(tmp_path) == [{"step": 7, "epoch": 1}]


@pytest.mark.parametrize("torn", ["", '{"step": 5, "ep', '{"step": 5, "epoch": 0}', "\0\0\0\0"])
@pytest.mark.parametrize("resumed_at", [2, 4])
def test_resume_leaves_each_step_once(tmp_path, torn, resumed_at):
    first = started(tmp_path)
    for step in (1, 2, 3, 4):
        first.record(step, 0, {"loss": 1.0})
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write(torn)
    second = started(tmp_path, resumed_at)
    assert [line["step"] for line in log_of(tmp_path)] == list(range(1, resumed_at + 1))
    for step in range(resumed_at, 6):
        second.record(step, 0, {"again": 1.0})
    expected = [(step, step <= resumed_at, step >= resumed_at) for step in (1, 2, 3, 4, 5)]
    assert [(line["step"], "loss" in line, "again" in line) for line in log_of(tmp_path)] == expected


def test_warnings_outlive_a_kill_and_are_not_repeated_by_a_resume(tmp_path):
    for step, texts in enumerate([["early", "each time"], ["each time", "late"]]):
        reporter = started(tmp_path, step)
        for text in texts:
            with pytest.warns(SafedistWarning):
                notices.warn(text)
        reporter.record(step + 1, 0, {"loss": 1.0})
    assert strict_json((tmp_path / "warnings.json").read_text()) == ["early", "each time", "late"]


def log_through_a_full_disk(folder):
    reporter = started(folder)
    reporter.record(1, 0, {"loss": 1.0})
    reporter.evaluated({"a": 1.0})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    with collected_warnings() as heard:
        resource.setrlimit(resource.RLIMIT_FSIZE, (50, limits[1]))
        try:
            for step in (2, 3):
                reporter.record(step, 0, {"loss": 1.0})
                reporter.evaluated(dict.fromkeys("abcdefghij", 2.0))
            reporter.close()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    reporter.record(4, 0, {"loss": 1.0})
    return heard


def test_full_disk_warns_once_and_damages_nothing(pools, tmp_path):
    ((warning,),) = pools[1].run(log_through_a_full_disk, tmp_path)
    assert f"cannot write {tmp_path}/metrics.jsonl" in warning
    assert [line["step"] for line in log_of(tmp_path)] == [1, 4]
    assert strict_json((tmp_path / "metrics.json").read_text()) == {"a": 1.0}
    assert warning in strict_json((tmp_path / "warnings.json").read_text())
    assert not list(tmp_path.glob(".*"))
