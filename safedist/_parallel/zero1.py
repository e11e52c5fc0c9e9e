"""shard="optimizer": each parameter has an owner, which keeps its state, updates it, and sends it to the others.

The optimizer stays the user's own object, with its hooks and its scheduler. It only holds fewer parameters as it steps.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from safedist._compat import copy_all, hooks_held, step_hooks
from safedist._parallel.ddp import Replicated
from safedist._parallel.divisibility import family_of, holding, refuse_indivisible
from safedist._parallel.strategy import held_by
from safedist._runtime import world
from safedist._runtime.communication import broadcast_in_place, bytes_of
from safedist._runtime.fingerprints import quick_checksum

_BYTES_IN_A_MESSAGE = 2**22


class Owned(Replicated):
    divides_state = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._owners: dict[Tensor, int] = {}
        self._loads = [0] * world.size()
        self._checksums: dict[Tensor, Tensor] = {}

    def check(self, optimizers: Mapping[str, Optimizer]) -> None:
        refuse_indivisible(optimizers, self._config.shard, self._device)

    @contextmanager
    def running(self, optimizers: Mapping[str, Optimizer], average: nn.Module | None) -> Iterator[None]:
        if not self._owners:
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
        self._drop_others_state(optimizer)

    def _drop_others_state(self, optimizer: Optimizer) -> None:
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
        held = held_by(optimizer)
        self._drop_others_state(optimizer)
        shared = [parameter for parameter in held if parameter in self._owners]
        for parameter in shared:
            # The owner's values are about to cover any that a rank has changed by itself.
            self._checksums[parameter] = quick_checksum(parameter).add_(self._checksums.get(parameter, 0))
        with holding(optimizer, {p: p for p in held if self._owners.get(p, world.rank()) == world.rank()}):
            yield
        self._send(shared)

    @torch.no_grad()
    def _send(self, parameters: list[Tensor]) -> None:
        messages: dict[Any, list[list[Tensor]]] = {}
        for parameter in sorted(parameters, key=lambda parameter: parameter.nbytes):
            own = messages.setdefault((self._owners[parameter], parameter.dtype), [[]])
            if own[-1] and parameter.nbytes * (len(own[-1]) + 1) > _BYTES_IN_A_MESSAGE:
                own.append([])
            own[-1].append(parameter.detach())
        for (owner, _), own in messages.items():
            for tensors in own:
                is_direct = len(tensors) == 1 and tensors[0].is_contiguous()
                flat = tensors[0] if is_direct else torch.cat([tensor.reshape(-1) for tensor in tensors])
                broadcast_in_place(bytes_of(flat), owner, "gradients")
                if not is_direct and owner != world.rank():
                    parts = flat.split([tensor.numel() for tensor in tensors])
                    copy_all(tensors, [part.view_as(tensor) for part, tensor in zip(parts, tensors, strict=True)])

    def fingerprint(self, parameter: Tensor) -> Tensor:
        return super().fingerprint(parameter) + self._checksums.get(parameter, 0)

    def describe_state(self) -> str:
        return f"about 1/{world.size()} of the optimizer's state"
