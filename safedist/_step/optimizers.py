"""The user's optimizers and schedulers, by name."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from numbers import Real
from operator import itemgetter
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from safedist._compat import step_hooks, storage_number
from safedist._parallel.strategy import Strategy, held_by
from safedist._runtime.communication import require_agreement
from safedist._runtime.fingerprints import is_near
from safedist._wording import counted, listing, suggestion
from safedist.config import TrainerConfig
from safedist.errors import SafedistError

SOLE_NAME = "default"
_FUSED = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.Adagrad)
TRAINING_WEIGHTS = "safedist.training_weights"


class Optimizers:
    def __init__(self, optimizer: Any, scheduler: Any, config: TrainerConfig, strategy: Strategy) -> None:
        named = dict(optimizer) if isinstance(optimizer, Mapping) else {SOLE_NAME: optimizer}
        if optimizer is None:
            named = {}
        elif not named or not all(isinstance(value, Optimizer) for value in named.values()):
            raise SafedistError("optimizer must be a torch.optim.Optimizer, or a mapping from names to optimizers.")
        self.by_name: Mapping[str, Optimizer] = MappingProxyType(named)
        self._config, self._strategy = config, strategy
        self.schedulers = _match_schedulers(scheduler, named)
        self._updated_this_epoch: set[str] = set()
        self._advances, self._epochs = dict.fromkeys(self.schedulers, 0), 0
        self._with_closures = {name for name, value in named.items() if _requires_argument(value.step)}
        # timm's are told the number of each update and of each epoch, and follow whichever their settings name.
        self._counting = {
            name
            for name, own in self.schedulers.items()
            if hasattr(own, "step_update") and _requires_argument(own.step)
        }
        self._with_modes: list[Any] = [
            own for own in named.values() if all(callable(getattr(own, mode, None)) for mode in ("train", "eval"))
        ]
        self._is_training = False
        for name in self._with_closures:
            self.check_closure(name, True)

    def check_plateaus(self) -> None:
        for schedule in self.schedulers.values():
            if isinstance(plateau := getattr(schedule, "lr_scheduler", schedule), ReduceLROnPlateau):
                _check_plateau(plateau, self._config)

    def names_for(self, name: str | None) -> list[str]:
        if name is not None and name not in self.by_name:
            raise SafedistError(f"there is no optimizer named {name!r}. {suggestion(str(name), self.by_name)}")
        return list(self.by_name) if name is None else [name]

    def label(self, name: str | None) -> str | None:
        """What tells its losses from those of the other optimizers, if there are any."""
        return name if len(self.by_name) > 1 else None

    def tensors(self, name: str | None = None) -> list[nn.Parameter]:
        groups = [group for key in self.names_for(name) for group in self.by_name[key].param_groups]
        tensors = list(chain.from_iterable(map(itemgetter("params"), groups)))
        return list(dict(zip(map(id, tensors), tensors, strict=True)).values())

    def needs_closure(self, name: str | None) -> bool:
        return any(key in self._with_closures for key in self.names_for(name))

    def check_closure(self, name: str | None, with_closure: bool | None) -> None:
        names = self.names_for(name)
        if not names:
            raise SafedistError("the trainer has no optimizer, so it can only evaluate and collect. Give it one.")
        if not (with_closure or self.needs_closure(name)):
            return
        kinds = listing(type(self.by_name[key]).__name__ for key in names)
        if with_closure is False:
            raise SafedistError(f"the step of {kinds} requires a closure. Leave closure=False out.")
        if self._strategy.divides_state:
            raise SafedistError(
                f"shard={self._config.shard!r} cannot work with {kinds}: a step that takes a closure couples all the "
                "parameters.\nSet shard='none'."
            )
        if self._config.precision == "fp16":
            raise SafedistError(
                f"{kinds} takes a closure, and so cannot skip a step whose gradients overflow under precision='fp16'.\n"
                "Use 'bf16' or 'fp32'."
            )
        if len(names) > 1:
            raise SafedistError("a closure serves one optimizer. Call optimize(..., optimizer=NAME) for each.")

    def step(self, name: str | None, closure: Callable[[], Any], with_closure: bool | None) -> None:
        for key in self.names_for(name):
            self._strategy.step(self.by_name[key], *[closure] * bool(with_closure or key in self._with_closures))

    def advance(self, name: str | None) -> None:
        """After an update that was applied."""
        for key in self.names_for(name):
            self._updated_this_epoch.add(key)
            if self._config.scheduler_interval == "step" or key in self._counting:
                self._advance(key)

    def can_skip_on_device(self, name: str | None) -> bool:
        """torch's fused optimizers can. A hook on their step, or a schedule on the device, could not be undone."""
        optimizers = [self.by_name[key] for key in self.names_for(name)]
        are_fused = all(type(own) in _FUSED and all(map(_is_fused, own.param_groups)) for own in optimizers)
        has_hooks = any(any(step_hooks(own)) for own in optimizers)
        return are_fused and not has_hooks and not (self.schedulers and self.tensor_rates(name))

    def step_unless(self, name: str | None, is_unsound: Tensor) -> None:
        found_inf = is_unsound.float()
        for key in self.names_for(name):
            optimizer: Any = self.by_name[key]
            optimizer.found_inf = found_inf
            try:
                self._strategy.step(optimizer)
            finally:
                del optimizer.found_inf

    def advance_for_now(self, name: str | None) -> Callable[[], None]:
        """As `advance`, before it is known whether the update was applied. The result takes it back."""
        counts = set(self._updated_this_epoch), dict(self._advances)
        schedulers = [self.schedulers[key] for key in self.names_for(name) if key in self.schedulers]
        groups = [
            group for key in self.names_for(name) if key in self.schedulers for group in self.by_name[key].param_groups
        ]
        states, before = [own.state_dict() for own in schedulers], list(map(dict, groups))
        self.advance(name)
        after = list(map(dict, groups))

        def rewind() -> None:
            self._updated_this_epoch, self._advances = counts
            for scheduler, state in zip(schedulers, states, strict=True):
                scheduler.load_state_dict(state)
            for group, old, new in zip(groups, before, after, strict=True):
                # What the user's hooks have set since then stays.
                group.update({key: value for key, value in old.items() if group.get(key) is new[key]})

        return rewind

    def end_epoch(self, score: float | None) -> None:
        self._epochs += 1
        for key in self._counting:
            self.schedulers[key].step(self._epochs, score)
        if self._config.scheduler_interval == "epoch":
            for key in self._updated_this_epoch - self._counting:
                self._advance(key)
        self._updated_this_epoch.clear()

    def _advance(self, key: str) -> None:
        scheduler = self.schedulers.get(key)
        if scheduler is not None and not isinstance(scheduler, ReduceLROnPlateau):
            self._advances[key] += 1
            scheduler.step_update(self._advances[key]) if key in self._counting else scheduler.step()

    def replay_schedule(self, name: str) -> None:
        """Moves a scheduler from its start to where the run is."""
        advances, self._advances[name] = self._advances[name], 0
        for _ in range(advances):
            self._advance(name)
        if name in self._counting and self._epochs and not hasattr(self.schedulers[name], "lr_scheduler"):
            self.schedulers[name].step(self._epochs)

    def train(self) -> None:
        """A schedule-free optimizer keeps other weights in the model for training than for use."""
        if self._is_training:
            return
        self._is_training = True
        for optimizer in self._with_modes:
            with self._strategy.own_share(optimizer):
                optimizer.train()
                # The way there and back rounds, and a run must not depend on when it was saved.
                for parameter, state in _with_state(optimizer):
                    exact = state.pop(TRAINING_WEIGHTS, None)
                    if exact is not None and is_near(parameter, exact, 64 * torch.finfo(exact.dtype).eps):
                        parameter.detach().copy_(exact)

    def eval(self) -> None:
        if not self._is_training:
            return
        self._is_training = False
        for optimizer in self._with_modes:
            with self._strategy.own_share(optimizer):
                for parameter, state in _with_state(optimizer):
                    state[TRAINING_WEIGHTS] = parameter.detach().clone()
                optimizer.eval()

    @contextmanager
    def in_eval_mode(self) -> Iterator[None]:
        was_training = self._is_training
        self.eval()
        try:
            yield
        finally:
            if was_training:
                self.train()

    def follow_score(self, score: float) -> None:
        for scheduler in self.schedulers.values():
            if isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step(score)

    def learning_rates(self) -> dict[str, float]:
        """An optimizer's first group has the plain key. A later one has a key if its rate is its own."""
        rates = {}
        for name, optimizer in self.by_name.items():
            prefix, seen = "lr" if len(self.by_name) == 1 else f"lr/{name}", set()
            for number, group in enumerate(own for own in optimizer.param_groups if "lr" in own):
                if (course := (float(group.get("initial_lr", 0)), float(group["lr"]))) not in seen:
                    seen.add(course)
                    rates[f"{prefix}/{group.get('name', f'group{number}')}" if number else prefix] = float(group["lr"])
        return rates

    def tensor_rates(self, name: str | None) -> list[Tensor]:
        rates = [group.get("lr") for key in self.names_for(name) for group in self.by_name[key].param_groups]
        return [rate for rate in rates if isinstance(rate, Tensor)]

    def digest_of_rates(self, name: str | None) -> int:
        rates = [group.get("lr") for key in self.names_for(name) for group in self.by_name[key].param_groups]
        return hash(tuple(rate for rate in rates if isinstance(rate, float | int))) % 2**32

    def require_equal_settings(self) -> None:
        settings = {
            f"{key} in group {number}" + f" of {name}" * (len(self.by_name) > 1): repr(value)
            for name, optimizer in self.by_name.items()
            for number, group in enumerate(optimizer.param_groups)
            for key, value in ((key, _as_numbers(value)) for key, value in group.items() if key != "params")
            if value is not None
        }
        cure = "Give every rank the same. The batch size is global, so the learning rate needs no scaling."
        require_agreement("the optimizer's settings", settings, cure)

    def identity(self) -> dict[str, Any]:
        """What a saved state must agree on to be loaded."""
        facts = {
            f"optimizer {name}": f"{type(value).__name__} over {[len(group['params']) for group in value.param_groups]}"
            for name, value in self.by_name.items()
        }
        return facts | {f"scheduler {name}": type(value).__name__ for name, value in self.schedulers.items()}

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizers": {name: optimizer.state_dict() for name, optimizer in self.by_name.items()},
            "schedulers": {name: scheduler.state_dict() for name, scheduler in self.schedulers.items()},
            "updated_this_epoch": sorted(self._updated_this_epoch),
            "advances": dict(self._advances),
            "epochs": self._epochs,
            "inner": {
                name: {key: inner.state_dict() for key, inner in _inner(own).items()}
                for name, own in self.by_name.items()
            },
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, scheduler in self.schedulers.items():
            scheduler.load_state_dict(state["schedulers"][name])
        for name, optimizer in self.by_name.items():
            inners = _inner(optimizer)
            sharing = [inner for inner in inners.values() if inner.param_groups is optimizer.param_groups]
            optimizer.load_state_dict(state["optimizers"][name])
            for key, saved in state["inner"].get(name, {}).items():
                if key in inners:
                    inners[key].load_state_dict(saved)
            for inner in sharing:
                inner.param_groups = optimizer.param_groups
            self._strategy.keep_own_state(optimizer)
        self._updated_this_epoch = set(state["updated_this_epoch"])
        self._advances, self._epochs = dict(state["advances"]), state["epochs"]
        self._is_training = False

    def move_state_to_parameters(self) -> None:
        """For state that exists before the model moves, such as Adagrad's. Loading casts it to each parameter."""
        for optimizer in self.by_name.values():
            if optimizer.state:
                optimizer.load_state_dict(optimizer.state_dict())


