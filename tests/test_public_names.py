"""What programs may depend on. A release may add to it, and never takes away."""

import ast
import dataclasses
import inspect
import subprocess
import sys
from pathlib import Path

import safedist
from safedist import Mean, SafeTrainer, TrainerConfig

PACKAGE = Path(safedist.__file__).parent


def arguments(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]
    return str(inspect.Signature(bare))


def test_the_exported_names():
    assert {name: arguments(getattr(safedist, name)) for name in safedist.__all__ if name[0].islower()} == {
        "all_gather": "(x)",
        "all_sum": "(x)",
        "export": "(trainer, path)",
        "load": "(run, *, checkpoint=None, ema=False, device='auto', trust=False)",
        "process_group": "(ranks)",
    }
    assert [name for name in safedist.__all__ if name[0].isupper()] == [
        "Mean",
        "SafeTrainer",
        "SafedistError",
        "TrainerConfig",
    ]
    assert arguments(Mean) == "(total, count)"


def test_the_trainers_methods_and_properties():
    public = {name: value for name, value in vars(SafeTrainer).items() if not name.startswith("_")}
    assert {name: arguments(value) for name, value in public.items() if callable(value)} == {
        "compute_loss": "(batch)",
        "eval_step": "(batch)",
        "predict": "(inputs, out)",
        "train_step": "(batches)",
        "state_dict": "()",
        "load_state_dict": "(state)",
        "fit": "(resume=None)",
        "evaluate": "(loader=None)",
        "collect": "(function, loader)",
        "load_weights": "(source)",
        "track": "(**objects)",
        **dict.fromkeys(["after_step", "after_epoch", "after_evaluation"], "(function)"),
        "optimize": "(loss_fn, batches, *, optimizer=None, combine=None, closure=None)",
        "check": "()",
        "log": "(name, value)",
        "stop": "()",
    }
    read_only = {name for name, value in public.items() if isinstance(value, property) and value.fset is None}
    assert read_only == {"model", "optimizers", "metrics", "config", "device", "rank", "world_size", "epoch", "step"}
    expected = (
        "(model, optimizer=None, train_loader=None, config=None, *, scheduler=None, val_loader=None, metrics=None)"
    )
    assert arguments(SafeTrainer) == expected


def test_the_settings_and_their_defaults():
    unset = "max_steps max_epochs output_dir init_from max_grad_norm eval_every checkpoint_every monitor patience"
    assert {field.name: field.default for field in dataclasses.fields(TrainerConfig)} == {
        **dict.fromkeys(unset.split()),
        "seed": 0,
        "device": "auto",
        "precision": "fp32",
        "accumulation_steps": 1,
        "scheduler_interval": "step",
        "keep_checkpoints": 3,
        "monitor_mode": None,
        "log_every": 20,
        "trackers": (),
        "batch_norm": "sync",
        "unused_parameters": "warn",
        "max_skipped_steps": 25,
        "timeout_seconds": 600,
        "compile": False,
        "ema_decay": None,
        "max_time": None,
        "micro_batch_size": None,
        "recompute": (),
        "shard": "none",
        "shard_blocks": (),
        "split_check": "cure",
        "resume_settings": None,
        "whole_batch": False,
        "deterministic": False,
        "profile": None,
    }


def test_the_core_loads_no_task():
    program = "import sys, safedist; print(*sys.modules); safedist.SafeTrainer; print(*sys.modules)"
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    at_first, with_trainer = (set(line.split()) for line in output.splitlines())
    assert not {"torch", "torchvision"} & at_first
    assert not {"timm", "safedist.tasks"} & with_trainer


def test_tasks_use_only_the_public_interface():
    trees = [ast.parse(path.read_text()) for path in (PACKAGE / "tasks").rglob("*.py")]
    imported = {node.module for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    assert "safedist" in imported
    assert not [module for module in imported if module.startswith("safedist._")]
