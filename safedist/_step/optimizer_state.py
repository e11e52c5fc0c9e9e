"""The optimizers and schedulers as a part of a run: their state, their groups, and their first settings."""

import copy
import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Adam, AdamW, Optimizer, RMSprop
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from safedist._parallel.strategy import held_by
from safedist._runtime.randomness import set_state, state_of
from safedist._runtime.reach import generators_among
from safedist._step.optimizers import Optimizers
from safedist.errors import SafedistError

# They repeat the learning rate, or are no settings.
_DERIVED = ("params", "param_names", "initial_lr", "base_lrs", "base_values", "_last_lr")
# These choose a kernel, and train the same model.
_FREE = ("fused", "foreach", "capturable")
_SCHEDULED = ("lr", "initial_lr", "momentum", "betas")
_MOST_GROUPS_NAMED = 4
# torch's optimizers make such state only on a parameter's first update, and only if the setting is on.
_STATE_FOR_SETTING = {
    Adam: {"amsgrad": "max_exp_avg_sq"},
    AdamW: {"amsgrad": "max_exp_avg_sq"},
    RMSprop: {"momentum": "momentum_buffer", "centered": "grad_avg"},
}


class OptimizerState:
    def __init__(self, optimizers: Optimizers, model: nn.Module, policy: str | None) -> None:
        self._optimizers, self._model, self._policy = optimizers, model, policy
        self._programs: dict[str, Any] = {}
        """The settings as the program built them."""
        self._runs: dict[str, Any] = {}
        """Those that the run began with, or has taken since."""

    def begin(self) -> None:
        if not self._programs:
            self._programs = {name: self._settings(name) for name in self._optimizers.by_name}
            self._runs = dict(self._programs)

    def _settings(self, name: str) -> dict[str, Any]:
        groups, scheduler = self._optimizers.by_name[name].param_groups, self._optimizers.schedulers.get(name)
        plain = [{key: value for key, value in group.items() if key != "params"} for group in groups]
        return copy.deepcopy({"groups": plain, "scheduler": scheduler.state_dict() if scheduler else {}})

    def state_dict(self) -> dict[str, Any]:
        self.begin()
        names, optimizers = {p: name for name, p in self._model.named_parameters()}, self._optimizers.by_name.items()
        return self._optimizers.state_dict() | {
            "settings": self._runs,
            "parameters": {
                name: [[names.get(p) for p in group["params"]] for group in own.param_groups]
                for name, own in optimizers
            },
            "generators": {name: list(map(state_of, _generators_of(own))) for name, own in optimizers},
            "dtypes": {name: [str(p.dtype) for p in held_by(own)] for name, own in optimizers},
        }

    def lacks_parameters(self, state: dict[str, Any]) -> bool:
        saved = state["parameters"]
        return any(
            sum(map(len, groups)) > len(held_by(self._optimizers.by_name[name])) for name, groups in saved.items()
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.begin()
        for name, groups in state["parameters"].items():
            self._add_parameters(self._optimizers.by_name[name], groups)
        for name in self._optimizers.schedulers:
            _refuse_other_phases(state["schedulers"][name], self._programs[name]["scheduler"])
        self._optimizers.load_state_dict(state)
        for name, optimizer in self._optimizers.by_name.items():
            _lay_out_state(optimizer, state["optimizers"][name], state["dtypes"].get(name))
            for generator, saved in zip(_generators_of(optimizer), state["generators"].get(name, ()), strict=False):
                set_state(generator, saved)
            runs = self._runs[name] = state["settings"][name]
            if self._policy == "new":
                self._take_new_settings(name, runs, [path for path, _, _ in _differences(runs, self._programs[name])])
            _extend_functions(self._optimizers.schedulers.get(name))

    def differences(self, with_functions: bool) -> list[str]:
        """Describes where the program's settings are not those of the run that has been loaded."""
        lines = []
        for name in self._optimizers.by_name:
            owner = f" of {name}" if len(self._optimizers.by_name) > 1 else ""
            lines += _describe(list(_differences(self._runs[name], self._programs[name])), owner)
            rates = with_functions and self._policy != "new" and _other_rates(self._optimizers.schedulers.get(name))
            if rates:
                lines.append(f"  the rate of the LambdaLR{owner}: the run has {rates[0]}, the program {rates[1]}")
            if rates and self._policy == "saved":
                raise SafedistError(
                    f"the program's schedule has another function, and a checkpoint cannot hold one.\n{lines[-1]}\n"
                    "Build the schedule as the run did, or set resume_settings='new'."
                )
        return lines

    def _add_parameters(self, optimizer: Optimizer, groups: list[list[str]]) -> None:
        """Those that the run added as it went."""
        parameters = dict(self._model.named_parameters())
        for number, names in enumerate(groups):
            if number == len(optimizer.param_groups):
                optimizer.param_groups.append({**optimizer.defaults, "params": []})
            held = optimizer.param_groups[number]["params"]
            if absent := [name for name in names[len(held) :] if name not in parameters]:
                raise SafedistError(f"the run's optimizer holds {absent[0]}, which the model lacks. Add it before fit.")
            held += [parameters[name] for name in names[len(held) :]]

    def _take_new_settings(self, name: str, runs: dict[str, Any], paths: list[tuple[Any, ...]]) -> None:
        optimizer, scheduler = self._optimizers.by_name[name], self._optimizers.schedulers.get(name)
        new = copy.deepcopy(self._programs[name])
        self._runs[name] = self._programs[name]
        follows_score = isinstance(scheduler, ReduceLROnPlateau)
        for _, number, key, *_ in (path for path in paths if path[0] == "groups"):
            group, value = optimizer.param_groups[number], new["groups"][number][key]
            # Scores cannot be replayed, so the cuts that they led to carry over.
            began_with = follows_score and key == "lr" and runs["groups"][number][key]
            group[key] = value * (group[key] / began_with) if began_with else value
        _add_missing_state(optimizer)
        is_changed = any(path[0] == "scheduler" or path[2] in _SCHEDULED for path in paths)
        if scheduler is None or not (is_changed or _other_rates(scheduler)):
            return
        if follows_score:
            changed = {path[1]: new["scheduler"][path[1]] for path in paths if path[0] == "scheduler"}
            scheduler.load_state_dict(scheduler.state_dict() | changed)
            return
        added = optimizer.param_groups[len(new["groups"]) :]
        added_rates = getattr(scheduler, "base_lrs", [])[len(new["groups"]) :]
        functions = getattr(scheduler, "lr_lambdas", [])
        added_functions, functions[len(new["groups"]) :] = functions[len(new["groups"]) :], []
        del optimizer.param_groups[len(new["groups"]) :]
        for group, settings in zip(optimizer.param_groups, new["groups"], strict=True):
            group.update({key: settings[key] for key in _SCHEDULED if key in settings})
        scheduler.load_state_dict(new["scheduler"])
        try:
            # torch warns of a scheduler that steps without its optimizer.
            with warnings.catch_warnings(action="ignore"):
                self._optimizers.replay_schedule(name)
        except ValueError as error:
            raise SafedistError(f"the new schedule ends before the step of the checkpoint: {error}") from None
        optimizer.param_groups += added
        functions += added_functions
        if added_rates:
            scheduler.base_lrs += added_rates


def _refuse_other_phases(saved: dict[str, Any], here: dict[str, Any]) -> None:
    counts = [len(own.get("_schedulers", ())) for own in (saved, here)]
    if counts[0] != counts[1]:
        raise SafedistError(
            f"the run's schedule is made of {counts[0]} schedulers, and the program's of {counts[1]}.\n"
            "Build the same ones, or start a new run from its weights with init_from."
        )


def _other_rates(scheduler: Any) -> tuple[float, float] | None:
    """A state dict does not hold a LambdaLR's functions, but it does hold the rates that they last gave."""
    if not isinstance(scheduler, LambdaLR):
        return None
    rates = [
        base * own(scheduler.last_epoch) for base, own in zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=False)
    ]
    pairs = zip(map(float, scheduler.get_last_lr()), map(float, rates), strict=False)
    # Another machine may round a cosine differently, and a rate that is a tensor has 32 bits.
    return next((pair for pair in pairs if not math.isclose(*pair, rel_tol=1e-6)), None)