def _is_fused(group: dict[str, Any]) -> bool:
    return bool(group.get("fused"))


def _with_state(optimizer: Optimizer) -> list[tuple[Tensor, dict[str, Any]]]:
    return [
        (parameter, optimizer.state[parameter]) for parameter in held_by(optimizer) if optimizer.state.get(parameter)
    ]


def _requires_argument(method: Any) -> bool:
    parameters = list(inspect.signature(method).parameters.values())
    # A scheduler replaces its optimizer's step by a function whose signature still shows `self`.
    given = [
        own for own in parameters if own.name != "self" and own.kind in (own.POSITIONAL_OR_KEYWORD, own.POSITIONAL_ONLY)
    ]
    return any(parameter.default is parameter.empty for parameter in given)


def _inner(optimizer: Optimizer) -> dict[str, Optimizer]:
    """Those that it wraps, as SAM does, and whose state its own state_dict leaves out."""
    found = {key: value for key, value in vars(optimizer).items() if isinstance(value, Optimizer)}
    return {key: inner for key, inner in found.items() if inner.state is not getattr(optimizer, "state", None)}


def _as_numbers(value: Any) -> Any:
    if isinstance(value, tuple | list) and all(isinstance(item, Real) for item in value):
        return list(map(float, value))
    return float(value) if isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1) else None


