"""A run that is resumed by a program with other settings."""

import shutil
import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from tests.checkpoints.runs import Run, run
from tests.run_folder import saved_steps
from tests.training.cases import Case, CaseTrainer, assert_close, caught_error, collected_warnings, error_of

STOP, SECOND_STOP, END = 4, 6, 8


class Program(Case):
    steps, kind, schedule, lr, decay, length, extra = END, "SGD", None, 0.05, 0.01, 8, ()

    def optimizer(self, model):
        groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": self.lr / 2}]
        extra = ({"momentum": 0.9} if self.kind == "SGD" else {}) | dict(self.extra)
        return getattr(torch.optim, self.kind)(groups, lr=self.lr, weight_decay=self.decay, **extra)

    def scheduler(self, optimizer):
        length = self.length
        match self.schedule:
            case "cosine":
                return lr_scheduler.CosineAnnealingLR(optimizer, length)
            case "one cycle":
                return lr_scheduler.OneCycleLR(optimizer, [self.lr, self.lr / 2], total_steps=length)
            case "sequential" | "three phases":
                phases = [
                    lr_scheduler.LinearLR(optimizer, 0.1, 1, 2),
                    lr_scheduler.CosineAnnealingLR(optimizer, length),
                ]
                phases += [lr_scheduler.ConstantLR(optimizer) for _ in range(self.schedule == "three phases")]
                return lr_scheduler.SequentialLR(optimizer, phases, [2, 6][: len(phases) - 1])
            case "lambda":
                return lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / length)
            case "milestones":
                return lr_scheduler.MultiStepLR(optimizer, [length // 4, length // 2], 0.5)
            case "plateau":
                return lr_scheduler.ReduceLROnPlateau(optimizer, "max", factor=4 / length, patience=0)
        return None


class NeverBetter(CaseTrainer):
    def evaluate(self):
        return {"score": 1.0}


def resume(case):
    arguments = {"kind": NeverBetter, "val_loader": case.loader()} if "monitor" in case.settings else {}
    with collected_warnings() as messages:
        trainer = case.trainer(**arguments)
        trainer.fit("auto")
    return trainer.model.state_dict(), messages


def plain_loop(first, second):
    """From STOP on, the second program's optimizer and schedule run on the first one's weights and momentum."""
    model, batches = first.build_model(), list(DataLoader(first.dataset(), first.batch_size))
    optimizers = [program.optimizer(model) for program in (first, second)]
    schedulers = list(filter(None, map(Program.scheduler, (first, second), optimizers)))
    for step in range(END):
        if step == STOP:
            for parameter, state in optimizers[0].state.items():
                unseen = ("max_exp_avg_sq", "momentum_buffer", "grad_avg") if second.extra else ()
                optimizers[1].state[parameter] = {key: torch.zeros_like(parameter) for key in unseen} | state
        model.zero_grad()
        first.loss(model, batches[step % len(batches)], step).backward()
        optimizers[step >= STOP].step()
        with warnings.catch_warnings(action="ignore"):
            for scheduler in schedulers:
                scheduler.step()
    return model.state_dict()


def stop_and_resume_twice(ranks, folder, first, change, policy):
    ranks.run(resume, Program(output_dir=folder, steps=STOP, **first))
    changed = {"output_dir": folder, **first, **change}
    _, once = ranks.run(resume, Program(steps=SECOND_STOP, resume_settings=policy, **changed))[0]
    weights, twice = ranks.run(resume, Program(resume_settings=policy if policy == "saved" else None, **changed))[0]
    assert once == twice
    return weights, once


CHANGES = [
    ({}, {"lr": 0.2}, "lr in group 1: the run has 0.025, the program 0.1"),
    ({"kind": "AdamW"}, {"decay": 0.5}, "weight_decay in group 0: the run has 0.01, the program 0.5"),
    ({"schedule": "cosine"}, {"length": 16}, "T_max: the run has 8, the program 16"),
    ({"schedule": "cosine", "kind": "AdamW"}, {"lr": 0.02}, "lr in group 0: the run has 0.05, the program 0.02"),
    ({"schedule": "one cycle"}, {"length": 16}, "total_steps: the run has 8, the program 16"),
    ({"schedule": "one cycle", "kind": "AdamW"}, {"lr": 0.02}, "max_lr in group 0: the run has 0.05, the program 0.02"),
    ({"schedule": "sequential"}, {"length": 16, "lr": 0.1}, "T_max: the run has 8, the program 16"),
    ({"schedule": "lambda", "kind": "AdamW"}, {"lr": 0.02}, "lr in group 0: the run has 0.05, the program 0.02"),
    ({"schedule": "milestones"}, {"length": 12}, "milestones: the run has {2: 1, 4: 1}, the program {3: 1, 6: 1}"),
]


@pytest.mark.parametrize("first, change, words", CHANGES, ids=[str([*a.values(), *b]) for a, b, _ in CHANGES])
def test_saved_keeps_the_runs_settings_and_names_both_values(pools, tmp_path, first, change, words):
    weights, (warning,) = stop_and_resume_twice(pools[1], tmp_path, first, change, "saved")
    assert_close(weights, Program(**first).expected())
    assert words in warning


REFUSED = [
    *CHANGES,
    ({"schedule": "lambda"}, {"length": 16}, "the rate of the LambdaLR: the run has 0.025, the program 0.0375"),
    ({}, {"accumulation": 2}, "accumulation_steps: the run has 1, the program 2"),
    ({"max_grad_norm": 0.1}, {"max_grad_norm": None}, "max_grad_norm: the run has 0.1, the program None"),
    ({}, {"scheduler_interval": "epoch"}, "scheduler_interval: the run has step, the program epoch"),
    ({}, {"batch_norm": "local"}, "batch_norm: the run has sync, the program local"),
    ({"ema_decay": 0.9}, {"ema_decay": 0.5}, "ema_decay: the run has 0.9, the program 0.5"),
    ({"monitor": "score", "monitor_mode": "max"}, {"monitor_mode": "min"}, "monitor_mode: the run has max"),
    ({"monitor": "score", "monitor_mode": "max"}, {"monitor": None}, "monitor: the run has score, the program None"),
]


@pytest.mark.parametrize("first, change, words", REFUSED, ids=[str([*a.values(), *b]) for a, b, _ in REFUSED])
def test_other_settings_are_refused_until_one_side_is_chosen(pools, tmp_path, first, change, words):
    pools[1].run(resume, Program(output_dir=tmp_path, steps=STOP, **first))
    (message,) = pools[1].run(caught_error, Program(output_dir=tmp_path, **first | change), resume)
    assert words in message
    assert "resume_settings='saved'" in message
    assert saved_steps(tmp_path) == [STOP]


def test_what_trains_the_same_model_may_change_freely(pools, tmp_path):
    pools[1].run(resume, Program(output_dir=tmp_path, steps=STOP, schedule="lambda"))
    free = {"micro_batch_size": 2, "log_every": 3, "checkpoint_every": 2, "extra": {"foreach": True}}
    weights, messages = pools[2].run(resume, Program(output_dir=tmp_path, schedule="lambda", **free))[0]
    assert_close(weights, Program(schedule="lambda").expected())
    assert messages == []


@pytest.mark.parametrize("shard", ["none", "model"])
def test_saved_brings_back_the_runs_config(pools, tmp_path, shard):
    first = {"accumulation": 2, "max_grad_norm": 0.1, "ema_decay": 0.5, "schedule": "cosine"}
    pools[1].run(resume, Program(output_dir=tmp_path / "unbroken", **first))
    pools[1].run(resume, Program(output_dir=tmp_path / "run", steps=STOP, **first))
    other = {"schedule": "cosine", "scheduler_interval": "epoch", "shard": shard, "resume_settings": "saved"}
    pools[2].run(resume, Program(output_dir=tmp_path / "run", **other))
    assert_close(load_file(tmp_path / "run/model.safetensors"), Program(**first).expected())
    assert_close(*(load_file(tmp_path / name / "model_ema.safetensors") for name in ("run", "unbroken")))


def test_saved_cannot_bring_back_a_function(pools, tmp_path):
    pools[1].run(resume, Program(output_dir=tmp_path, steps=STOP, schedule="lambda"))
    case = Program(output_dir=tmp_path, schedule="lambda", length=16, resume_settings="saved")
    assert "a checkpoint cannot hold one" in error_of(pools[1], case, resume)


TAKEN = [
    *((first, change) for first, change, _ in CHANGES),
    ({"schedule": "lambda"}, {"length": 16}),
    ({"kind": "AdamW"}, {"extra": {"amsgrad": True, "betas": (0.5, 0.9)}}),
    ({"kind": "RMSprop", "lr": 0.01}, {"extra": {"momentum": 0.5, "centered": True}}),
]


@pytest.mark.parametrize("first, change", TAKEN, ids=[str([*a.values(), *b]) for a, b in TAKEN])
def test_new_takes_the_programs_settings_and_they_become_the_runs(pools, tmp_path, first, change):
    ranks = pools[2 if first.get("schedule") == "sequential" else 1]
    weights, messages = stop_and_resume_twice(ranks, tmp_path, first, change, "new")
    assert_close(weights, plain_loop(Program(**first), Program(**first | change)))
    assert messages == []


class ByTable(Program):
    rates = ()

    def scheduler(self, optimizer):
        return lr_scheduler.LambdaLR(optimizer, lambda step: self.rates[min(step, END - 1)] / self.lr)


@pytest.mark.parametrize(
    "policy, later_rates",
    [("saved", [0.05 / 8, 0.05 / 16, 0.05 / 32, 0.05 / 64]), ("new", [0.4 / 8, 0.4 / 32, 0.4 / 128, 0.4 / 512])],
)
def test_the_cuts_of_a_plateau_carry_over(pools, tmp_path, policy, later_rates):
    first = {"schedule": "plateau", "monitor": "score", "monitor_mode": "max", "eval_every": 1}
    weights, messages = stop_and_resume_twice(pools[1], tmp_path, first, {"lr": 0.4, "length": 16}, policy)
    assert_close(weights, ByTable(rates=[0.05, 0.05, 0.05 / 2, 0.05 / 4, *later_rates]).expected())
    assert ("factor: the run has 0.5, the program 0.25" in "".join(messages)) == (policy == "saved")


def test_a_new_schedule_that_has_already_ended_is_refused(pools, tmp_path):
    pools[1].run(resume, Program(output_dir=tmp_path, schedule="one cycle", steps=6))
    case = Program(output_dir=tmp_path, schedule="one cycle", length=4, resume_settings="new")
    assert "the new schedule ends before the step of the checkpoint" in error_of(pools[1], case, resume)


def test_a_schedule_of_other_phases_is_refused(pools, tmp_path):
    pools[1].run(resume, Program(output_dir=tmp_path, schedule="three phases", steps=1))
    message = error_of(pools[1], Program(output_dir=tmp_path, schedule="sequential"), resume)
    assert "made of 3 schedulers, and the program's of 2" in message


class ManyGroups(Program):
    def model(self):
        return torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(8)))

    def optimizer(self, model):
        return torch.optim.SGD([{"params": [parameter]} for parameter in model.parameters()], self.lr)


