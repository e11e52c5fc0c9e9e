"""The moving average of a model's weights and buffers."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from safedist._compat import Inventory, add_all, copy_all, differences_of_all, is_sharded, local, multiply_all

Averaging = Callable[[Tensor, Tensor, float], Tensor]
"""Gives the next average from the last one, the present value and the decay."""


class _Group(NamedTuple):
    """Tensors of one device and dtype that move together."""

    rule: Averaging | None
    averages: list[Tensor]
    sources: list[Tensor]
    rounded: list[Tensor]
    """The average model's own tensors, where they have 16 bits and the averages are kept beside them."""


class MovingAverage:
    """Moves as `AveragedModel` with `use_buffers=True` does, but in at least float32, and leaves constants alone.

    It is false while it has no decay.
    """

    model: nn.Module

    def __init__(self, model: nn.Module, decay: float | None) -> None:
        self._source, self._decay, self._updates = model, 0.0, 0
        self._in_float32: dict[str, Tensor] = {}
        self._is_finite: dict[str, bool] = {}
        self._groups: list[_Group] = []
        self._seen: tuple[Inventory, list[Any]] | None = None
        self.set_decay(decay)

    def __bool__(self) -> bool:
        return hasattr(self, "model")

    def set_decay(self, decay: float | None) -> None:
        self._decay = decay or 0.0
        if decay is None:
            vars(self).pop("model", None)
        elif not self:
            self.model = _frozen_copy(self._source)

    def restart(self) -> None:
        """Takes the model's values, as the next update will too."""
        self._updates, self._in_float32, self._is_finite, self._seen = 0, {}, {}, None
        for _, average, tensor in self._pairs():
            average.detach().copy_(tensor.detach())

    @torch.no_grad()
    def update(self, applied: Tensor | None = None) -> None:
        """Where `applied` is 0 the average stays as it was. Nothing waits for the device."""
        if not self._updates:
            self.restart()
        else:
            for group in self._current_groups():
                self._move(group, applied)
        self._updates += 1

    def _move(self, group: _Group, applied: Tensor | None) -> None:
        rule, averages, sources, rounded = group
        if rule is None:
            changes = differences_of_all(sources, averages)
            multiply_all(changes, 1 - self._decay if applied is None else applied.to(averages[0]) * (1 - self._decay))
            add_all(averages, changes)
        elif averages[0].layout != torch.strided:
            list(map(Tensor.copy_, averages, sources))
        else:
            # Joined, the tensors cost a few kernels in all.
            last, present = (torch.cat(list(map(torch.flatten, own))) for own in (averages, sources))
            moved = rule(last, present.to(last.dtype), self._decay)
            moved = moved if applied is None else moved.where(applied.to(last.device, torch.bool), last)
            copy_all(averages, list(map(Tensor.view_as, moved.split(list(map(Tensor.numel, averages))), averages)))
        if rounded:
            copy_all(rounded, averages)

    def _current_groups(self) -> list[_Group]:
        """The modules are walked only if a tensor has been added, replaced, resized or moved."""
        models = [self._source, self.model]
        if self._seen and self._seen[0].is_current(models) and _forms_in(self._seen[0]) == self._seen[1]:
            return self._groups
        groups: dict[Any, _Group] = {}
        for name, own, tensor in (pairs := self._pairs()):
            rule, average = self._rule_for(name, tensor), self._widened(name, own)
            group = groups.setdefault((rule, own.device, own.dtype, own.layout), _Group(rule, [], [], []))
            group.averages.append(local(average))
            group.sources.append(local(tensor))
            group.rounded.extend([] if average is own else [local(own)])
        # FSDP2 may give a shard other memory, and a lazy tensor has no form yet.
        inventory = Inventory(*models)
        is_lasting = not any(is_sharded(own) for _, own, _ in pairs) and not any(map(is_lazy, _held_in(inventory)))
        self._groups, self._seen = list(groups.values()), (inventory, _forms_in(inventory)) if is_lasting else None
        return self._groups

    def _rule_for(self, name: str, tensor: Tensor) -> Averaging | None:
        """Finite parameters need none, and take the quickest way."""
        if tensor.layout != torch.strided or not (tensor.is_floating_point() or tensor.is_complex()):
            return _count if name.endswith("num_batches_tracked") else _latest
        if name not in self._is_finite:
            self._is_finite[name] = isinstance(tensor, nn.Parameter) and bool(local(tensor).isfinite().all())
        return None if self._is_finite[name] else _blend

    def _widened(self, name: str, own: Tensor) -> Tensor:
        """In 16 bits, a step of a thousandth of the way would round to nothing."""
        if own.dtype not in (torch.float16, torch.bfloat16) or own.layout != torch.strided:
            return own
        wide = self._in_float32.get(name)
        if wide is None or local(wide).shape != local(own).shape or is_sharded(wide) != is_sharded(own):
            wide = self._in_float32[name] = torch.empty_like(own.detach(), dtype=torch.float32)
            local(wide).copy_(local(own))
        return wide

    def _pairs(self) -> list[tuple[str, Tensor, Tensor]]:
        """A tensor that has appeared, or changed its shape or dtype, starts its average anew."""
        averages, pairs = _tensors_of(self.model), []
        for name, tensor in _tensors_of(self._source).items():
            average = averages.get(name)
            if is_lazy(tensor):
                continue
            if average is None or is_lazy(average) or (average.shape, average.dtype) != (tensor.shape, tensor.dtype):
                average = self._replace(name, tensor)
            pairs += [] if average is None else [(name, average, tensor)]
        return pairs

    def _replace(self, name: str, tensor: Tensor) -> Tensor | None:
        path, _, own_name = name.rpartition(".")
        if (module := dict(self.model.named_modules()).get(path)) is None:
            return None
        self._in_float32.pop(name, None)
        value = tensor.detach().clone()
        if isinstance(tensor, nn.Parameter):
            setattr(module, own_name, nn.Parameter(value, requires_grad=False))
        else:
            module.register_buffer(own_name, value, persistent=name in self._source.state_dict())
        return getattr(module, own_name)

    @contextmanager
    def in_the_model(self) -> Iterator[None]:
        """The user's code, and any reference that it holds to a layer, then sees the average."""
        self.swap()
        try:
            yield
        finally:
            self.swap()

    def swap(self) -> None:
        """The model and the average exchange their values."""
        for _, average, tensor in self._pairs():
            # FSDP2 gathers from the memory that it was given, so rows are copied.
            kept = torch.empty_like(tensor).copy_(tensor.detach()) if is_sharded(tensor) else tensor.data
            tensor.data, average.data = average.data, kept

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self._updates, "tensors": {name: self._widened(name, own) for name, own, _ in self._pairs()}}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """What the state lacks is taken from the model."""
        self.restart()
        if state:
            self._updates = state["updates"]
            for name, own, _ in self._pairs():
                if (saved := state["tensors"].get(name)) is not None:
                    self._widened(name, own).detach().copy_(saved)
                    own.detach().copy_(saved)


