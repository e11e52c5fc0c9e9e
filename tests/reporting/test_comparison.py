"""`safedist compare`, and the opening of a run's report."""

import json
import re

import pytest

from safedist import SafedistError
from safedist._cli import commands
from tests.reporting.pages import HOSTILE, Page, write_log


def run_folder(folder, errors, key="error", **settings):
    folder.mkdir(parents=True)
    write_log(folder, [{"loss": 2 * error, f"val/{key}": error} for error in errors])
    (folder / "metrics.json").write_text(json.dumps({key: errors[-1], f"{key}/road": 0}))
    info = {"settings": {"seed": 0, "output_dir": str(folder), **settings}, "seconds": 75}
    (folder / "run.json").write_text(
        json.dumps(info | ({"monitor": key, "monitor_mode": "min"} if key == "error" else {}))
    )
    return folder


def compare(capsys, *arguments):
    commands.app(["compare", *map(str, arguments)], standalone_mode=False)
    return [re.split(r"  +", line) for line in capsys.readouterr().out.splitlines()]


def test_table_has_what_differs_and_the_best_and_last_scores(tmp_path, capsys):
    first, second = (
        run_folder(tmp_path / "a", [3, 1, 2], lr=0.1),
        run_folder(tmp_path / "b", [5, 4], lr=0.2, note=HOSTILE),
    )
    assert compare(capsys, first, second, "--out", tmp_path / "new/both.html") == [
        ["run", "a", "b"],
        ["lr", "0.1", "0.2"],
        ["note", "-", HOSTILE],
        ["steps", "3", "2"],
        ["duration", "1:15", "1:15"],
        ["best error", "1 at step 2", "4 at step 2"],
        ["last error", "2", "4"],
    ]
    page = Page(tmp_path / "new/both.html")
    assert (page.charts(), len(page.all("polyline"))) == (["error", "loss"], 4)
    assert HOSTILE in page.texts and not page.all("script")


def test_runs_that_share_no_score_or_have_no_monitor_are_told(tmp_path, capsys):
    lines = compare(capsys, run_folder(tmp_path / "a", [1]), run_folder(tmp_path / "b\x1b", [1], key="map"))
    assert lines[-2][0].startswith("These runs share no score: a has error and error/road; b\\x1b has map")
    assert lines[-1][0].startswith("No monitor was set for b\\x1b")
    with pytest.raises(SafedistError, match="is not the folder of a run"):
        compare(capsys, tmp_path)


def test_released_run_is_compared_by_its_recipe(tmp_path, capsys):
    for name, rate in (("a", 0.1), ("b", 0.2)):
        (run_folder(tmp_path / name, [1, 2]) / "run.json").unlink()
        (tmp_path / name / "recipe.yaml").write_text(
            f"optimizer: {{groups: [{{lr: {rate}}}]}}\nrun: {{monitor: error}}"
        )
    lines = compare(capsys, tmp_path / "a", tmp_path / "b")
    assert ["optimizer.groups.0.lr", "0.1", "0.2"] in lines and ["best error", "2 at step 2", "2 at step 2"] in lines


def test_report_opens_with_the_monitored_score_or_says_that_there_is_none(tmp_path):
    page = Page(run_folder(tmp_path / "a", [3, 1, 2]))
    assert page.texts[page.texts.index("a") + 1 :][:10] == [
        *("best error", "1", "best step", "2", "last error", "2", "steps", "3", "duration", "1:15")
    ]
    assert "This run has no monitor" in Page(run_folder(tmp_path / "b", [1], key="map")).source
