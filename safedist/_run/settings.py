"""The settings that decide which model a run trains, and what a resume does where the program has others."""

from collections.abc import Mapping
from typing import Any

from safedist._checkpoint import migrations
from safedist._evaluation.directions import mode_of
from safedist._runtime.notices import warn
from safedist.config import TrainerConfig
from safedist.errors import SafedistError

# A run with another seed cannot be resumed at all.
DECISIVE = ("accumulation_steps", "max_grad_norm", "scheduler_interval", "batch_norm", "ema_decay", "monitor")


def settings_of(config: TrainerConfig) -> dict[str, Any]:
    return {name: getattr(config, name) for name in (*DECISIVE, "monitor_mode")}


def put_settings(config: TrainerConfig, **values: Any) -> None:
    """The config is the trainer's own copy, which all of its parts share."""
    vars(config).update(values)


def choose_monitor_mode(config: TrainerConfig, metrics: Any) -> None:
    if config.monitor and not config.monitor_mode:
        put_settings(config, monitor_mode=mode_of(config.monitor, metrics))


def saved_monitor_mode(saved: Mapping[str, Any]) -> str | None:
    return saved.get("monitor_mode", migrations.MONITOR_MODE)


def meet_saved_settings(config: TrainerConfig, saved: Mapping[str, Any]) -> list[str]:
    """Returns a line for each that differs. With resume_settings="saved", the config then has the run's."""
    has_same_monitor = saved.get("monitor", config.monitor) == config.monitor
    if config.monitor and has_same_monitor and not config.monitor_mode:
        put_settings(config, monitor_mode=saved_monitor_mode(saved))
    differing = {name: value for name, value in saved.items() if value != getattr(config, name)}
    lines = [
        f"  {name}: the run has {value}, the program {getattr(config, name)}"
        for name, value in differing.items()
        if name != "monitor_mode" or (config.monitor and has_same_monitor)
    ]
    if config.resume_settings == "saved":
        put_settings(config, **differing)
    return lines


def answer_differences(lines: list[str], config: TrainerConfig, source: str) -> None:
    if lines and config.resume_settings is None:
        cure = (
            "To keep the run's, set resume_settings='saved' (run.resume_settings=saved). "
            "To take the program's from here on, set it to 'new'."
        )
        raise SafedistError("\n".join([f"{source} was trained with other settings.", *lines, cure]))
    if lines and config.resume_settings == "saved":
        cure = "To take the program's, set resume_settings='new' (run.resume_settings=new)."
        warn("\n".join(["the resumed run keeps the settings that it began with.", *lines, cure]))
