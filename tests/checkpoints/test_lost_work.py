"""Faults around a checkpoint cost neither the weights nor the last sound checkpoint."""

import json
import os
import shutil
import signal
import subprocess
import sys
from collections import deque

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, Subset

from tests.ranks import own_rank
from tests.run_folder import log_of, saved_steps
from tests.training.cases import Case, CaseTrainer, assert_close, caught_error, collected_warnings, error_of, rows


def resume(case):
    with collected_warnings() as messages:
        trainer = case.trainer()
        trainer.fit("auto")
    return trainer.model.state_dict(), messages


class OneRankEdits(Case):
    def before_step(self, model, step):
        if step == 4 and own_rank() == 1:
            model[0].weight.data[0, 0] += 1e-7


def test_ranks_that_disagree_write_no_checkpoint(pools, tmp_path):
    settings = {"output_dir": tmp_path, "checkpoint_every": 2, "keep_checkpoints": 1}
    assert "at step 6: they have drifted apart" in error_of(pools[2], OneRankEdits(**settings))
    assert saved_steps(tmp_path) == [4]
    assert_close(pools[2].run(resume, Case(**settings))[1][0], Case().expected())


class Unsaveable(CaseTrainer):
    def state_dict(self):
        if self.step <= 2:
            return {}
        if self.case.settings["seed"]:
            return {"recent": [lambda: 0] * self.rank}
        return {"recent": [deque([0], maxlen=3)]}


def fit_unsaveable(case):
    case.trainer(Unsaveable).fit()


@pytest.mark.parametrize("seed", [0, 1], ids=["on-every-rank", "on-rank-1"])
def test_state_that_cannot_be_saved_is_named_and_the_weights_are_saved(pools, tmp_path, seed):
    message = error_of(pools[2], Case(output_dir=tmp_path, checkpoint_every=2, seed=seed), fit_unsaveable)
    assert "state_dict()['recent'][0]" in message
    assert saved_steps(tmp_path) == [2]
    assert_close(load_file(tmp_path / "model.safetensors"), Case(steps=4).expected())


class Complex(Case):
    steps = 4

    def build_model(self):
        torch.manual_seed(0)
        model = nn.Linear(4, 4, dtype=torch.complex128)
        model.register_buffer("phase", torch.tensor(0.6 + 0.8j, dtype=torch.complex128))
        return model

    def loss(self, model, batch, step):
        return (model(batch[0] * model.phase) - batch[1]).abs().square().mean()


def test_complex128_weights_are_saved_and_resumed(pools, tmp_path):
    pools[1].run(resume, Complex(output_dir=tmp_path, steps=1))
    pools[1].run(resume, Complex(output_dir=tmp_path, steps=2))
    assert_close(pools[2].run(resume, Complex(output_dir=tmp_path))[1][0], Complex().expected())


class Signalled(CaseTrainer):
    def state_dict(self):
        if self.step == self.case.steps and self.rank == self.world_size - 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return {}


def exit_status(case):
    with pytest.raises(SystemExit) as caught:
        case.trainer(Signalled).fit()
    return caught.value.code


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_signal_during_the_last_checkpoint_ends_the_program(pools, tmp_path, world_size):
    assert pools[world_size].run(exit_status, Case(output_dir=tmp_path, steps=3)) == [128 + 15] * world_size
    assert saved_steps(tmp_path) == [3]
    assert_close(load_file(tmp_path / "model.safetensors"), Case(steps=3).expected())


def is_locked(folder):
    probe = "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'a+'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    result = subprocess.run([sys.executable, "-S", "-c", probe, folder / ".lock"], capture_output=True, timeout=60)
    return b"BlockingIOError" in result.stderr


class BacksUp(Case):
    def before_step(self, model, step):
        folder = self.settings["output_dir"]
        backup = shutil.copytree(folder, folder.with_name("backup"))
        assert (is_locked(folder), is_locked(backup)) == (True, False)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the lock is of another kind than the probe's")
def test_a_job_that_copies_its_folder_keeps_the_lock(pools, tmp_path):
    assert pools[1].run(caught_error, BacksUp(output_dir=tmp_path / "run", steps=1)) == [None]
    assert not is_locked(tmp_path / "run")


@pytest.fixture(scope="module")
def stopped_run(pools, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    pools[1].run(resume, Case(output_dir=folder, steps=4, checkpoint_every=2, log_every=1))
    return folder


@pytest.mark.parametrize(
    "fields",
    [
        {"files": None},
        {"files": {"state.pt": 3}},
        {"step": "4"},
        {"step": 3},
        {"score": "x"},
        {"format": "2"},
        {"format": 1},
        {"frozen": {"../model.safetensors": {}}},
        [],
    ],
    ids=str,
)
def test_a_manifest_with_a_wrong_field_gives_the_checkpoint_before(pools, stopped_run, tmp_path, fields):
    folder = shutil.copytree(stopped_run, tmp_path / "run")
    manifest = folder / "checkpoints/step-00000004/manifest.json"
    manifest.write_text(json.dumps(fields and json.loads(manifest.read_text()) | fields))
    ((weights, (warning,)),) = pools[1].run(resume, Case(output_dir=folder, steps=5))
    assert "step-00000004 is damaged" in warning
    assert "step 2 instead" in warning
    assert_close(weights, Case(steps=5).expected())


WRONG_VALUES = ['"x"', '[{"a": {}}]', "null", "true", "NaN", "1" + "0" * 400]


@pytest.mark.parametrize("value", WRONG_VALUES, ids=lambda value: value[:9])
def test_logs_with_fields_of_the_wrong_type_do_not_stop_a_run(pools, stopped_run, tmp_path, value):
    folder = shutil.copytree(stopped_run, tmp_path / "run")
    first, *_ = (folder / "metrics.jsonl").read_text().splitlines()
    damaged = {
        "metrics.jsonl": first + '\n{"step": ?}\n{"step": 4, "epoch": ?, "loss": ?, "skipped": ?, "val/error": ?}\n',
        "metrics.json": '{"error": ?, "iou/road": ?}',
        "warnings.json": '["an earlier warning", ?]',
        "gradients.json": '{"terms": ?, "rows": [{"module": "a", "parameters": ?, "cells": ?}], "notes": ?}',
    }
    for name, text in damaged.items():
        (folder / name).write_text(text.replace("?", value))
    # With no step left to take, the scores join the damaged line of step 4.
    pools[1].run(score_at_the_end, Case(output_dir=folder, steps=4))
    (folder / "report.html").unlink()
    ((weights, _),) = pools[1].run(resume, Case(output_dir=folder, steps=5))
    assert_close(weights, Case(steps=5).expected())
    assert "an earlier warning" in (folder / "report.html").read_text()
    assert [(line["step"], line.get("val/score")) for line in log_of(folder)] == [(1, None), (4, 0.5), (5, None)]


def score_at_the_end(case):
    class Scored(CaseTrainer):
        def evaluate(self):
            return {"score": 0.5}

    case.trainer(Scored, val_loader=case.loader()).fit("auto")


class CountedIndices:
    reads = 0

    def __len__(self):
        return 5000

    def __getitem__(self, place):
        self.reads += 1
        return range(5000)[place] % 22


class LongSubset(Case):
    def loader(self):
        return DataLoader(Subset(rows(), CountedIndices()), 7)


def indices_read(case):
    trainer = case.trainer()
    trainer.fit()
    return trainer.train_loader.dataset.indices.reads


def test_a_checkpoint_reads_none_of_a_subsets_indices(pools):
    often, once = (pools[1].run(indices_read, LongSubset(steps=4, checkpoint_every=every)) for every in (1, 4))
    assert often == once