def _blend(last: Tensor, present: Tensor, decay: float) -> Tensor:
    moved = last.lerp(present, 1 - decay)
    # Between two infinities, as in a mask, arithmetic gives NaN.
    return moved.where(moved.isfinite(), present)


def _count(last: Tensor, present: Tensor, decay: float) -> Tensor:
    """Batch norm's count moves as in `AveragedModel`."""
    return present.where(last == present, (last * decay + present * (1 - decay)).to(last.dtype))


def _latest(last: Tensor, present: Tensor, decay: float) -> Tensor:
    """Nothing lies between two indices or two flags."""
    return present


def _frozen_copy(model: nn.Module) -> nn.Module:
    # The weight that an old-style weight norm has computed holds a graph, and cannot be copied.
    attributes = (value for module in model.modules() for value in vars(module).values())
    computed = {id(value): value.detach() for value in attributes if isinstance(value, Tensor) and value.grad_fn}
    twin = copy.deepcopy(model, computed).eval()
    for parameter in twin.parameters():
        parameter.requires_grad = False
    return twin


def _held_in(inventory: Inventory) -> list[Tensor]:
    return [*inventory.parameters, *inventory.buffer_values]


def _forms_in(inventory: Inventory) -> list[Any]:
    return list(map(attrgetter("shape", "dtype", "device"), _held_in(inventory)))


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return dict((*model.named_parameters(), *model.named_buffers()))