def _match_schedulers(scheduler: Any, optimizers: dict[str, Optimizer]) -> dict[str, Any]:
    given = scheduler.items() if isinstance(scheduler, Mapping) else [(next(iter(optimizers), SOLE_NAME), scheduler)]
    matched: dict[str, Any] = {}
    for name, value in given:
        if value is None:
            continue
        if not all(hasattr(value, method) for method in ("step", "state_dict", "load_state_dict")):
            raise SafedistError("scheduler must be a learning-rate scheduler, or a mapping from names to schedulers.")
        driven = getattr(value, "optimizer", optimizers.get(name))
        owner = next((key for key, optimizer in optimizers.items() if optimizer is driven), None)
        if owner is None:
            raise SafedistError(
                f"the scheduler {type(value).__name__} drives an optimizer that the trainer was not given.\n"
                "Build it on the same optimizer object."
            )
        if owner in matched:
            raise SafedistError(f"optimizer {owner} has two schedulers. Join them in a ChainedScheduler.")
        matched[owner] = value
    return matched


def _check_plateau(scheduler: ReduceLROnPlateau, config: TrainerConfig) -> None:
    if config.monitor is None:
        raise SafedistError("ReduceLROnPlateau needs a score to follow. Set monitor to a key of the evaluation.")
    if scheduler.mode != config.monitor_mode:
        raise SafedistError(
            f"ReduceLROnPlateau has mode={scheduler.mode!r}, but monitor_mode is {config.monitor_mode!r}.\n"
            f"Give both the direction in which {config.monitor} improves."
        )


