"""The settings of a run."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from numbers import Real
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin, get_type_hints

from safedist.errors import SafedistError

_LEAST = {
    "max_steps": 1,
    "max_epochs": 1,
    "seed": 0,
    "accumulation_steps": 1,
    "eval_every": 1,
    "checkpoint_every": 1,
    "keep_checkpoints": 1,
    "patience": 1,
    "log_every": 1,
    "max_skipped_steps": 1,
}
_EXAMPLES = {"trackers": ["tensorboard"], "recompute": ["layer1.*", "Bottleneck"], "shard_blocks": ["layers.*"]}
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_UNIT = r"(\d+(?:\.\d+)?)\s*(d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"


@dataclass(frozen=True, kw_only=True)
class TrainerConfig:
    """How long and how to train. docs/api.md explains each field."""

    max_steps: int | None = None
    max_epochs: int | None = None
    output_dir: str | Path | None = None
    seed: int = 0
    init_from: str | Path | None = None
    device: str = "auto"
    precision: Literal["fp32", "bf16", "fp16", "auto"] = "fp32"
    accumulation_steps: int = 1
    max_grad_norm: float | None = None
    scheduler_interval: Literal["step", "epoch"] = "step"
    eval_every: int | None = None
    checkpoint_every: int | None = None
    keep_checkpoints: int = 3
    monitor: str | None = None
    monitor_mode: Literal["max", "min"] | None = None
    patience: int | None = None
    log_every: int = 20
    trackers: Sequence[str] | Mapping[str, Mapping[str, Any]] = ()
    batch_norm: Literal["sync", "local"] = "sync"
    unused_parameters: Literal["warn", "error", "ignore"] = "warn"
    max_skipped_steps: int = 25
    timeout_seconds: float = 600
    compile: bool | Literal["auto"] = False
    split_check: Literal["cure", "error", "warn", "off"] = "cure"
    resume_settings: Literal["saved", "new"] | None = None
    ema_decay: float | None = None
    max_time: float | str | None = None
    micro_batch_size: int | Literal["auto"] | None = None
    recompute: Sequence[str] = ()
    shard: Literal["none", "optimizer", "model"] = "none"
    shard_blocks: Sequence[str] = ()
    whole_batch: bool = False
    deterministic: bool = False
    profile: Sequence[int] | None = None

    def __post_init__(self) -> None:
        for name, hint in get_type_hints(TrainerConfig).items():
            if getattr(self, name) is not None or type(None) not in get_args(hint):
                object.__setattr__(self, name, _checked(name, getattr(self, name), hint))
        if self.patience is not None and self.monitor is None:
            raise SafedistError("patience needs a score to watch. Set monitor to a key of the evaluation.")


def _checked(name: str, value: Any, hint: Any) -> Any:
    def refuse(expected: str) -> NoReturn:
        raise SafedistError(f"{name} must be {expected}, not {value!r}.")

    is_number = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if name in _LEAST:
        if not is_number or value != int(value) or value < _LEAST[name]:
            refuse(f"a whole number of at least {_LEAST[name]}")
        return int(value)
    if name == "micro_batch_size":
        if value != "auto" and not (is_number and value == int(value) and value >= 1):
            refuse("a whole number of at least 1, or 'auto'")
        return value if value == "auto" else int(value)
    if name == "max_time":
        seconds = float(value) if is_number else _seconds_in(value)
        return seconds if seconds > 0 else refuse("seconds above zero, or text such as '3h50m' or '03:50:00'")
    if name == "ema_decay" and not (is_number and 0 <= value <= 1):
        refuse("a number from 0 to 1, such as 0.999")
    if name == "profile":
        are_steps = isinstance(value, Sequence) and len(value) == 2 and all(type(step) is int for step in value)
        return tuple(value) if are_steps and 0 <= value[0] <= value[1] else refuse("a range of steps, such as [20, 25]")
    if name == "trackers" and isinstance(value, Mapping):
        if not all(isinstance(key, str) and isinstance(own, Mapping | None) for key, own in value.items()):
            refuse("names, or a mapping from each name to its options, such as {'wandb': {'project': 'cars'}}")
        return {key: dict(own or {}) for key, own in value.items()}
    if name in _EXAMPLES:
        names = (value,) if isinstance(value, str) else value
        if not isinstance(names, Sequence) or not all(isinstance(entry, str) for entry in names):
            refuse(f"a list of names, such as {_EXAMPLES[name]}")
        return tuple(names)
    if name == "compile":
        return value if isinstance(value, bool) or value == "auto" else refuse("true, false or 'auto'")
    choices = [own for option in (hint, *get_args(hint)) if get_origin(option) is Literal for own in get_args(option)]
    if choices and value not in choices:
        refuse("one of " + ", ".join(map(repr, choices)))
    if name in ("max_grad_norm", "timeout_seconds") and not (is_number and value > 0):
        refuse("a number above zero")
    if name in ("output_dir", "init_from") and not (isinstance(value, str | os.PathLike) and value):
        refuse("a path")
    if name in ("output_dir", "init_from") and str(value).startswith("~"):
        return os.path.expanduser(value)
    if name == "device" and not isinstance(value, str):
        refuse("'auto', 'cpu' or the name of an accelerator, such as 'cuda'")
    if name == "monitor" and not isinstance(value, str):
        refuse("a key of the evaluation")
    if hint is bool and not isinstance(value, bool):
        refuse("true or false")
    return value


def _seconds_in(value: Any) -> float:
    """Zero if it cannot be read. `50:00` cannot: Slurm means minutes by it, and a clock hours."""
    if isinstance(value, timedelta):
        return value.total_seconds()
    text = value.strip().lower() if isinstance(value, str) else ""
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)", text):
        return float(sum(int(count or 0) * unit for count, unit in zip(clock.groups(), _SECONDS.values(), strict=True)))
    if re.fullmatch(r"\d+(\.\d+)?", text):
        return float(text)
    is_whole = re.fullmatch(f"({_UNIT})+", text)
    return sum(float(count) * _SECONDS[unit[0]] for count, unit in re.findall(_UNIT, text)) if is_whole else 0.0
