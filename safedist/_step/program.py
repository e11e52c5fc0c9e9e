"""What the user has given the trainer, which is all that a loss can reach."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from safedist._compat import Inventory
from safedist._parallel.strategy import Strategy
from safedist._runtime.memory import weights_fill_memory
from safedist._step.optimizers import Optimizers
from safedist.config import TrainerConfig


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class OwnState(NamedTuple):
    trainer: Any

    def state_dict(self) -> Any:
        return self.trainer.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self.trainer.load_state_dict(state)


@dataclass
class Program:
    config: TrainerConfig
    device: torch.device
    model: nn.Module
    strategy: Strategy
    optimizers: Optimizers
    trainer: Any
    tracked: Mapping[str, Any]
    side_effects: dict[str | None, Any] = field(default_factory=dict)
    """By optimizer, what rehearsals have seen its loss change."""
    _inventory: Inventory | None = None

    def inventory(self) -> Inventory:
        """The same object for as long as no module, parameter or buffer is added, removed or replaced."""
        models = list(self.modules.values())
        if self._inventory is None or not self._inventory.is_current(models):
            self._inventory = Inventory(*models)
        return self._inventory

    @property
    def modules(self) -> dict[str, nn.Module]:
        """The model under the empty name, and the tracked modules under theirs."""
        return {"": self.model} | {name: own for name, own in self.tracked.items() if isinstance(own, nn.Module)}

    def named_modules(self) -> list[tuple[str, nn.Module]]:
        return [pair for name, module in self.modules.items() for pair in module.named_modules(prefix=name)]

    def is_mostly_weights(self) -> bool:
        return weights_fill_memory(self.model, self.optimizers.by_name.values(), self.device)
