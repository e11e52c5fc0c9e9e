"""What a run is: named parts, each with `state_dict` and `load_state_dict`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from safedist._data.feed import Feed
from safedist._parallel.strategy import Strategy
from safedist._progress import Progress
from safedist._runtime.randomness import RunStreams
from safedist._step.history import Histories
from safedist._step.optimizers import Optimizers
from safedist.config import TrainerConfig


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class OwnState(NamedTuple):
    """The two methods of the user's trainer."""

    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], None]


class Buffers(NamedTuple):
    """The model's own, again, for ranks that each keep theirs."""

    model: nn.Module

    def state_dict(self) -> dict[str, Tensor]:
        saved = self.model.state_dict()
        return {name: value for name, value in self.model.named_buffers() if name in saved}

    def load_state_dict(self, state: dict[str, Tensor] | None) -> None:
        for name, value in (state or {}).items():
            self.model.get_buffer(name).detach().copy_(value)


@dataclass
class RunState:
    config: TrainerConfig
    device: torch.device
    model: nn.Module
    strategy: Strategy
    optimizers: Optimizers
    feed: Feed
    own: OwnState
    streams: RunStreams
    progress: Progress = field(default_factory=Progress)
    histories: Histories = field(default_factory=Histories)

    def parts(self) -> dict[str, Stateful]:
        """All but the weights, in the order in which they are loaded."""
        return {
            "buffers": Buffers(self.model),
            "progress": self.progress,
            "histories": self.histories,
            "optimizers": self.optimizers,
            "own": self.own,
            "random": self.streams,
        }

    def identity(self) -> dict[str, Any]:
        """What a program must share with a run to resume it."""
        return {"seed": self.config.seed, **self.feed.identity, **self.optimizers.identity()}
