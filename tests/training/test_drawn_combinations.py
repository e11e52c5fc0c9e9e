"""Any combination of features equals the plain loop, and survives a stop. `make test-combinations` draws many more."""

import os
import shutil
from typing import NamedTuple

import pytest
import torch

from tests.training.cases import assert_close, collected_warnings
from tests.training.combinations import FEATURES, Combination, draw
from tests.training.compiling import without_code_generation

SEEDS = range(int(os.environ.get("SAFEDIST_DRAWS", 20)))


class Ending(NamedTuple):
    tensors: dict[str, torch.Tensor]
    step: int
    seen: dict[int, set[int]]


def run(features):
    case = Combination(**features)
    with collected_warnings(), case.own_clock(), without_code_generation():
        trainer = case.trainer()
        try:
            trainer.fit("auto")
        except SystemExit as ending:
            assert (ending.code, case.stopping, case.stop_by) == (143, True, "signal")
    return Ending(case.outcome(trainer), trainer.step, case.seen)


def as_bytes(tensors):
    return {name: value.numpy().tobytes() for name, value in tensors.items()}


def tolerance(case, expected):
    if not case.half:
        return 1e-9
    # Parts and whole round each gradient apart, by up to eps of its size, once in backward and once in the sum.
    start = case.build_model().state_dict()
    moved = max((expected[name] - start[name]).abs().max().item() for name in start if start[name].is_floating_point())
    return 2 * torch.finfo(case.half).eps * moved


@pytest.mark.parametrize("seed", SEEDS)
def test_a_combination_equals_the_plain_loop_and_survives_a_stop(request, tmp_path, seed):
    drawn = draw(seed)
    print(drawn)
    case = Combination(**drawn)
    pools = request.getfixturevalue(case.pools)

    def train(folder, world_size=case.world_size, **more):
        return pools[world_size].run(run, drawn | {"output_dir": tmp_path / folder, **more})

    unbroken = train("unbroken")
    assert {ending.step for ending in train("stopped", stopping=True)} == {case.stop_at}
    shutil.copytree(tmp_path / "stopped", tmp_path / "moved")
    for resumed, whole in zip(train("stopped"), unbroken, strict=True):
        assert min(resumed.seen) == case.stop_at
        if drawn["compile"]:
            # Which steps are compiled depends on where the run began, and compiled kernels round in their own way.
            assert_close(resumed.tensors, whole.tensors, tolerance(case, whole.tensors))
        else:
            assert_close(resumed.tensors, whole.tensors, 0)
            assert as_bytes(resumed.tensors) == as_bytes(whole.tensors)

    # Each rank draws its own masks, which one process cannot repeat.
    if not case.dropout:
        expected = case.expected([ending.seen for ending in unbroken])
        memory = {"micro_batch_size": case.resume_in_pieces, "shard": case.resume_shard}
        memory = {name: value for name, value in memory.items() if value != "as before"}
        moved = train("moved", case.resume_on or case.world_size, **memory) if case.resume_on or memory else []
        for ending in unbroken + moved:
            assert_close(ending.tensors, expected, tolerance(case, expected))


def test_the_draws_reach_every_value_of_every_feature():
    drawn = [draw(seed) for seed in SEEDS]
    for name, values in FEATURES.items():
        if isinstance(values, list):
            assert {features[name] for features in drawn} == set(values), name
