"""An error in the user's code, or a second job in the folder, costs no work."""

import errno
import fcntl
import os
import threading

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torchmetrics import MeanSquaredError

from safedist import SafedistError
from safedist._checkpoint import lock
from tests.ranks import own_rank
from tests.training.cases import Case, CaseTrainer, assert_close, error_of


class Scored(CaseTrainer):
    def eval_step(self, batch):
        self.metrics["error"].update(self.model(batch[0]), batch[1])


def fit_with_fault(case, place=None, step=4):
    trainer = case.trainer(Scored, val_loader=case.loader(), metrics={"error": MeanSquaredError()})

    def fail(*_):
        if trainer.step == step:
            raise SafedistError("planted")

    if place == "eval_step":
        trainer.eval_step = fail
    elif place:
        getattr(trainer, place)(fail)
    trainer.fit("auto")
    return trainer.model.state_dict()


def fails(case, *arguments):
    with pytest.raises(SafedistError) as caught:
        fit_with_fault(case, *arguments)
    return str(caught.value)


def weights_in(folder):
    trainer = Case().trainer()
    trainer.load_weights(folder)
    return trainer.model.state_dict()


@pytest.mark.parametrize(
    "place, step, shard",
    [
        ("eval_step", 4, "none"),
        ("eval_step", 8, "model"),
        ("after_evaluation", 8, "none"),
        ("after_epoch", 4, "optimizer"),
        ("after_step", 3, "none"),
    ],
)
def test_the_weights_are_on_the_disk_and_the_mended_program_goes_on(pools, tmp_path, place, step, shard):
    case = Case(output_dir=tmp_path, checkpoint_every=None, shard=shard)
    assert pools[2].run(fails, case, place, step) == ["planted"] * 2
    assert_close(pools[1].run(weights_in, tmp_path)[0], Case(steps=step).expected())
    assert_close(pools[2].run(fit_with_fault, case)[0], Case().expected())
    assert not list(tmp_path.glob("checkpoints/early-*"))


def test_a_monitor_that_only_the_evaluation_shows_to_be_mistyped_costs_nothing(pools, tmp_path):
    assert "Did you mean error?" in pools[1].run(fails, Case(output_dir=tmp_path, steps=4, monitor="dya/error"))[0]
    assert_close(pools[1].run(weights_in, tmp_path)[0], Case(steps=4).expected())


@pytest.mark.parametrize("name", ["model.safetensors", "model_ema.safetensors", "metrics.jsonl"])
def test_a_folder_with_weights_or_a_log_is_not_overwritten(pools, tmp_path, name):
    (tmp_path / name).write_text("precious")
    assert f"holds {name}" in error_of(pools[1], Case(output_dir=tmp_path))
    assert f"holds {name}" in error_of(pools[1], Case(output_dir=tmp_path), fit_with_fault)
    assert (tmp_path / name).read_text() == "precious"


def folder_of(parent):
    return Case(output_dir=parent / str(own_rank())).trainer().config.output_dir


def test_every_rank_has_the_folder_of_rank_0(pools, tmp_path):
    assert pools[2].run(folder_of, tmp_path) == [tmp_path / "0"] * 2


@pytest.fixture(params=["no locks", "locks of one machine"])
def without_locks(request, monkeypatch):
    def refuse(*_):
        if request.param == "no locks":
            raise OSError(errno.ENOLCK, "no locks")

    monkeypatch.setattr(fcntl, "fcntl", refuse)
    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(lock, "_SECONDS_BETWEEN_SIGNS", 0.15)


def test_a_second_job_is_refused_without_the_systems_lock(tmp_path, without_locks, monkeypatch):
    monkeypatch.setattr(lock.socket, "gethostname", lambda: "first")
    with lock.locked(tmp_path):
        monkeypatch.setattr(lock.socket, "gethostname", lambda: "second")
        with (
            pytest.raises(SafedistError, match=rf"another live job \(process {os.getpid()} on first"),
            lock.locked(tmp_path),
        ):
            pass
    with lock.locked(tmp_path):
        assert [thread.name for thread in threading.enumerate()].count("safedist-lock") == 1


def test_a_killed_job_on_another_machine_does_not_keep_the_folder(tmp_path, without_locks, monkeypatch):
    monkeypatch.setattr(lock, "_SECONDS_UNTIL_DEAD", 0.2)
    (tmp_path / ".lock").write_text("process 1 on elsewhere\nlong ago\n")
    with lock.locked(tmp_path):
        assert (tmp_path / ".lock").read_text().startswith(f"process {os.getpid()} on")


ARRAYS = [
    np.arange(60_000, dtype=">f4").reshape(300, 200).T[::2],
    np.array(["ant", "beetle"]),
    np.array([(1, 2.5)], dtype=[("count", "u2"), ("mean", "f8")]),
    np.array(["2020-01-02"], dtype="datetime64[D]"),
    np.array([{"a": 1}, None], dtype=object),
    np.array(1 + 2j),
    np.zeros((0, 3)),
]


class KeepsArrays(CaseTrainer):
    loaded = None

    def state_dict(self):
        return {"arrays": ARRAYS}

    def load_state_dict(self, state):
        self.loaded = state["arrays"]


def loaded_arrays(case):
    case.trainer(KeepsArrays).fit()
    (trainer := case.trainer(KeepsArrays)).fit("auto")
    return trainer.loaded


def test_arrays_are_stored_as_their_bytes(pools, tmp_path):
    for loaded, array in zip(pools[2].run(loaded_arrays, Case(output_dir=tmp_path, steps=1))[0], ARRAYS, strict=True):
        np.testing.assert_array_equal(loaded, array)
        assert loaded.dtype.newbyteorder("=") == array.dtype.newbyteorder("=")
    assert (tmp_path / "checkpoints/step-00000001/state.pt").stat().st_size < 1.5 * ARRAYS[0].nbytes


def kernel_settings():
    return torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark


def settings_around(deterministic):
    trainer, seen = Case(steps=1, deterministic=deterministic).trainer(), []
    trainer.after_step(lambda: seen.append(kernel_settings()))
    with torch.backends.cudnn.flags(benchmark=True):
        trainer.fit()
        trainer.collect(lambda batch: seen.append(kernel_settings()), [(torch.zeros(1),)])
        return seen, kernel_settings(), os.environ.pop("CUBLAS_WORKSPACE_CONFIG", None)


@pytest.mark.parametrize("is_on", [True, False])
def test_deterministic_holds_while_the_trainer_works(pools, is_on):
    ((seen, after, workspace),) = pools[1].run(settings_around, is_on)
    assert (set(seen), after, workspace) == ({(is_on, not is_on)}, (False, True), ":4096:8" if is_on else None)


def mode_of_weights(folder):
    before = os.umask(0o077)
    try:
        Case(output_dir=folder, steps=1).trainer().fit()
    finally:
        os.umask(before)
    return {path.stat().st_mode & 0o777 for path in folder.rglob("*.safetensors")}


def test_weights_follow_the_umask_in_a_folder_that_all_may_write(pools, tmp_path):
    tmp_path.chmod(0o1777)
    assert pools[1].run(mode_of_weights, tmp_path) == [{0o600}]
    assert_close(load_file(tmp_path / "model.safetensors"), Case(steps=1).expected())
