"""`eval --out` on a user's own trainer."""

import csv
import json
from pathlib import Path

import pytest

from tests.cli.harness import plain_model, safedist
from tests.cli.project.toy import Points
from tests.commands import succeed
from tests.reporting.pages import HOSTILE, Page

ANALYSING = f"""

class Analysing(Regression):
    def eval_step(self, batch):
        super().eval_step(batch)
        return self.model(batch[0])

    def score_samples(self, batch, outputs):
        pairs = zip(outputs, batch[1], strict=True)
        return [{{"error": (found - truth).square()[0], "_found": found, "note": "=1+1"}} for found, truth in pairs]

    def analyse(self, samples):
        from PIL import Image

        self.model(self.val_loader.dataset[0][0])
        name, found = {HOSTILE!r}, torch.cat([sample["_found"] for sample in samples])
        return {{
            "pictures": {{"Worst": [(name, Image.new("RGB", (8, 8)))]}},
            "curves": {{"Found": {{"x": "share", "y": "value", "lines": {{name: (torch.linspace(0, 1, 22), found)}}}}}},
            "matrices": {{"Confusion": {{"rows": [name, "b"], "columns": [name, "b"], "counts": [[7, 0], [2, 13]]}}}},
            "tables": {{"Sizes": [{{"size": name, "ap": float("nan")}}]}},
        }}
"""


@pytest.mark.usefixtures("project")
def test_files_hold_each_samples_own_score_and_are_the_same_on_any_number_of_ranks(command_pools):
    with open("toy.py", "a") as code:
        code.write(ANALYSING)
    succeed(command_pools[1], "launch", "toy.yaml")
    for ranks in (1, 3):
        scores = json.loads(succeed(command_pools[ranks], "eval", "run", "trainer=toy.Analysing", "--out", ranks))
    for name in ("samples.csv", "report.html"):
        assert Path("1", name).read_bytes() == Path("3", name).read_bytes()

    succeed(command_pools[3], "eval", "run", "trainer=toy.Analysing", "run.shard=model", "--out", "sharded")
    assert Path("sharded/samples.csv").read_text().count("\n") == 1 + 22

    inputs, targets = Points(".").val_loader.dataset.tensors
    model, error = plain_model(12)
    rows = list(csv.DictReader(Path("3/samples.csv").read_text().splitlines()))
    assert [(row["sample"], row["note"], len(row)) for row in rows] == [(str(n), "'=1+1", 3) for n in range(22)]
    assert [float(row["error"]) for row in rows] == pytest.approx((model(inputs) - targets).square()[:, 0].tolist())
    assert scores == {"error": pytest.approx(error)}
    page = Page(Path("3/report.html"))
    assert (page.texts.count(HOSTILE), page.all("script"), len(page.all("img"))) == (5, [], 1)
    assert json.loads(Path("3/analysis.json").read_text())["tables"] == {"Sizes": [{"size": HOSTILE, "ap": None}]}

    for more, words in (([], "no method score_samples"), (["trainer=toy.Analysing"], "its report would be lost")):
        assert words in safedist("eval", "run", *more, "--out", "run").stderr
