"""shard="optimizer": each parameter has an owner, which keeps its state, updates it, and sends it to the others.

The optimizer stays the user's own object, with its hooks and its scheduler. It only holds fewer parameters as it steps.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from safedist._compat import copy_all, hooks_held, step_hooks
from safedist._parallel.ddp import Replicated
from safedist._parallel.divisibility import family_of, holding, parameter_lists, refuse_indivisible
from safedist._parallel.strategy import held_by
from safedist._runtime import world
from safedist._runtime.communication import broadcast_in_place, bytes_of
from safedist._runtime.fingerprints import bits_of

_BYTES_IN_A_MESSAGE = 2**24
_traits_of = attrgetter("requires_grad", "dtype", "shape")


class _Broadcast:
    """Parameters of one owner and dtype, which travel together."""

    def __init__(self, parameters: list[Tensor], owner: int) -> None:
        self.parameters, self._owner = parameters, owner
        self._sizes = [parameter.numel() for parameter in parameters]
        width = 1 + parameters[0].is_complex()
        self._ends = torch.tensor(list(accumulate(self._sizes))).mul(width).sub(1).to(parameters[0].device)
        self._running_sums = torch.zeros_like(self._ends)

    def _flat(self) -> Tensor:
        flat = list(map(torch.ravel, self.parameters))
        return (torch.cat(flat) if len(flat) > 1 else flat[0]).detach()

    @torch.no_grad()
    def note_values(self) -> None:
        """The owner's values are about to cover any that a rank has changed by itself, and so hide the drift."""
        bits = bits_of(self._flat()).view(-1)
        is_one = len(self.parameters) == 1
        self._running_sums += bits.sum(dtype=bits.dtype) if is_one else bits.cumsum(0, dtype=bits.dtype)[self._ends]

    def checksums(self) -> Tensor:
        """For each parameter, of all values that have been noted."""
        kind = bits_of(self.parameters[0]).dtype
        return self._running_sums.diff(prepend=self._running_sums.new_zeros(1)).to(kind).long()

    @torch.no_grad()
    def send(self) -> None:
        flat = self._flat()
        broadcast_in_place(bytes_of(flat), self._owner, "gradients")
        if self._owner != world.rank() and flat.data_ptr() != self.parameters[0].data_ptr():
            copy_all(self.parameters, list(map(Tensor.view_as, flat.split(self._sizes), self.parameters)))


class _Partition(NamedTuple):
    """Of one optimizer's parameters."""

    made_for: Any
    own: list[list[Tensor]]
    """What this rank keeps of each of its lists."""
    messages: list[_Broadcast]


class Zero1(Replicated):
    divides_state = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._owners: dict[Tensor, int] = {}
        self._loads = [0] * world.size()
        self._divisions: dict[Optimizer, _Partition] = {}
        self._messages: dict[Tensor, tuple[_Broadcast, int]] = {}
        """For each parameter, its message and its place in that."""
        self._has_begun = False

    def check(self, optimizers: Mapping[str, Optimizer]) -> None:
        refuse_indivisible(optimizers, self._config.shard, self._device)

    @contextmanager
    def running(self, optimizers: Mapping[str, Optimizer], average: nn.Module | None) -> Iterator[None]:
        if not self._has_begun:
            self._has_begun = True
            held = [parameter for optimizer in optimizers.values() for parameter in held_by(optimizer)]
            self._assign(parameter for parameter in held if parameter.requires_grad)
            for optimizer in optimizers.values():
                self.keep_own_state(optimizer)
        yield

    def _assign(self, parameters: Iterable[Tensor]) -> None:
        """The largest first, each to the rank that has least. Every rank must give the same ones."""
        new = [p for p in dict.fromkeys(parameters) if p not in self._owners and self._has_one_owner(p)]
        for parameter in sorted(new, key=lambda parameter: -parameter.nbytes):
            owner = self._owners[parameter] = self._loads.index(min(self._loads))
            self._loads[owner] += parameter.nbytes

    def _has_one_owner(self, parameter: Tensor) -> bool:
        return not nn.parameter.is_lazy(parameter)

    def owned_among(self, parameters: list[Tensor]) -> set[Tensor]:
        self._assign(parameters)
        return {parameter for parameter in parameters if self._owners.get(parameter, world.rank()) == world.rank()}

    def keep_own_state(self, optimizer: Optimizer) -> None:
        # Only what all ranks know may decide on an owner, and they do not know each other's state.
        held = held_by(optimizer)
        self._assign(parameter for parameter in held if parameter.requires_grad)
        for own in family_of(optimizer):
            for parameter in (p for p in held if self._owners.get(p, world.rank()) != world.rank()):
                own.state.pop(parameter, None)

    def step(self, optimizer: Optimizer, *closure: Any) -> None:
        # A hook expects every gradient before the step, and every weight after it.
        before, after = (list(hooks.values()) for hooks in step_hooks(optimizer))
        for hook in before:
            hook(optimizer, (optimizer,), {})
        with hooks_held(step_hooks(optimizer)), self.own_share(optimizer):
            optimizer.step()
        for hook in after:
            hook(optimizer, (optimizer,), {})

    @contextmanager
    def own_share(self, optimizer: Optimizer) -> Iterator[None]:
        lists = parameter_lists(optimizer)
        division = self._division_of(optimizer, lists)
        for message in division.messages:
            message.note_values()
        with holding(lists, division.own):
            yield
        for message in division.messages:
            message.send()

    def _division_of(self, optimizer: Optimizer, lists: list[list[Tensor]]) -> _Partition:
        """Finding that nothing has changed takes no loop over the parameters in Python."""
        traits = [(list(map(id, held)), list(map(_traits_of, held))) for held in lists]
        if optimizer not in self._divisions or self._divisions[optimizer].made_for != traits:
            self.keep_own_state(optimizer)
            rank = world.rank()
            own = [[self._stand_in(p) for p in held if self._owners.get(p, rank) == rank] for held in lists]
            messages = self._in_messages([p for p in held_by(optimizer) if p in self._owners and p.numel()])
            self._messages |= {p: (message, n) for message in messages for n, p in enumerate(message.parameters)}
            self._divisions[optimizer] = _Partition(traits, own, messages)
        return self._divisions[optimizer]

    def _stand_in(self, parameter: Tensor) -> Tensor:
        """What the optimizer updates in its place."""
        return parameter

    def _in_messages(self, parameters: list[Tensor]) -> list[_Broadcast]:
        by_kind: dict[Any, list[list[Tensor]]] = {}
        for parameter in sorted(parameters, key=lambda parameter: parameter.nbytes):
            own = by_kind.setdefault((self._owners[parameter], parameter.dtype), [[]])
            if own[-1] and parameter.nbytes * (len(own[-1]) + 1) > _BYTES_IN_A_MESSAGE:
                own.append([])
            own[-1].append(parameter)
        return [_Broadcast(tensors, owner) for (owner, _), own in by_kind.items() for tensors in own]

    def fingerprint(self, parameter: Tensor) -> Tensor:
        message, place = self._messages.get(parameter, (None, 0))
        return super().fingerprint(parameter) + (message.checksums()[place] if message else 0)

    def describe_state(self) -> str:
        return f"about 1/{world.size()} of the optimizer's state"