def test_many_groups_do_not_crowd_a_setting_out_of_the_refusal(pools, tmp_path):
    pools[1].run(resume, ManyGroups(output_dir=tmp_path, schedule="cosine", steps=1))
    message = error_of(pools[1], ManyGroups(output_dir=tmp_path, schedule="cosine", lr=0.1, length=9), resume)
    assert "and lr in 12 more groups" in message
    assert "T_max: the run has 8, the program 9" in message


class Faster(Run):
    def optimizer(self, model):
        return torch.optim.Adam(model.parameters(), lr=0.03)


class FasterFromStep6(Run):
    def scheduler(self, optimizer):
        return lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step * (3 if step >= 6 else 1))


@pytest.mark.parametrize("policy, unbroken", [("saved", Run), ("new", FasterFromStep6)])
def test_format_1_compares_what_it_has(pools, tmp_path, policy, unbroken):
    folder = shutil.copytree(Path(__file__).parent / "format-1", tmp_path / "run")
    (once,) = pools[1].run(run, Faster(output_dir=folder, dropout=0, steps=8, resume_settings=policy))
    (twice,) = pools[1].run(run, Faster(output_dir=folder, dropout=0, resume_settings="saved"))
    assert_close(twice["state"], pools[1].run(run, unbroken(dropout=0), None)[0]["state"], 1e-6)
    for result in (once, twice):
        assert ("the run has 0.01, the program 0.03" in "".join(result["warnings"])) == (policy == "saved")
