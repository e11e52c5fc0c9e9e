"""All that the checkpoints of earlier formats need, to be read as the current one."""

from typing import Any

MONITOR_MODE = "max"
"""Formats 1 and 2 do not say which scores were better, and this was the default."""

# Format 1 has no record of the settings that a run began with. These are the ones that have moved since.
_MOVING = {"last_epoch", "_step_count", "best", "num_bad_epochs", "cooldown_counter", "T_cur", "T_i", "_is_initial"}


def format_of(state: dict[str, Any]) -> int:
    return 1 if "plans" in state else 3 if "settings" in state else 2


def describes_frozen_file(format: int) -> bool:
    """Format 2 gives the size and digest of the file of frozen weights, where later ones give each tensor's digest."""
    return format == 2


def migrated(state: dict[str, Any]) -> dict[str, Any]:
    for migrate in (_from_format_1, _from_format_2)[format_of(state) - 1 :]:
        state = migrate(state)
    return state


def _from_format_2(old: dict[str, Any]) -> dict[str, Any]:
    """It has no record of the TrainerConfig, or of the names of classes."""
    plans = [[name, {"counted": [], "mixes_samples": False} | plan] for name, plan in old["histories"]]
    return old | {"settings": {}, "classes": {}, "histories": plans}


def _from_format_1(old: dict[str, Any]) -> dict[str, Any]:
    for _, history in old["plans"]:
        history["terms"] = [[group, name, "mean" if is_mean else "scalar"] for group, name, is_mean in history["terms"]]
    schedulers = old["schedulers"]
    optimizers = {name: old[name] for name in ("optimizers", "schedulers", "updated_this_epoch")} | {
        "settings": {name: _settings(own, schedulers.get(name)) for name, own in old["optimizers"].items()},
        "advances": {name: _advances(own, old["progress"]["step"]) for name, own in schedulers.items()},
        "parameters": {},
        "generators": {},
        "dtypes": {},
        "inner": {},
        "epochs": 0,
    }
    kept = {name: old[name] for name in ("identity", "progress", "own", "ranks")}
    renamed = {"first_identity": old["identity"], "model": old["model_extras"], "histories": old["plans"]}
    return kept | renamed | {"optimizers": optimizers, "data": {"keeps_state": None, "opening": None, "generators": []}}


def _advances(scheduler: dict[str, Any], step: int) -> int:
    return scheduler.get("last_epoch", (scheduler.get("_schedulers") or [{}])[0].get("last_epoch", step))


def _settings(optimizer: dict[str, Any], scheduler: dict[str, Any] | None) -> dict[str, Any]:
    groups = []
    for group in optimizer.get("param_groups", ()):
        scheduled = ["lr"] * (scheduler is not None) + ["momentum", "betas"] * ("max_momentum" in group)
        groups.append({key: value for key, value in group.items() if key not in ("params", *scheduled)})
    return {"groups": groups, "scheduler": _unmoving(scheduler or {})}


def _unmoving(scheduler: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in scheduler.items() if key not in _MOVING}
    return kept | {"_schedulers": list(map(_unmoving, kept["_schedulers"]))} if "_schedulers" in kept else kept
