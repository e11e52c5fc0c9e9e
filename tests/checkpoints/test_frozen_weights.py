"""Frozen weights are written once for a run, and every checkpoint still gives the whole model."""

import shutil

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

from tests.training.cases import Case, assert_close, error_of

WIDTH = 128
BODY_BYTES = WIDTH * WIDTH * 8


class FineTuned(Case):
    steps, event, how = 6, None, "requires_grad"

    def __init__(self, **settings):
        super().__init__(**{"checkpoint_every": 1, "keep_checkpoints": 2, **settings})

    def model(self):
        model = nn.Sequential(nn.Linear(4, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 4))
        model[1].requires_grad_(self.how != "requires_grad")
        return model

    def optimizer(self, model):
        return super().optimizer(model[3] if self.how == "left out" else model)

    def before_step(self, model, step):
        if step == 2 and self.event in ("thawed", "frozen"):
            model[1].requires_grad_(self.event == "thawed")
        if (step == 2 and self.event == "edited") or self.event == "teacher":
            model[1].weight.detach().copy_(0.9 * model[1].weight.detach())
        if step == 2 and self.event == "negated":
            model[1].weight.detach().copy_(-model[1].weight.detach())


def resume(case, source="auto"):
    trainer = case.trainer()
    trainer.fit(source)
    return trainer.model.state_dict()


def initial_weights(case):
    return case.trainer().model.state_dict()


def frozen_files(run):
    return list(run.glob("checkpoints/frozen-*"))


def sharded(shard):
    return {"shard": shard, "shard_blocks": ["0", "1", "3"] * (shard == "model")}


SHARDS = pytest.mark.parametrize("shard", ["none", "optimizer", "model"])


@SHARDS
@pytest.mark.parametrize("how", ["requires_grad", "left out"])
def test_they_are_written_once_also_across_a_resume(pools, tmp_path, how, shard):
    settings = {"output_dir": tmp_path, "keep_checkpoints": 6, "how": how, **sharded(shard)}
    pools[2].run(resume, FineTuned(steps=3, **settings))
    (file,) = frozen_files(tmp_path)
    assert_close(pools[2].run(resume, FineTuned(**settings))[1], expected := FineTuned(how=how).expected())
    assert frozen_files(tmp_path) == [file]
    sizes = {path.stat().st_ino: path.stat().st_size for path in tmp_path.rglob("*.safetensors")}
    assert sum(sizes.values()) < (2 if shard == "none" else 2.5) * BODY_BYTES
    assert_close(load_file(tmp_path / "model.safetensors"), expected)
    trained = ("3.",) if how == "left out" else ("0.", "3.")
    assert_close(load_file(tmp_path / "trained.safetensors"), {k: v for k, v in expected.items() if k[:2] in trained})
    (tmp_path / "model.safetensors").unlink()
    (saved,) = pools[1].run(initial_weights, FineTuned(init_from=tmp_path / "checkpoints/step-00000002"))
    assert_close(saved, FineTuned(steps=2, how=how).expected())


@SHARDS
def test_the_average_of_frozen_weights_is_not_stored_again(pools, tmp_path, shard):
    for name, steps in (("unbroken", 6), ("run", 3), ("run", 6)):
        pools[2].run(resume, FineTuned(output_dir=tmp_path / name, steps=steps, ema_decay=0.5, **sharded(shard)))
    assert sum(path.stat().st_size for path in tmp_path.glob("run/checkpoints/step-00000006/*")) < BODY_BYTES
    assert_close(*(load_file(tmp_path / name / "model_ema.safetensors") for name in ("run", "unbroken")), 0)


@pytest.mark.parametrize("shard, ranks", [("none", 1), ("optimizer", 2), ("model", 3)])
@pytest.mark.parametrize(
    "event, files_left", [("thawed", 0), ("edited", 1), ("negated", 1), ("teacher", 0), ("frozen", 1)]
)
def test_every_checkpoint_has_the_weights_of_its_step(pools, tmp_path, event, files_left, shard, ranks):
    settings = {"event": event, "how": "later" if event == "frozen" else "requires_grad"}
    pools[ranks].run(resume, FineTuned(output_dir=tmp_path, steps=5, keep_checkpoints=5, **settings, **sharded(shard)))
    for step in range(1, 6):
        (saved,) = pools[1].run(initial_weights, FineTuned(init_from=tmp_path / f"checkpoints/step-{step:08d}"))
        assert_close(saved, FineTuned(steps=step, **settings).expected())
    (resumed,) = pools[1].run(resume, FineTuned(output_dir=tmp_path, steps=8, **settings))
    assert_close(resumed, FineTuned(steps=8, **settings).expected())
    assert len(frozen_files(tmp_path)) == files_left


def test_pruning_spares_the_file_of_a_checkpoint_that_was_set_aside(pools, tmp_path):
    pools[1].run(resume, FineTuned(output_dir=tmp_path, event="edited", keep_checkpoints=6))
    pools[1].run(resume, FineTuned(output_dir=tmp_path), tmp_path / "checkpoints/step-00000001")
    (aside,) = tmp_path.glob("checkpoints/set-aside/step-00000006-*")
    assert_close(pools[1].run(initial_weights, FineTuned(init_from=aside))[0], FineTuned(event="edited").expected())


def test_a_copied_checkpoint_says_what_it_lacks(pools, tmp_path):
    pools[1].run(resume, FineTuned(output_dir=tmp_path / "run", steps=3))
    copy = shutil.copytree(tmp_path / "run/checkpoints/step-00000003", tmp_path / "copy")
    (file,) = frozen_files(tmp_path / "run")
    assert f"lacks its frozen weights, {file.name}" in error_of(pools[1], FineTuned(init_from=copy))
    shutil.copy(file, copy)
    shutil.rmtree(tmp_path / "run")
    assert_close(pools[1].run(resume, FineTuned(output_dir=tmp_path / "next"), copy)[0], FineTuned().expected())


def test_a_damaged_file_is_named(pools, tmp_path):
    pools[1].run(resume, FineTuned(output_dir=tmp_path, steps=2))
    (file,) = frozen_files(tmp_path)
    file.write_bytes(file.read_bytes()[:-8] + bytes(8))
    assert f"{file.name}, are truncated or changed" in error_of(pools[1], FineTuned(output_dir=tmp_path), resume)


class Tidied(FineTuned):
    def before_step(self, model, step):
        if step == 4 and dist.get_rank() == 0:
            (file,) = frozen_files(self.settings["output_dir"])
            file.unlink()


@SHARDS
def test_a_file_that_is_deleted_under_the_run_is_written_again(pools, tmp_path, shard):
    pools[2].run(resume, Tidied(output_dir=tmp_path, **sharded(shard)))
    (saved,) = pools[1].run(initial_weights, FineTuned(init_from=tmp_path / "checkpoints/step-00000006"))
    assert_close(saved, FineTuned().expected())


class BiasFrozen(FineTuned):
    def model(self):
        model = super().model().requires_grad_()
        model[1].register_buffer("table", torch.zeros(WIDTH))
        model[1].bias.requires_grad_(False)
        return model


def test_with_little_frozen_a_checkpoint_is_whole_by_itself(pools, tmp_path):
    pools[1].run(resume, BiasFrozen(output_dir=tmp_path, steps=2))
    assert_close(load_file(tmp_path / "checkpoints/step-00000002/model.safetensors"), BiasFrozen(steps=2).expected())
    assert not frozen_files(tmp_path)
