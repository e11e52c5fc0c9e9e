"""A script's run folders of checkpoint formats 2 and 3 resume and evaluate.

released_program.py wrote each `format-N/KIND/run` on two ranks, stopped by SIGTERM at step 4 of 7, and all that is
`expected`, from an unbroken run and from the stopped one. Format 2 is of commit bf6d395. Never rewrite them.
"""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.checkpoints.released_program import KINDS, score, train
from tests.training.cases import assert_close

HERE = Path(__file__).parent
FORMAT_2 = [f"format-2/{kind}" for kind in KINDS]
FORMAT_3 = [f"format-3/{kind}" for kind in ("plain", "frozen", "shard-optimizer")]
# MeanMetric takes its values in float32.
FLOAT32 = 1e-6


def results_of(fixture):
    return json.loads((HERE / fixture / "expected/results.json").read_text())


# The plain run has dropout, which draws other masks on another number of ranks.
@pytest.mark.parametrize(
    "fixture, size", [(own, 2) for own in FORMAT_2 + FORMAT_3] + [(own, 1) for own in FORMAT_2 if "plain" not in own]
)
def test_it_resumes_to_the_end_of_its_unbroken_run(pools, tmp_path, fixture, size):
    run, expected = shutil.copytree(HERE / fixture / "run", tmp_path / "run"), results_of(fixture)["unbroken"]
    result = pools[size].run(train, Path(fixture).name, run)[-1]
    assert result["scores"] == pytest.approx(expected["scores"], abs=FLOAT32)
    assert result["seen"] == expected["seen"] == [7, 21]
    for file in (HERE / fixture / "expected").glob("*.safetensors"):
        assert_close(load_file(run / file.name), load_file(file))


@pytest.mark.parametrize("source", [".", "checkpoints/step-00000004"])
@pytest.mark.parametrize("fixture", FORMAT_2 + FORMAT_3)
def test_it_gets_the_scores_that_it_got(pools, tmp_path, fixture, source):
    scores = pools[2].run(score, Path(fixture).name, tmp_path, HERE / fixture / "run" / source)[1]
    assert scores == pytest.approx(results_of(fixture)["stopped"], abs=FLOAT32)
