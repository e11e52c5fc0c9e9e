"""Averaged weights, tracked objects, hooks and a limit on the time."""

import copy
import time

import pytest
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader
from torchmetrics import MeanSquaredError

from safedist import TrainerConfig
from tests.run_folder import saved_steps
from tests.training.cases import Case, CaseTrainer, assert_close, collected_warnings, error_of, rows


class Centre:
    def __init__(self):
        self.calls = 0

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def distil(model, teacher, centre, batch):
    centre.calls += 1
    return F.mse_loss(model(batch[0]), batch[1] + teacher(batch[1]).detach() / centre.calls)


def follow(teacher, model):
    for own, taught in zip(teacher.parameters(), model.parameters(), strict=True):
        own.data.lerp_(taught.data, 0.2)


class Distilled(Case):
    steps, samples = 7, 23

    def model(self):
        return nn.Sequential(nn.Linear(4, 5, bias=False), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 4))

    def expected(self):
        model, batches = self.build_model(), list(self.loader())
        teacher, centre, optimizer = copy.deepcopy(model), Centre(), self.optimizer(model)
        average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.7), use_buffers=True)
        scheduler = self.scheduler(optimizer)
        for step in range(self.steps):
            optimizer.zero_grad()
            distil(model, teacher, centre, batches[step % len(batches)]).backward()
            optimizer.step()
            scheduler.step()
            average.update_parameters(model)
            follow(teacher, model)
        return model, teacher, average.module


def distilled(**settings):
    case, centre = Distilled(ema_decay=0.7, **settings), Centre()
    teacher = case.build_model()

    class Trainer(CaseTrainer):
        def compute_loss(self, batch):
            return distil(self.model, teacher, centre, batch)

        def eval_step(self, batch):
            assert not teacher.training
            self.metrics["error"].update(self.model(batch[0]), batch[1])

    with collected_warnings() as messages:
        trainer = case.trainer(
            Trainer, val_loader=DataLoader(rows(5, seed=1), 3), metrics={"error": MeanSquaredError()}
        )
        teacher[0].weight.data += trainer.rank
        trainer.track(teacher=teacher, centre=centre)
        trainer.after_step(lambda: follow(teacher, trainer.model))
        scores = trainer.fit("auto")
    return [module.state_dict() for module in (trainer.model, teacher, trainer.ema_model)], scores, messages


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_an_average_and_a_teacher_equal_plain_pytorch_and_survive_a_stop(pools, tmp_path, world_size):
    ranks, expected, (x, y, _) = pools[world_size], Distilled().expected(), rows(5, seed=1).tensors
    states, scores, messages = ranks.run(distilled, output_dir=tmp_path / "unbroken")[-1]
    for state, module in zip(states, expected, strict=True):
        assert_close(state, module.state_dict())
    errors = [F.mse_loss(module.eval()(x), y).item() for module in expected]
    assert (scores, messages) == (pytest.approx({"error": errors[0], "ema/error": errors[2]}, rel=1e-6), [])
    assert_close(load_file(tmp_path / "unbroken/model_ema.safetensors"), expected[2].state_dict())
    ranks.run(distilled, output_dir=tmp_path / "run", steps=3)
    for resumed, state in zip(ranks.run(distilled, output_dir=tmp_path / "run")[-1][0], states, strict=True):
        assert_close(resumed, state, 0)


def track_a_list(case):
    case.trainer().track(losses=[])


def test_an_object_without_a_state_is_named(pools):
    assert "track was given losses, a list, which lacks state_dict" in error_of(pools[2], Case(), track_a_list)


class Scored(CaseTrainer):
    def eval_step(self, batch):
        self.metrics["error"].update(self.model(batch[0]), batch[1])


def events_of(folder, steps, stop_in=None):
    case, events = Case(steps=steps, output_dir=folder, eval_every=3, checkpoint_every=4), []
    trainer = case.trainer(Scored, val_loader=case.loader(), metrics={"error": MeanSquaredError()})

    def note(event, *scores):
        events.append((event, trainer.step, *map(list, scores)))
        assert trainer.step not in saved_steps(folder)
        if event == stop_in and trainer.rank == 1:
            trainer.stop()

    for event in ("step", "epoch", "evaluation"):
        function = lambda *scores, event=event: note(event, *scores)  # noqa: E731
        assert getattr(trainer, f"after_{event}")(function) is function
    trainer.fit("auto")
    return events


def test_hooks_run_once_for_each_event_and_before_its_checkpoint(pools, tmp_path):
    steps = [("step", step) for step in range(7)]
    first = [*steps[1:4], ("evaluation", 3, ["error"]), steps[4], ("epoch", 4), ("evaluation", 4, ["error"])]
    assert pools[2].run(events_of, tmp_path, 6, "epoch") == [first] * 2
    assert pools[2].run(events_of, tmp_path, 6) == [[*steps[5:], ("evaluation", 6, ["error"])]] * 2


def fit_against_the_clock(folder):
    trainer = Case(steps=None, max_time="0.4s", output_dir=folder).trainer()
    trainer.after_step(lambda: time.sleep(0.05 * trainer.rank))
    trainer.fit("auto")
    return trainer.step, trainer.model.state_dict()


def test_max_time_ends_each_fit_on_one_step_with_a_checkpoint(pools, tmp_path):
    earlier = 0
    for _ in range(2):
        (step, state), (other, _) = pools[2].run(fit_against_the_clock, tmp_path)
        assert earlier < step == other == saved_steps(tmp_path)[-1]
        assert_close(state, Case(steps=step).expected())
        earlier = step


@pytest.mark.parametrize(
    "text, seconds",
    [("3h50m", 13800), ("1d 2 hours", 93600), ("90", 90), ("1.5h", 5400), ("03:50:00", 13800), ("1-00:00:30", 86430)],
)
def test_max_time_as_people_write_it(text, seconds):
    assert TrainerConfig(max_time=text).max_time == seconds
