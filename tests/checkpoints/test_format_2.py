"""A script's run folders of checkpoint format 2 resume and evaluate.

Commit bf6d395 wrote each `format-2/KIND/run` with released_program.py on two ranks, stopped by SIGTERM at step 4 of 7.
It also wrote all that is `expected`, from an unbroken run and from the stopped one. Never rewrite them.
"""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.checkpoints.released_program import KINDS, score, train
from tests.training.cases import assert_close

FIXTURES = Path(__file__).parent / "format-2"
# MeanMetric takes its values in float32.
FLOAT32 = 1e-6


def results_of(kind):
    return json.loads((FIXTURES / kind / "expected/results.json").read_text())


# Dropout draws other masks on another number of ranks.
@pytest.mark.parametrize(
    "kind, size", [(kind, size) for kind in KINDS for size in (2, 1) if (kind, size) != ("plain", 1)]
)
def test_it_resumes_to_the_end_of_its_unbroken_run(pools, tmp_path, kind, size):
    run, expected = shutil.copytree(FIXTURES / kind / "run", tmp_path / "run"), results_of(kind)["unbroken"]
    result = pools[size].run(train, kind, run)[-1]
    assert result["scores"] == pytest.approx(expected["scores"], abs=FLOAT32)
    assert result["seen"] == expected["seen"] == [7, 21]
    for file in (FIXTURES / kind / "expected").glob("*.safetensors"):
        assert_close(load_file(run / file.name), load_file(file))


@pytest.mark.parametrize("source", [".", "checkpoints/step-00000004"])
@pytest.mark.parametrize("kind", KINDS)
def test_it_gets_the_scores_that_it_got(pools, tmp_path, kind, source):
    scores = pools[2].run(score, kind, tmp_path, FIXTURES / kind / "run" / source)[1]
    assert scores == pytest.approx(results_of(kind)["stopped"], abs=FLOAT32)
