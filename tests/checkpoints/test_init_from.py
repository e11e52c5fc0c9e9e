"""A new run takes the right weights for the right places, or is refused."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from safedist import SafedistError
from tests.training.cases import Case, assert_close, caught_error, collected_warnings, error_of


def resume(case):
    trainer = case.trainer()
    trainer.fit("auto")
    return trainer.model.state_dict()


def initial(case):
    with collected_warnings() as messages:
        return case.trainer().model.state_dict(), messages


class Named(Case):
    steps, names, anchors = 2, ("ant", "bee", "cow", "doe"), 1

    def model(self):
        model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, len(self.names) * self.anchors))
        model.class_names, model.class_rows = self.names, ["2.weight", "2.bias"]
        return model

    def loss(self, model, batch, step):
        return model(batch[0]).square().mean()


@pytest.mark.parametrize("source", [".", "model.safetensors", "checkpoints/step-00000002/model.safetensors"])
@pytest.mark.parametrize("anchors", [1, 2])
def test_classes_are_matched_by_name(pools, tmp_path, source, anchors):
    pools[1].run(resume, Named(output_dir=tmp_path, anchors=anchors))
    case = Named(init_from=tmp_path / source, names=("doe", "elk", "ant"), anchors=anchors)
    (state, messages), old, fresh = (
        pools[2].run(initial, case)[1],
        Named(anchors=anchors).expected(),
        case.build_model(),
    )
    for key in ("2.weight", "2.bias"):
        own = fresh.state_dict()[key]
        rows = [row for n in range(anchors) for row in (old[key][4 * n + 3], own[3 * n + 1], old[key][4 * n])]
        old[key] = torch.stack(rows)
    assert_close(state, old)
    assert messages == []


class Adjacent(Named):
    anchors = 2

    def model(self):
        model = super().model()
        model.class_rows, model.adjacent_class_rows = ["2.bias"], ["2.weight"]
        return model


def test_a_class_may_have_adjacent_rows(pools, tmp_path):
    pools[1].run(resume, Adjacent(output_dir=tmp_path))
    ((state, _),) = pools[1].run(initial, Adjacent(init_from=tmp_path, names=("doe", "ant")))
    torch.testing.assert_close(state["2.weight"], Adjacent().expected()["2.weight"][[6, 7, 0, 1]])


def test_a_resume_with_classes_in_another_order_is_refused(pools, tmp_path):
    pools[1].run(resume, Named(output_dir=tmp_path))
    case = Named(output_dir=tmp_path, names=("ant", "cow", "bee", "doe"))
    assert "class 1 is 'bee' there, and 'cow' here" in error_of(pools[1], case, resume)


class Wrapper(nn.Module):
    """Its keys are those of a module that torch.compile has wrapped."""

    def __init__(self, module):
        super().__init__()
        self._orig_mod = module


class Wrapped(Case):
    def model(self):
        first, *others = super().model()
        return nn.Sequential(Wrapper(first), *others)


@pytest.mark.parametrize("kind", [Case, Wrapped])
@pytest.mark.parametrize("key", ["{}.{}", "_orig_mod.{}.{}", "{}._orig_mod.{}", "module._orig_mod.{}.{}"])
def test_the_prefixes_of_wrappers_do_not_count(pools, tmp_path, kind, key):
    trained = Case().expected()
    torch.save({key.format(*name.split(".")): value for name, value in trained.items()}, tmp_path / "weights.pt")
    ((state, messages),) = pools[1].run(initial, kind(init_from=tmp_path / "weights.pt"))
    assert_close(dict(zip(trained, state.values(), strict=True)), trained)
    assert messages == []


def test_one_key_that_fits_by_chance_is_refused_and_a_backbone_is_not(pools, tmp_path):
    trained = Case().expected()
    save_file(
        {f"net.{key}" if key != "2.bias" else key: value for key, value in trained.items()},
        tmp_path / "odd.safetensors",
    )
    assert "only 1 of the 4 keys" in error_of(pools[2], Case(init_from=tmp_path / "odd.safetensors"))
    save_file(backbone := {key: trained[key] for key in ("0.weight", "0.bias")}, tmp_path / "part.safetensors")
    ((state, _),) = pools[1].run(initial, Case(init_from=tmp_path / "part.safetensors"))
    assert_close(state, Case().build_model().state_dict() | backbone)


class Dies(Case):
    def before_step(self, model, step):
        if step == 7:
            raise SafedistError("planted")


def test_a_run_gives_its_newest_weights(pools, tmp_path):
    pools[1].run(resume, Case(output_dir=tmp_path, steps=2))
    assert pools[1].run(caught_error, Dies(output_dir=tmp_path, checkpoint_every=3), resume) == ["planted"]
    assert_close(pools[1].run(initial, Case(init_from=tmp_path))[0][0], Case(steps=6).expected())


def test_a_resume_does_not_need_the_weights_that_it_began_with(pools, tmp_path):
    save_file(Case().build_model().state_dict(), start := tmp_path / "start.safetensors")
    settings = {"output_dir": tmp_path / "run", "init_from": start}
    pools[2].run(resume, Case(steps=3, **settings))
    start.unlink()
    assert_close(pools[2].run(resume, Case(**settings))[1], Case().expected())
    assert "there are no weights at" in error_of(pools[2], Case(**settings), check)
    assert "there are no weights at" in error_of(pools[2], Case(init_from=start), initial)


def check(case):
    case.trainer().check()
