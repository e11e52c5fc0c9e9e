"""What a run is: named parts, each with `state_dict` and `load_state_dict`."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from safedist._data.feed import Feed
from safedist._parallel.strategy import Strategy
from safedist._run.average import MovingAverage
from safedist._run.kernels import deterministic_kernels
from safedist._run.model_changes import ModelChanges
from safedist._run.progress import Progress
from safedist._run.tracked import Tracked
from safedist._runtime import world
from safedist._runtime.memory import explaining_lack_of_memory
from safedist._runtime.randomness import RunStreams
from safedist._step.micro_batch_size import MicroBatchSize
from safedist._step.optimizer_state import OptimizerState
from safedist._step.optimizers import Optimizers
from safedist._step.plan import Plans
from safedist._step.program import OwnState, Program, Stateful
from safedist._step.whole_plan import WholePlan
from safedist.config import TrainerConfig
from safedist.errors import SafedistError


class Buffers(NamedTuple):
    """The model's own, again, for ranks that each keep theirs."""

    model: nn.Module

    def state_dict(self) -> dict[str, Tensor]:
        saved = self.model.state_dict()
        return {name: value for name, value in self.model.named_buffers() if name in saved and not is_lazy(value)}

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
    trainer: Any
    progress: Progress = field(default_factory=Progress)
    plans: Plans = field(default_factory=Plans)
    first_identity: dict[str, Any] | None = None
    failed_init: SafedistError | None = None
    """Why `init_from` gave no weights. It is raised only if no checkpoint gives them either."""

    def __post_init__(self) -> None:
        self.own, self.whole = OwnState(self.trainer), WholePlan(self.config)
        self.changes = ModelChanges(self.model)
        self.streams = RunStreams(self.config.seed, self.device, world.rank(), lambda: self.progress.step)
        self.tracked, self.micro_batch_size = Tracked(self.device), MicroBatchSize(self.config.micro_batch_size)
        self.program = Program(
            self.config, self.device, self.model, self.strategy, self.optimizers, self.trainer, self.tracked.objects
        )
        self.average = MovingAverage(self.model, self.config.ema_decay)
        self.optimizer_state = OptimizerState(self.optimizers, self.model, self.config.resume_settings)

    def parts(self) -> dict[str, Stateful]:
        """All but the weights, in the order in which they are loaded."""
        return {
            "changes": self.changes,
            "buffers": Buffers(self.model),
            "progress": self.progress,
            "histories": self.plans,
            "optimizers": self.optimizer_state,
            **({"ema": self.average} if self.average else {}),
            "tracked": self.tracked,
            "own": self.own,
            "pieces": self.micro_batch_size,
            "whole_batch": self.whole,
            "data": self.feed,
            "random": self.streams,
        }

    @contextmanager
    def running(self) -> Iterator[None]:
        """Every rank enters this before it uses the model."""
        if self.failed_init:
            raise self.failed_init
        with (
            deterministic_kernels() if self.config.deterministic else nullcontext(),
            explaining_lack_of_memory(self.config, self.program.is_mostly_weights),
            self.strategy.running(self.optimizers.by_name, self.average.model if self.average else None),
        ):
            yield

    def overrides(self, method: str) -> bool:
        """Whether the user's trainer has one of its own."""
        code = getattr(getattr(self.trainer, method), "__code__", None)
        return code is None or code.co_qualname != f"SafeTrainer.{method}"

    def identity(self) -> dict[str, Any]:
        """What a program must share with a run to resume it."""
        return {"seed": self.config.seed, **self.feed.identity, **self.optimizers.identity()}

    def begin(self) -> None:
        """Notes how the program has built things, before the first `fit` changes them."""
        self.changes.begin()
        self.optimizer_state.begin()
        self.first_identity = self.first_identity or self.identity()

    def follow_loader(self) -> bool:
        """Returns whether the trainer has been given another."""
        if self.trainer.train_loader is self.feed.loader:
            return False
        self.feed.close()
        loader, config = self.trainer.train_loader, self.config
        self.feed = Feed(
            "train_loader", loader, config.seed, self.device, training=True, resume_settings=config.resume_settings
        )
        return True
