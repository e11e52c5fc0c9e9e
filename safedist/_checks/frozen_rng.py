"""Freezing a program's random draws, so that two passes over the same samples can be compared."""

import math
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from safedist._compat import OperatorMode, arguments_by_name
from safedist._data.walking import tensors_in
from safedist._parallel.forward_pass import current_pass, is_replaying
from safedist._runtime import communication, world
from safedist._runtime.randomness import stream_marks

_MOST_DRAWS = 10_000
_NORMAL = 0.7
_NO_DROPOUT = {"dropout": 0.0, "dropout_p": 0.0}
_OPERATOR = type(torch.ops.aten.add.Tensor)


class FrozenRNG(OperatorMode):
    """Each draw of torch gives one value, whatever the sample's place or rank. `quantile` is that of a uniform draw.

    With `own_seed`, draws that follow any other seed stay as they are: the program has set it, so it has one result.
    """

    def __init__(self, quantile: float = 0.6, own_seed: int | None = None) -> None:
        super().__init__()
        self._quantile, self._own_seed, self._draws = quantile, own_seed, 0
        self.has_unknown_draws = self.has_uniform_draws = False
        self.seeds: set[int] = set()
        self.collectives: set[str] = set()
        """Those that the program called through torch.distributed."""
        self.bytes_made = 0
        self._work = [0, 0]

    @property
    def work(self) -> tuple[int, int]:
        """Counts the operations of forward on this rank's rows, and on the whole batch."""
        return self._work[0], self._work[1]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "c10d" in getattr(func, "namespace", ""):
            self._see_collective(func.__name__)
        if _takes_dropout(func):
            result = _without_dropout(func, args, kwargs)
        elif torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()):
            return self._draw(func, args, kwargs)
        else:
            result = func(*args, **kwargs)
        if type(result) is Tensor and result.layout == torch.strided and not getattr(func, "is_view", True):
            self.bytes_made += result.nbytes
        if not is_replaying():
            self._work[current_pass().is_whole] += _operations(func, args, kwargs, result)
        return result

    def _see_collective(self, name: str) -> None:
        frame: Any = sys._getframe()
        while frame and frame.f_code.co_filename != communication.__file__:
            frame = frame.f_back
        if frame is None:
            self.collectives.add(name.partition(".")[0])
            if world.is_pretending():
                raise RuntimeError(f"one process cannot repeat its call of {name} of torch.distributed")
            communication.proceed_together()

    def _draw(self, func: Any, args: Any, kwargs: Any) -> Any:
        self._draws += 1
        if self._own_seed is not None:
            seed = (kwargs.get("generator") or torch.default_generator).initial_seed()
            if seed != self._own_seed:
                self.seeds.add(seed)
                return func(*args, **kwargs)
        if self._draws > _MOST_DRAWS:
            # It may be drawing again until it likes the result.
            self.has_unknown_draws = True
            return func(*args, **kwargs)
        name, given = func.overloadpacket.__name__.rstrip("_"), arguments_by_name(func, args, kwargs)
        if name == "native_dropout":
            return given["input"].clone(), torch.ones_like(given["input"], dtype=torch.bool)
        if name.startswith("rrelu"):
            return _called_with(func, args, kwargs, {"training": False})
        result = func(*args, **kwargs)
        self.has_uniform_draws |= name in ("rand", "uniform", "randint", "random")
        if rule := _RULES.get(name.removesuffix("_like").removesuffix("_functional")):
            value = rule(given, result, self._quantile)
            return result.copy_(value) if isinstance(value, Tensor) else result.fill_(value)
        self.has_unknown_draws = True
        return result


def unfrozen_marks() -> tuple[int, int]:
    """They change with any draw from NumPy or `random`, which cannot be frozen."""
    marks = stream_marks()
    return marks["numpy"], marks["random"]


@cache
def _takes_dropout(operator: Any) -> bool:
    """Fused attention and cuDNN's RNNs take it as an argument, in backward too."""
    return isinstance(operator, _OPERATOR) and not _NO_DROPOUT.keys().isdisjoint(arguments_by_name(operator, (), {}))


def _without_dropout(func: Any, args: Any, kwargs: Any) -> Any:
    # cuDNN refuses to make the state for a rate of zero. The state is only kept, and the RNN itself gets the zero.
    if "dropout_seed" in arguments_by_name(func, args, kwargs):
        return func(*args, **kwargs)
    return _called_with(func, args, kwargs, _NO_DROPOUT)


def _called_with(func: Any, args: Any, kwargs: Any, changes: dict[str, Any]) -> Any:
    positional = [
        changes.get(key, value) for key, value in zip(arguments_by_name(func, args, kwargs), args, strict=False)
    ]
    return func(*positional, **{key: changes.get(key, value) for key, value in kwargs.items()})


def _operations(func: Any, args: Any, kwargs: Any, result: Any) -> int:
    """Counts only products and convolutions, as torch's own counter does, and the weights that an RNN applies."""
    if count := flop_registry.get(getattr(func, "overloadpacket", None)):
        with suppress(Exception):
            return count(*args, **kwargs, out_val=result)
    if "rnn" in getattr(func, "__name__", "") and isinstance(args[0], Tensor):
        return 2 * args[0].shape[:-1].numel() * sum(weight.numel() for weight in tensors_in(args[1:3]))
    return 0


def _whole_number(given: dict[str, Any], result: Tensor, quantile: float) -> Any:
    low, high = given.get("low", given.get("from", 0)), given.get("high", given.get("to"))
    return low + 1 if high is None else low + int((high - low) * quantile)


def _likeliest(given: dict[str, Any], result: Tensor, quantile: float) -> Tensor:
    return given["self"].topk(1 if given["replacement"] else given["num_samples"]).indices


# Each gets the arguments, the real result, and the quantile.
_RULES: dict[str, Callable[[dict[str, Any], Tensor, float], Any]] = {
    "bernoulli": lambda given, *_: given.get("p", given["self"]) > 0,
    "rand": lambda given, _, quantile: quantile,
    "uniform": lambda given, _, quantile: given["from"] + quantile * (given["to"] - given["from"]),
    "randn": lambda *_: _NORMAL,
    "normal": lambda given, *_: given["mean"] + _NORMAL * given["std"],
    "log_normal": lambda given, *_: math.exp(given["mean"] + _NORMAL * given["std"]),
    "cauchy": lambda given, *_: given["median"] + _NORMAL * given["sigma"],
    "exponential": lambda given, *_: _NORMAL / given["lambd"],
    "geometric": lambda *_: 1,
    "poisson": lambda given, *_: given["self"].round(),
    "binomial": lambda given, *_: (given["count"] * given["prob"]).round(),
    "_standard_gamma": lambda given, *_: given["self"],
    "_sample_dirichlet": lambda given, *_: given["self"] / given["self"].sum(-1, keepdim=True),
    "randint": _whole_number,
    "random": _whole_number,
    "multinomial": _likeliest,
    # Not the identity, under which mixup would mix nothing.
    "randperm": lambda given, result, _: torch.arange(len(result) - 1, -1, -1, device=result.device),
}