def refuse_foreign_tensors(optimizers: Optimizers, model: nn.Module) -> None:
    """Those that an optimizer holds and the model does not would get no gradient."""
    own = {id(parameter) for parameter in model.parameters()}
    for name, optimizer in optimizers.by_name.items():
        foreign = [
            (index, tensor)
            for index, group in enumerate(optimizer.param_groups)
            for tensor in group["params"]
            if id(tensor) not in own
        ]
        if foreign:
            who = "the optimizer" if len(optimizers.by_name) == 1 else f"the optimizer {name}"
            places = listing((f"group {index}, shape {list(tensor.shape)}" for index, tensor in foreign), most=3)
            verb = "is not a parameter" if len(foreign) == 1 else "are not parameters"
            raise SafedistError(
                f"{who} holds {counted(len(foreign), 'tensor')} that {verb} of the model ({places}).\n"
                + _explain(optimizers, foreign[0][1], model)
            )


def _explain(optimizers: Optimizers, tensor: Tensor, model: nn.Module) -> str:
    sharing = [name for name, value in model.named_parameters() if storage_number(value) == storage_number(tensor)]
    if sharing:
        return (
            f"It shares memory with {listing(sharing, most=1)}, so it is a flattened copy and will get no gradient."
            "\nBuild the optimizer from model.parameters(); pass fused=True for the same speed."
        )
    held = {id(value) for value in optimizers.tensors()}
    orphans = [name for name, value in model.named_parameters() if value.requires_grad and id(value) not in held]
    if orphans:
        return (
            f"No optimizer holds {listing(orphans, most=4)}, so it is a copy, or a parameter that was replaced.\n"
            "Build the optimizer from model.parameters(), after the model has its last layer."
        )
    return "Make it a parameter of the model, so that it is synchronised and saved: model.name = parameter."
