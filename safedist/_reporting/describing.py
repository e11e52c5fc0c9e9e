"""What a run says of itself in run.json: its settings, its data, and what it ran on."""

import math
import os
import platform
import subprocess
from collections.abc import Mapping, Sized
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

from safedist._reporting import run_files
from safedist._reporting.history import recipe_settings
from safedist._runtime import world
from safedist.config import TrainerConfig

_SECONDS_FOR_GIT = 3


def describe_run(config: TrainerConfig, trainer: Any) -> dict[str, Any]:
    """The fields of `RunInfo` that a launch knows at its start."""
    folder = Path(config.output_dir or "")
    # A tracker's options may hold its key.
    own = {name: value for name, value in vars(config).items() if name not in ("trackers", "resume_settings")}
    if recipe := recipe_settings(folder):
        # The recipe has references, where the config has their values.
        settings = recipe | {f"run.{name}": value for name, value in own.items() if not _has_reference(recipe, name)}
    else:
        settings = own | _program_settings(trainer)
    record = run_files.read_data_record(folder) or {}
    return {
        "settings": {name: as_setting(value) for name, value in settings.items()},
        "monitor": config.monitor,
        "monitor_mode": config.monitor_mode,
        "data": {key: record[key] for key in ("layout", "split", "train", "val") if key in record} or _sizes(trainer),
        "machine": _machine(getattr(trainer, "device", torch.device("cpu"))),
    }


def _has_reference(recipe: Mapping[str, Any], name: str) -> bool:
    return "${" in str(recipe.get(f"run.{name}"))


def as_setting(value: Any) -> Any:
    """The value as one of JSON's types."""
    if isinstance(value, Mapping):
        return {str(name): as_setting(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_setting, value))
    is_typed = value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    return value if is_typed else str(value)


def _program_settings(trainer: Any) -> dict[str, Any]:
    if trainer is None:
        return {}
    settings: dict[str, Any] = {"trainer": type(trainer).__name__, "model": type(trainer.model).__name__}
    for name, optimizer in trainer.optimizers.items():
        prefix = "optimizer" if len(trainer.optimizers) == 1 else f"optimizer.{name}"
        # A tensor would have to be fetched from its device.
        defaults = {
            key: value
            for key, value in getattr(optimizer, "defaults", {}).items()
            if isinstance(value, int | float | tuple)
        }
        settings |= {prefix: type(optimizer).__name__} | {f"{prefix}.{key}": value for key, value in defaults.items()}
    return settings | {"batch_size": getattr(trainer.train_loader, "batch_size", None)}


def _sizes(trainer: Any) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for split in ("train", "val"):
        dataset = getattr(getattr(trainer, f"{split}_loader", None), "dataset", None)
        with suppress(TypeError, NotImplementedError, OverflowError, ValueError):
            sizes |= {split: len(dataset)} if isinstance(dataset, Sized) else {}
    return sizes


def _machine(device: torch.device) -> dict[str, Any]:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return {"ranks": world.size(), "device": name, **_versions(), **_commit(os.getcwd())}


@cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in ("safedist", "torchvision", "timm"):
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions


@cache
def _commit(folder: str) -> dict[str, str]:
    """That of the working folder, when this process first trained there."""

    def git(*arguments: str) -> str:
        line = ["git", "--no-optional-locks", *arguments]
        return subprocess.check_output(line, cwd=folder, stderr=subprocess.DEVNULL, timeout=_SECONDS_FOR_GIT).decode(
            errors="replace"
        )

    found = {}
    with suppress(OSError, subprocess.SubprocessError):
        found["git commit"] = git("rev-parse", "HEAD").strip()
        found["git commit"] += ", with changes" * bool(git("status", "--porcelain", "--untracked-files=no"))
    return found
