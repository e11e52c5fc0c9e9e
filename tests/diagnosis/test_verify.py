"""`verify` names the place of each kind of fault, and the cure."""

import pytest

from tests.diagnosis.planted import RECIPE
from tests.verifying import verify

# The overrides that plant a fault; the stage and the place that must be named; and words of the cure.
FAULTS = {
    "a module mixes samples": (["model.second=Centre"], "step 1", "the output of blocks.1.1 (Centre)", "all_sum"),
    "the first of two": (
        ["model.first=Centre", "model.second=Centre"],
        "step 1",
        "the output of blocks.0.1 (Centre)",
        "all_sum",
    ),
    "code between a module's layers": (
        ["model.first=CentreBetweenLayers"],
        "step 1",
        "the output of blocks.0.1 (CentreBetweenLayers)",
        "all_sum",
    ),
    "the model's forward": (["model.fault=centred"], "step 1", "the output of the model's own forward", "all_sum"),
    "a module in evaluation": (
        ["model.second=CentreInEvaluation"],
        "evaluation",
        "the output of blocks.1.1 (CentreInEvaluation)",
        "all_sum",
    ),
    "local batch norm": (
        ["model.first=BatchNorm1d", "run.batch_norm=local"],
        "step 1",
        "the output of blocks.0.1 (BatchNorm1d)",
        "batch_norm='sync'",
    ),
    "a module draws": (
        ["model.second=NumPyNoise"],
        "step 1",
        "the output of blocks.1.1 (NumPyNoise)",
        "draws random numbers",
    ),
    "collating": (["data.fault=centred"], "step 1", "the data", "collate function"),
    "code before the model": (["trainer.fault=centred"], "step 1", "the input of blocks.0.0", "just before it"),
    "a summed term": (["trainer.fault=sum"], "step 1", "the loss term largest", "Mean(total, count)"),
    "a term over its own count": (["trainer.fault=own count"], "step 1", "the loss term masked", "Mean(total, count)"),
    "a later step": (["trainer.fault=sum", "trainer.from_step=1"], "step 2", "the loss term largest", "Mean("),
    "a term draws": (["trainer.fault=NumPy's noise"], "step 1", "the loss term all", "draws random numbers"),
    "backward mixes samples": (["model.second=CentreGradient"], "step 1", "the gradient of blocks.1.0.", "a hook"),
    "a buffer": (["model.second=RememberMean"], "step 1", "the value of blocks.1.1.mean", "outside the optimizer"),
    "a metric": (["trainer.fault=batch statistic"], "evaluation", "the metric spread", "how batches are split"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_named(pools, tmp_path, fault):
    overrides, stage, place, cure = FAULTS[fault]
    same, text = verify(pools, 2, tmp_path, RECIPE, *overrides)
    assert not same
    assert f"{stage}: DIFFERENT. The first thing that differs is {place}" in text
    assert cure in text


@pytest.mark.parametrize("shard", ["optimizer", "model"])
def test_a_sharded_run_is_verified_and_its_fault_is_named(pools, tmp_path, shard):
    settings = f"run.shard={shard}", "run.ema_decay=0.5"
    same, text = verify(pools, 3, tmp_path / "sound", RECIPE, *settings)
    assert same, text
    _, text = verify(pools, 2, tmp_path / "faulty", RECIPE, *settings, "model.second=CentreGradient")
    assert "The first thing that differs is the gradient of blocks.1.0." in text


def test_a_weight_that_only_another_rank_edits_is_named(pools, tmp_path):
    same, text = verify(pools, 2, tmp_path, RECIPE, "trainer.fault=edit on one rank")
    assert not same
    assert "head.bias" in text
    assert "blocks" not in text


@pytest.mark.parametrize(
    "overrides",
    [[], ["model.first=BatchNorm1d"], ["run.accumulation_steps=2"], ["model.second=Noise", "trainer.fault=noise"]],
    ids=str,
)
def test_the_project_without_a_fault_is_verified(pools, tmp_path, overrides):
    same, text = verify(pools, 3, tmp_path, RECIPE, *overrides)
    assert same, text
    assert text.endswith("Verified: 3 processes give the result of one.")
