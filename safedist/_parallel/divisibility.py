"""Whether an optimizer gives the same update when ranks divide its parameters, found by trying a miniature of it."""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer, SparseAdam

from safedist._compat import global_step_hooks, hooks_held, step_hooks, tree_leaves
from safedist._runtime.randomness import shared_stream
from safedist._wording import brief
from safedist.errors import SafedistError

_STEPS = 8
_LARGEST_SIDES = (32, 32)
_LEAST_RATE = 0.01
RowsOf = Callable[[int, Tensor], slice | None]
"""Which rows of the parameter with that number one rank has."""


def family_of(optimizer: Optimizer) -> list[Optimizer]:
    """Itself, and those that it wraps."""
    return [optimizer, *(value for value in vars(optimizer).values() if isinstance(value, Optimizer))]


def parameter_lists(optimizer: Optimizer) -> list[list[Tensor]]:
    """Those of its groups, each once."""
    lists = {id(group["params"]): group["params"] for own in family_of(optimizer) for group in own.param_groups}
    return list(lists.values())


@contextmanager
def holding(lists: list[list[Tensor]], stand_ins: list[list[Tensor]]) -> Iterator[None]:
    """In here each of an optimizer's lists has other members."""
    before = list(map(list, lists))
    for held, members in zip(lists, stand_ins, strict=True):
        held[:] = members
    try:
        yield
    finally:
        for held, members in zip(lists, before, strict=True):
            held[:] = members


def refuse_indivisible(optimizers: Mapping[str, Optimizer], shard: str, device: torch.device) -> None:
    for optimizer in optimizers.values():

        def refuse(fault: str, cure: str, kind: str = type(optimizer).__name__) -> NoReturn:
            raise SafedistError(f"shard={shard!r} cannot work with {kind}: {fault}.\nSet shard={cure!r}.") from None

        try:
            with warnings.catch_warnings(action="ignore"):
                trial = _Miniature(optimizer, device)
                by_tensors = trial.agrees(lambda n, _: _ALL if n % 2 else None, lambda n, _: None if n % 2 else _ALL)
        except Exception as error:
            refuse(f"a trial of its step, with some of the parameters and no closure, raised {brief(error)}", "none")
        if not by_tensors:
            refuse("its update of one parameter depends on all the others, or on random draws", "none")
        if shard == "model" and not trial.agrees_by_rows():
            refuse("it needs whole tensors, and each rank would have only some rows of them", "optimizer")


_ALL = slice(None)


class _Miniature:
    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        self._optimizer, self._device = optimizer, device
        # Two of each kind show all that more would.
        kinds: dict[Any, list[Tensor]] = {}
        for group in optimizer.param_groups:
            settings = repr([bool(v) if isinstance(v, float) else v for k, v in group.items() if "param" not in k])
            for parameter in (p for p in group["params"] if not nn.parameter.is_lazy(p) and p.numel()):
                kinds.setdefault((settings, parameter.ndim), []).append(parameter)
        self._chosen = [parameter for own in list(kinds.values())[:16] for parameter in own[:2]]
        self._whole = self._run(lambda *_: _ALL)

    def agrees(self, *shares: RowsOf) -> bool:
        for share in shares:
            for number, ended in self._run(share).items():
                expected = self._whole[number][share(number, self._whole[number])]
                noise = 32 * torch.finfo(ended.dtype).eps * self._whole[number].abs().max()
                if ((ended - expected).abs() > noise).any():
                    return False
        return True

    def agrees_by_rows(self) -> bool:
        try:
            with warnings.catch_warnings(action="ignore"):
                return self.agrees(
                    lambda _, whole: slice(len(whole) // 2), lambda _, whole: slice(len(whole) // 2, None)
                )
        except Exception:
            return False

    def _run(self, share: RowsOf) -> dict[int, Tensor]:
        generator, miniatures, gradients = torch.Generator().manual_seed(0), {}, {}
        for number, parameter in enumerate(self._chosen):
            sides = [min(side, most) for side, most in zip(parameter.shape, (*_LARGEST_SIDES, *[2] * 9), strict=False)]
            dtype = torch.promote_types(parameter.dtype, torch.float32)
            start, drift, *noise = torch.randn(
                _STEPS + 2, *(sides or [1]), generator=generator, dtype=dtype, device="cpu"
            )
            # Tensors and rows get gradients of very different sizes, so that any statistic over them shows.
            drift[len(drift) // 2 :] *= 30
            if (rows := share(number, start)) is not None:
                miniatures[number] = nn.Parameter((0.01 * start)[rows].to(self._device))
                vars(miniatures[number]).update(vars(parameter))
                gradients[number] = [(100.0 ** (number % 3 - 1) * (drift + own))[rows] for own in noise]
        stand_ins = {self._chosen[number]: miniature for number, miniature in miniatures.items()}
        optimizer = _copy_over(self._optimizer, stand_ins)
        lists, ids = parameter_lists(optimizer), set(map(id, miniatures.values()))
        kept = [[parameter for parameter in held if id(parameter) in ids] for held in lists]
        with shared_stream(self._device, "a trial"), holding(lists, kept):
            getattr(optimizer, "train", lambda: None)()
            for step in range(_STEPS):
                for number, miniature in miniatures.items():
                    gradient = gradients[number][step].to(self._device)
                    miniature.grad = gradient.to_sparse(1) if isinstance(optimizer, SparseAdam) else gradient
                with hooks_held(global_step_hooks()):
                    optimizer.step()
        return {number: miniature.detach() for number, miniature in miniatures.items()}


def _copy_over(optimizer: Optimizer, stand_ins: dict[Tensor, nn.Parameter]) -> Any:
    """A copy with no hooks and no scheduler. `copy.deepcopy` would leave out a subclass's attributes."""
    family = family_of(optimizer)
    memo: dict[int, Any] = {id(own): object.__new__(type(own)) for own in family}
    memo |= {id(hooks): {} for own in family for hooks in step_hooks(own) if hooks}
    for own in family:
        memo |= {id(p): stand_ins.get(p, p) for group in own.param_groups for p in group["params"]}
        memo |= {id(value): value for value in vars(own).values() if isinstance(value, nn.Module)}
    for own in family:
        state = memo.setdefault(id(own.state), copy.copy(own.state))
        for parameter in [key for key in state if isinstance(key, Tensor) and key in own.state]:
            entry = state.pop(parameter)
            tensors = [leaf for leaf in tree_leaves(entry) if isinstance(leaf, Tensor) and leaf.ndim]
            # Adagrad makes its state in its constructor. Other state can be made again.
            if parameter in stand_ins and all(tensor.shape == parameter.shape for tensor in tensors):
                small = {id(tensor): torch.zeros_like(stand_ins[parameter]) for tensor in tensors}
                state[stand_ins[parameter]] = copy.deepcopy(entry, small)
    for own in family:
        attributes = {name: value for name, value in vars(own).items() if name != "step"}
        vars(memo[id(own)]).update(copy.deepcopy(attributes, memo))
    for group in memo[id(optimizer)].param_groups:
        # A warm-up starts at zero, where nothing would move.
        if isinstance(group.get("lr"), float | int):
            group["lr"] = max(group["lr"], _LEAST_RATE)
    return memo[id(optimizer)]