def _extend_functions(scheduler: Any) -> None:
    """For groups that the run added to a LambdaLR."""
    if isinstance(scheduler, LambdaLR) and (missing := len(scheduler.base_lrs) - len(scheduler.lr_lambdas)) > 0:
        factor, known = scheduler.lr_lambdas[-1](scheduler.last_epoch), len(scheduler.lr_lambdas)
        added = zip(scheduler.base_lrs[known:], scheduler.optimizer.param_groups[known:], strict=False)
        if any(base * factor != group["lr"] for base, group in added):
            raise SafedistError(
                "the run gave its LambdaLR another function for a group that it added, and a checkpoint cannot hold "
                "a function.\nAppend it to scheduler.lr_lambdas in the trainer's load_state_dict."
            )
        scheduler.lr_lambdas += scheduler.lr_lambdas[-1:] * missing


def _add_missing_state(optimizer: Optimizer) -> None:
    for setting, key in _STATE_FOR_SETTING.get(type(optimizer), {}).items():
        for parameter in (p for group in optimizer.param_groups if group[setting] for p in group["params"]):
            if optimizer.state.get(parameter) and key not in optimizer.state[parameter]:
                optimizer.state[parameter][key] = torch.zeros_like(parameter)


def _generators_of(optimizer: Optimizer) -> list[Any]:
    """One that adds noise needs its own to stay alike on all ranks, and its state dict leaves that out."""
    return generators_among(vars(optimizer).values())


