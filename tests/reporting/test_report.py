"""report.html, read back by an HTML parser."""

import base64
import io
import json
import re

import numpy as np
import pytest
from PIL import Image

from tests.reporting.pages import HOSTILE, Page, write_log


def points(element):
    return np.array([point.split(",") for point in element["points"].split()], dtype=float)


def test_page_shows_what_the_folder_holds(tmp_path):
    speeds = {"samples_per_second": 2500, "data_wait": 0.25}
    write_log(
        tmp_path, [{"loss": 4 - n, "loss/id": 1, "lr": 0.1, "skipped": n, "val/map": n, **speeds} for n in range(4)]
    )
    (tmp_path / "metrics.json").write_text('{"map": 0.56789, "iou/road": 0.5, "auroc": null}')
    (tmp_path / "warnings.json").write_text('["a warning"]')
    rows = [{"module": "head.*", "parameters": 12000, "cells": ["reached", "none"]}]
    table = {"terms": ["id", "triplet"], "rows": rows, "findings": ["a finding"], "notes": ["a note"]}
    (tmp_path / "gradients.json").write_text(json.dumps(table))
    page = Page(tmp_path)
    assert [page.beside(label) for label in ("steps", "last loss", "skipped updates")] == ["4", "1", "6"]
    assert page.beside("samples per second (median)") == "2,500"
    assert page.beside("of the time waiting for data (median)") == "25%"
    assert [page.beside(label) for label in ("map", "road", "auroc")] == ["0.5679", "0.5", "not finite"]
    assert "head.* 12,000 reached none" in " ".join(page.texts)
    assert {"a warning", "a finding", "a note"} <= set(page.texts)
    assert page.charts() == [
        *("map", "loss", "loss/…", "lr", "Updates skipped so far", "Samples per second", "Time waiting for data, %")
    ]


@pytest.mark.parametrize("losses", [[3, 1, 2], [1000, 1, 10]], ids=["linear", "logarithmic"])
def test_points_lie_level_with_their_labels(tmp_path, losses):
    write_log(tmp_path, [{"loss": loss} for loss in losses])
    page = Page(tmp_path)
    heights = {float(label): float(y) for y, label in re.findall(r'y="([\d.]+)" dy[^>]*>([^<]+)', page.source)}
    across = {float(label): float(x) for x, label in re.findall(r'x="([\d.]+)"[^>]*middle">([^<]+)', page.source)}
    expected = [[across[step], heights[loss]] for step, loss in enumerate(losses, 1)]
    assert points(page.all("polyline")[0]).tolist() == expected
    assert heights[losses[0]] < heights[losses[1]]


@pytest.mark.parametrize(
    "losses", [[], [1], [0, 0], [None], [None, 2, None], [-5, 5], [1e308, -1e308], [5e-324, 1e308], [1, 1 + 1e-15]]
)
@pytest.mark.filterwarnings("error")
def test_odd_curves_stay_inside_their_charts(tmp_path, losses):
    write_log(tmp_path, [{"loss": loss} for loss in losses])
    page = Page(tmp_path)
    drawn = [point for line in page.all("polyline") for point in points(line)]
    assert len(drawn) == sum(loss is not None for loss in losses)
    assert all(0 <= x <= 360 and 0 <= y <= 190 for x, y in drawn)
    assert (f"{losses.count(None)} not finite" in page.texts) == (None in losses)


def test_damaged_files_still_give_a_page(tmp_path):
    (tmp_path / "metrics.jsonl").write_bytes(b'{"step": 1, "loss": 2}\r\n\n[]\n\xff\n{"step": 2, "loss": 3}\n{"st')
    for name in ("metrics.json", "gradients.json", "warnings.json"):
        (tmp_path / name).write_text("{")
    assert Page(tmp_path).beside("last loss") == "3"


def test_users_text_stays_text_and_the_page_loads_nothing(tmp_path):
    folder = tmp_path / "<b>run"
    (folder / "samples").mkdir(parents=True)
    Image.new("RGB", (8, 8)).save(folder / "samples" / '"><i>.jpg')
    write_log(folder, [{HOSTILE: 1, f"val/{HOSTILE}": 1, "lone \udcff": 1}] * 2)
    rows = [{"module": HOSTILE, "parameters": 1, "cells": [HOSTILE]}]
    table = {"terms": [HOSTILE], "rows": rows, "findings": [HOSTILE], "notes": [HOSTILE]}
    for name, content in {"metrics": {HOSTILE: 1}, "warnings": [HOSTILE], "gradients": table}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    page = Page(folder)
    assert page.texts.count(HOSTILE) == 6
    assert {"<b>run", '"><i>.jpg'} <= set(page.texts)
    assert not page.all("script")
    assert not any(name.startswith("on") or name == "href" for _, attributes in page.elements for name in attributes)
    assert [picture["src"][:23] for picture in page.all("img")] == ["data:image/jpeg;base64,"]


def test_long_run_with_many_classes_gives_a_small_page_that_keeps_its_spike(tmp_path):
    scores = {"miou": 0.5} | {f"iou/class {number}": 0.5 for number in range(200)}
    rows = [{"loss": 1 + step % 2} for step in range(100_000)]
    rows[54_321] = {"loss": 50}
    rows[::1000] = [{f"val/{name}": score for name, score in scores.items()}] * 100
    write_log(tmp_path, rows)
    (tmp_path / "metrics.json").write_text(json.dumps(scores))
    page = Page(tmp_path)
    assert len(page.source) < 50_000
    assert page.charts() == ["miou", "loss"]
    assert page.beside("class 199") == "0.5"
    (height_of_50,) = re.findall(r'y="([\d.]+)" dy[^>]*>50<', page.source)
    assert points(page.all("polygon")[0])[:, 1].min() == float(height_of_50)


def test_pictures_are_few_small_and_meant_for_people(tmp_path):
    samples = tmp_path / "samples"
    samples.mkdir()
    Image.new("I;16", (8, 8)).save(samples / "depth.png")
    Image.new("RGBA", (8, 8)).save(samples / "matches.png")
    assert Page(tmp_path).texts[-3:-1] == ["Sample predictions", "matches.png"]
    (samples / "00 truncated.jpg").write_bytes(b"\xff\xd8\xff")
    for number in range(20):
        Image.new("RGB", (2200, 100), "red").save(samples / f"{number:02}.JPG")
    page = Page(tmp_path)
    pictures = [Image.open(io.BytesIO(base64.b64decode(img["src"].split(",")[1]))) for img in page.all("img")]
    assert [picture.size for picture in pictures] == [(1100, 50)] * 12
    assert "matches.png" not in page.texts
