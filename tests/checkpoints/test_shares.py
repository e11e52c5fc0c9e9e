"""The checkpoints of a run with `shard`."""

import os
import shutil
import signal
import threading
from contextlib import chdir
from unittest import mock

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from schedulefree import AdamWScheduleFree

from safedist._checkpoint import shares, tensor_files
from tests.checkpoints.runs import DiskFillsUp, Run, run, run_on_a_full_disk
from tests.ranks import Ranks, own_rank
from tests.run_folder import saved_steps
from tests.training.blocks import SHARDS, Stacked
from tests.training.cases import assert_close, collected_warnings, error_of

SETTINGS = ["none", *SHARDS]


def resume(case):
    with collected_warnings() as messages:
        trainer = case.trainer()
        trainer.fit("auto")
    return messages


def final_weights(folder, name="model"):
    return load_file(folder / f"{name}.safetensors")


def killed_while_writing(case, step):
    """Every share is on the disk, and the checkpoint has no name yet."""
    rename = os.rename

    def dying(source, target):
        if str(target).endswith(f"step-{step:08d}"):
            os.kill(os.getpid(), signal.SIGKILL)
        rename(source, target)

    os.rename = dying
    resume(case)


@pytest.fixture(scope="module")
def unbroken(pools, tmp_path_factory):
    pools[1].run(resume, Stacked(output_dir=(folder := tmp_path_factory.mktemp("unbroken")), ema_decay=0.5))
    return folder


@pytest.mark.parametrize("first", SETTINGS)
def test_a_killed_run_resumes_under_each_other_setting_on_other_ranks(pools, tmp_path, unbroken, first):
    killed, ranks = tmp_path / "killed", Ranks(2 + (first == "model"))
    with pytest.raises((EOFError, ConnectionError, AssertionError)):
        ranks.run(killed_while_writing, Stacked(output_dir=killed, shard=first, ema_decay=0.5, checkpoint_every=1), 3)
    assert saved_steps(killed) == [1, 2]
    assert any((killed / "checkpoints").glob(".writing-*"))
    for second in sorted({*SETTINGS} - {first}):
        folder = shutil.copytree(killed, tmp_path / second)
        size = 2 if first == "model" else 3
        assert pools[size].run(resume, Stacked(output_dir=folder, shard=second, ema_decay=0.5))[0] == []
        assert_close(final_weights(folder), Stacked().expected())
        assert_close(final_weights(folder, "model_ema"), final_weights(unbroken, "model_ema"))
    Stacked().build_model().load_state_dict(final_weights(folder))


class ScheduleFree(Run):
    def optimizer(self, model):
        return AdamWScheduleFree(model.parameters(), lr=0.01)

    def scheduler(self, optimizer):
        return None


@pytest.mark.parametrize("kind", [Run, ScheduleFree])
@pytest.mark.parametrize("shard", SHARDS)
def test_a_resumed_run_has_the_same_bytes(pools, tmp_path, shard, kind):
    settings = {"shard": shard, "checkpoint_every": 2, "steps": 5}
    expected = pools[3].run(run, kind(output_dir=tmp_path / "unbroken", **settings))[0]
    pools[3].run(run, kind(output_dir=tmp_path / "run", crash_at=3, **settings))
    resumed = pools[3].run(run, kind(output_dir=tmp_path / "run", **settings))[0]
    assert_close(resumed["state"], expected["state"], 0)
    assert resumed["scores"] == expected["scores"]


