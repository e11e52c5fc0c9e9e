"""A resumed run ends where an unbroken one does."""

import random
import shutil
import time
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.checkpoints.runs import Run, run
from tests.ranks import CONTEXT, become_rank, free_port, kill_tree, rank_environment
from tests.run_folder import log_of, saved_steps
from tests.training.cases import Case, assert_close
from tests.training.loaders import Sampled, Streamed
from tests.training.precision import HalfPrecision


@pytest.mark.parametrize(
    "world_size, extra",
    [(1, {}), (2, {"batch_norm": "local", "batch_size": 8}), (3, {"workers": 2}), (3, {"accumulation": 3})],
)
def test_resuming_inside_an_epoch_is_exact(pools, tmp_path, world_size, extra):
    ranks, settings = pools[world_size], {"checkpoint_every": 5, "log_every": 1, **extra}
    unbroken = ranks.run(run, Run(output_dir=tmp_path / "unbroken", **settings))
    ranks.run(run, Run(output_dir=tmp_path / "run", crash_at=7, **settings))
    assert saved_steps(tmp_path / "run") == [5]
    for resumed, expected in zip(ranks.run(run, Run(output_dir=tmp_path / "run", **settings)), unbroken, strict=True):
        assert_close(resumed["state"], expected["state"], 0)
        assert resumed["scores"] == expected["scores"]
    lines, expected = log_of(tmp_path / "run"), log_of(tmp_path / "unbroken")
    assert [line["step"] for line in lines] == list(range(1, 12))
    assert [line["loss"] for line in lines] == [line["loss"] for line in expected]


def test_skipped_samples_are_not_loaded(ranks, tmp_path):
    ranks.run(run, Run(output_dir=tmp_path, steps=2))
    results = ranks.run(run, Run(output_dir=tmp_path, steps=4))
    assert sum(len(result["reads"]) for result in results) == 24 - 14


@pytest.mark.parametrize("before, after", [(3, 2), (1, 3), (2, 1)])
def test_resuming_on_another_number_of_ranks(pools, tmp_path, before, after):
    (unbroken,) = pools[1].run(run, Run(output_dir=tmp_path / "unbroken", dropout=0))
    pools[before].run(run, Run(output_dir=tmp_path / "run", dropout=0, steps=6))
    for resumed in pools[after].run(run, Run(output_dir=tmp_path / "run", dropout=0)):
        assert_close(resumed["state"], unbroken["state"])


def fit_from(case, resume="auto"):
    trainer = case.trainer()
    trainer.fit(resume)
    return trainer.model.state_dict()


@pytest.mark.parametrize(
    "kind, settings",
    [
        (Streamed, {}),
        (Sampled, {"kind": "batch sampler"}),
        (Sampled, {"kind": "own generator"}),
        (Case, {"scheduler_interval": "epoch"}),
        (HalfPrecision, {"precision": "fp16", "factor": 30}),
    ],
    ids=["stream", "sampler-with-state", "generator", "epoch-schedule", "fp16-scale"],
)
@pytest.mark.parametrize("stop", [4, 7])
def test_every_kind_of_state_comes_back(pools, tmp_path, kind, settings, stop):
    expected = pools[2].run(fit_from, kind(output_dir=tmp_path / "unbroken", **settings))[0]
    pools[2].run(fit_from, kind(output_dir=tmp_path / "run", steps=stop, **settings))
    assert_close(pools[2].run(fit_from, kind(output_dir=tmp_path / "run", **settings))[1], expected, 0)


def test_a_finished_run_resumes_to_the_same_result(pools, tmp_path):
    first, again = (pools[2].run(run, Run(output_dir=tmp_path))[0] for _ in range(2))
    assert_close(again["state"], first["state"], 0)
    assert (again["scores"], again["reads"]) == (first["scores"], [])


def test_an_earlier_checkpoint_can_be_resumed_and_the_later_ones_are_kept(pools, tmp_path):
    case = Run(output_dir=tmp_path, checkpoint_every=4)
    first = pools[2].run(run, case)[0]
    again = pools[2].run(run, case, tmp_path / "checkpoints/step-00000004")[0]
    assert_close(again["state"], first["state"], 0)
    assert len(list((tmp_path / "checkpoints/set-aside").iterdir())) == 2


def test_a_checkpoint_of_format_1_still_resumes(pools, tmp_path):
    """The fixture is `Run(dropout=0, steps=6)` on two ranks, as the first release wrote it. Never rewrite it."""
    shutil.copytree(Path(__file__).parent / "format-1", tmp_path / "run")
    (unbroken,) = pools[1].run(run, Run(output_dir=tmp_path / "unbroken", dropout=0))
    resumed = pools[2].run(run, Run(output_dir=tmp_path / "run", dropout=0))
    assert_close(resumed[0]["state"], unbroken["state"], 1e-6)
    assert sum(len(result["reads"]) for result in resumed) == 10 + 21


def rank_of_long_run(environment, folder):
    become_rank(environment, folder.parent)
    run(Run(output_dir=folder, steps=150, checkpoint_every=1, keep_checkpoints=2, log_every=1, eval_every=50, width=64))


def start_long_run(folder):
    port = free_port()
    ranks = [CONTEXT.Process(target=rank_of_long_run, args=(rank_environment(n, 2, port), folder)) for n in range(2)]
    for process in ranks:
        process.start()
    return ranks


def end(ranks, seconds=0):
    for process in ranks:
        process.join(seconds)
    for process in ranks:
        if process.is_alive():
            kill_tree(process.pid)
        process.join()
    return [process.exitcode for process in ranks]


def wait_for(condition, ranks):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline and all(process.is_alive() for process in ranks)
        time.sleep(0.0005)


@pytest.mark.parametrize("kills", [6, pytest.param(20, marks=pytest.mark.long)])
def test_kills_at_random_moments_lose_nothing(tmp_path, kills):
    assert end(start_long_run(tmp_path / "unbroken"), 120) == [0, 0]
    folder, chance, caught_writing = tmp_path / "run", random.Random(0), 0

    def is_writing():
        return any((folder / "checkpoints").glob(".writing-*"))

    for kill in range(kills):
        reached, ranks = max(saved_steps(folder), default=0), start_long_run(folder)
        try:
            if kill % 5:
                wait_for(lambda: max(saved_steps(folder), default=0) > reached, ranks)  # noqa: B023
            time.sleep(chance.uniform(0, 0.03 if kill % 5 else 0.3))
            if kill % 2:
                wait_for(is_writing, ranks)
        finally:
            ranks[0].kill()
            end(ranks)
        caught_writing += is_writing()
    assert caught_writing
    assert end(start_long_run(folder), 120) == [0, 0]
    assert_close(*(load_file(path / "model.safetensors") for path in (folder, tmp_path / "unbroken")), 0)
    assert [line["step"] for line in log_of(folder)] == list(range(1, 151))
    assert sorted(path.name for path in (folder / "checkpoints").iterdir()) == ["step-00000149", "step-00000150"]