def _lay_out_state(optimizer: Optimizer, saved: dict[str, Any], dtypes: list[str] | None) -> None:
    """torch casts all state to its parameter's dtype, and leaves its strides, which a fused kernel never checks."""
    numbers = [number for group in saved.get("param_groups", ()) for number in group["params"]]
    for index, (number, parameter) in enumerate(zip(numbers, held_by(optimizer), strict=False)):
        own, was = optimizer.state.get(parameter, {}), saved.get("state", {}).get(number, {})
        for key, value in own.items():
            if not isinstance(value, Tensor) or value.layout != torch.strided:
                continue
            has_own_dtype = dtypes and isinstance(was.get(key), Tensor) and str(was[key].dtype) != dtypes[index]
            if has_own_dtype and key != "step":
                value = own[key] = was[key].to(value.device)
            if value.shape == parameter.shape and value.stride() != parameter.stride():
                own[key] = torch.empty_like(parameter, dtype=value.dtype, device=value.device).copy_(value)


def _differences(old: Any, new: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any, Any]]:
    """Among the settings that both have."""
    if isinstance(old, dict) and isinstance(new, dict):
        old, new = ({**own, "lr": own["initial_lr"]} if "initial_lr" in own else own for own in (old, new))
        if all(isinstance(key, str) for key in (*old, *new)):
            for key in (key for key in old if key in new and key not in (*_DERIVED, *_FREE)):
                yield from _differences(old[key], new[key], (*path, key))
            return
    elif isinstance(old, list) and isinstance(new, list) and old and isinstance(old[0], dict):
        for index, pair in enumerate(zip(old, new, strict=False)):
            yield from _differences(*pair, (*path, index))
        return
    if (old := _plain(old)) != (new := _plain(new)):
        yield path, old, new


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


def _describe(differences: list[tuple[tuple[Any, ...], Any, Any]], owner: str) -> list[str]:
    """Every setting is named, however many groups have it."""
    lines: dict[Any, list[str]] = {}
    for path, old, new in differences:
        setting = path[2] if path[0] == "groups" else path
        lines.setdefault(setting, []).append(f"  {_title(path)}{owner}: the run has {old}, the program {new}")
    for setting, own in lines.items():
        if len(own) > _MOST_GROUPS_NAMED + 1:
            own[_MOST_GROUPS_NAMED:] = [f"  and {setting} in {len(own) - _MOST_GROUPS_NAMED} more groups"]
    return [line for own in lines.values() for line in own]


def _title(path: tuple[Any, ...]) -> str:
    if path[0] == "groups":
        return f"{path[2]} in group {path[1]}"
    return "the scheduler's " + ".".join(str(key).lstrip("_") for key in path[1:])