@pytest.fixture(scope="module", params=SHARDS)
def finished(request, pools, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    pools[3].run(resume, Stacked(output_dir=folder, shard=request.param, steps=2, checkpoint_every=1))
    return folder, request.param


def test_each_rank_writes_a_share_and_nothing_runs_on_loading(finished):
    folder, sizes = finished[0] / "checkpoints/step-00000002", {}
    for path in folder.glob("shard-*"):
        with safe_open(path, "pt") as file:
            moments = [file.get_tensor(key).numel() for key in file.keys() if key.endswith("exp_avg")]  # noqa: SIM118
        sizes[path.name[:11]] = sum(moments)
    assert len(sizes) == 3
    assert 0 < min(sizes.values()) <= max(sizes.values()) < 0.6 * sum(sizes.values())
    assert {path.name for path in folder.iterdir() if path.suffix != ".safetensors"} == {"manifest.json", "state.pt"}
    assert torch.load(folder / "state.pt", weights_only=True)["progress"]["step"] == 2


def loaded(case, source):
    trainer = case.trainer()
    trainer.check()
    trainer.load_weights(source)
    return trainer.model.state_dict()


def test_the_weights_of_a_checkpoint_load_anywhere(pools, finished):
    source, expected = finished[0] / "checkpoints/step-00000001", Stacked(steps=1).expected()
    assert_close(pools[1].run(loaded, Stacked(), source)[0], expected)
    assert_close(pools[2].run(loaded, Stacked(shard="model"), source)[1], expected)
    assert_close(Stacked(init_from=source).trainer().model.state_dict(), expected)


def test_a_lost_share_falls_back_to_the_checkpoint_before(pools, tmp_path, finished):
    folder = shutil.copytree(finished[0], tmp_path / "run")
    next((folder / "checkpoints/step-00000002").glob("shard-00003-*")).unlink()
    (warning,) = pools[2].run(resume, Stacked(output_dir=folder, shard=finished[1]))[0]
    assert "shard-00003" in warning
    assert_close(final_weights(folder), Stacked().expected())


def test_a_full_disk_costs_a_checkpoint_and_not_the_run(pools, tmp_path):
    # A write may last into the next step, but not into the one after that.
    case = DiskFillsUp(output_dir=tmp_path, checkpoint_every=1, full_steps=(1, 2), steps=5, shard="model")
    warnings = pools[2].run(run_on_a_full_disk, case)[0]["warnings"]
    assert any("the checkpoint of step 2 could not be written" in warning for warning in warnings)
    assert saved_steps(tmp_path)[-2:] == [4, 5] and 2 not in saved_steps(tmp_path)
    assert not any((tmp_path / "checkpoints").glob(".writing-*"))


def steps_taken_while_writing(case):
    """The disk takes no share before the last step has been taken."""
    trainer, has_ended, waits = case.trainer(), threading.Event(), []
    trainer.after_step(lambda: trainer.step == case.steps and has_ended.set())
    write = shares.StagedShares.write

    def slowly(*arguments):
        waits.append(has_ended.wait(20))
        return write(*arguments)

    with mock.patch.object(shares.StagedShares, "write", slowly):
        trainer.fit()
    return waits


@pytest.mark.parametrize("shard", SHARDS)
def test_training_goes_on_while_the_shares_are_written(pools, tmp_path, shard):
    case = Stacked(output_dir=tmp_path, shard=shard, steps=3, checkpoint_every=2)
    assert pools[2].run(steps_taken_while_writing, case) == [[True, True]] * 2
    saved = Stacked(init_from=tmp_path / "checkpoints/step-00000002").trainer().model.state_dict()
    assert_close(saved, Stacked(steps=2).expected())


class OnMeta(Stacked):
    def build_model(self):
        with torch.device("meta"):
            return super().build_model()


@pytest.mark.parametrize(("ranks", "shard"), [(1, "none"), (2, "optimizer"), (3, "model")])
def test_a_model_on_the_meta_device_starts_from_init_from(pools, tmp_path, ranks, shard):
    start = {name: value.clone() for name, value in Stacked(norm=True).build_model().state_dict().items()}
    save_file(start, file := tmp_path / "start.safetensors")
    settings = {"norm": True, "samples": 23, "shard": shard, "ema_decay": 0.5, "output_dir": tmp_path / "run"}
    pools[ranks].run(resume, OnMeta(init_from=file, steps=2, **settings))
    file.unlink()
    pools[ranks].run(resume, OnMeta(init_from=file, **settings))
    assert_close(final_weights(tmp_path / "run"), Stacked(norm=True, samples=23).expected())


def test_a_meta_tensor_that_init_from_lacks_is_named(pools, tmp_path):
    start = {name: value.clone() for name, value in Stacked().build_model().state_dict().items()}
    del start["blocks.1.gate.bias"]
    save_file(start, file := tmp_path / "start.safetensors")
    assert "has no values for blocks.1.gate.bias" in error_of(pools[2], OnMeta(init_from=file, shard="model"))
    assert "Set init_from" in error_of(pools[2], OnMeta(shard="model"))


def resume_in_own_folder(case):
    (own := case.settings["output_dir"] / str(own_rank())).mkdir()
    case.settings["output_dir"] = "run"
    with chdir(own):
        resume(case)


def test_a_folder_that_the_ranks_do_not_share_is_refused_before_the_first_step(pools, tmp_path):
    message = error_of(pools[2], Stacked(output_dir=tmp_path, shard="optimizer"), resume_in_own_folder)
    assert "rank 1 cannot see that of rank 0" in message


def test_streamed_weights_are_plain_safetensors(tmp_path):
    kinds = [torch.bool, torch.bfloat16, torch.int64, torch.float32, torch.complex64, torch.complex128]
    weights = {str(kind): torch.arange(6).view(2, 3).T.to(kind) for kind in kinds}
    weights = tensor_files.in_file_order(weights | {"scalar": torch.tensor(0.5), "empty": torch.zeros(0, 2)})
    tensor_files.stream_weights(weights, iter(weights.values()), tmp_path / "model.safetensors")
    torch.testing.assert_close(tensor_files.load_tensors(tmp_path / "model.safetensors"), weights, rtol=0, atol=0)
