"""The seam between an update and the ranks. What stands behind it here is one process."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from safedist._compat import Inventory, gradient_hooks_held
from safedist._parallel.forward_pass import Backward
from safedist._runtime.fingerprints import tensor_fingerprint
from safedist.config import TrainerConfig

Summary = TypeVar("Summary")


class Reducer:
    """Makes the gradients of some parameters, and sums them over the ranks."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self.parameters = parameters

    def begin(self) -> None:
        take_gradients(self.parameters)

    def backward(self, terms: Iterable[Tensor], *, is_last: bool = False, retain_graph: bool = False) -> None:
        """Adds this rank's gradients. The last backward of an update may start their sum."""
        # A hook is meant for the whole gradient, and gets it later.
        with gradient_hooks_held(self.parameters):
            Backward(terms).run(retain_graph=retain_graph)

    def start_sum(self) -> list[bool]:
        """Returns which parameters were idle on this rank."""
        return [parameter.grad is None for parameter in self.parameters]

    def wait(self) -> list[Tensor]:
        """Tensors that hold all the summed gradients, and may be changed in place."""
        return [parameter.grad for parameter in self.parameters if parameter.grad is not None]

    def on_all_ranks(self, holds: bool) -> bool:
        """Whether something that holds of this rank's summed gradients holds of them all."""
        return holds

    def hand_over(self, unused: list[bool], *, copy: bool = False) -> None:
        """Gives each parameter a gradient that its user may keep or change, or None if no rank used it."""


class Strategy:
    divides_state = divides_gradients = False
    """Whether a rank has only a share of the optimizer's state, and of the weights and their gradients."""

    def __init__(self, model: nn.Module, config: TrainerConfig, device: torch.device) -> None:
        self._model, self._config, self._device = model, config, device

    # The start.

    def check(self, optimizers: Mapping[str, Optimizer]) -> None:
        """Refuses those that it cannot work with."""

    def prepare(self) -> None:
        """Gives every rank the same model, on its device."""
        self._move_to_device()

    def _move_to_device(self) -> None:
        self._model.to(self._device)

    def running(self, optimizers: Mapping[str, Optimizer], average: nn.Module | None) -> AbstractContextManager[None]:
        """Surrounds all that uses the model, on every rank."""
        return nullcontext()

    def describe_state(self) -> str:
        return "all of the optimizer's state"

    # A pass.

    def stepping(self, inventory: Inventory) -> AbstractContextManager[object]:
        """Surrounds each `train_step`."""
        return nullcontext()

    def forward(self) -> AbstractContextManager[None]:
        """Surrounds each call of the loss, and of `eval_step`."""
        return nullcontext()

    def in_graph(self, parameter: Tensor) -> Tensor:
        """The tensor that forward uses for it."""
        return parameter

    @contextmanager
    def watching_gradients(
        self, parameters: list[nn.Parameter], summarise: Callable[[Tensor], Summary]
    ) -> Iterator[Callable[[], list[list[Summary]]]]:
        """For a rehearsal. The function takes away this rank's gradients, and summarises the parts of each."""
        yield lambda: [[] if own is None else [summarise(own)] for own in take_gradients(parameters)]

    def gathering_in_float64(self) -> AbstractContextManager[None]:
        """For a rehearsal, which can widen only the weights that are whole."""
        return nullcontext()

    def refuse_lost_writes(self, written: list[Tensor]) -> None:
        """`written` has the tensors that a loss has changed."""

    # An update.

    def reducer(self, parameters: list[nn.Parameter], has_idle_parameters: bool) -> Reducer:
        return Reducer(parameters)

    def clip(self, parameters: list[nn.Parameter]) -> Tensor | None:
        """Returns the norm of the gradients before clipping."""
        limit = self._config.max_grad_norm
        return None if limit is None else nn.utils.clip_grad_norm_(parameters, limit)

    def step(self, optimizer: Optimizer, *closure: Any) -> None:
        optimizer.step(*closure)

    def own_share(self, optimizer: Optimizer) -> AbstractContextManager[None]:
        """Surrounds whatever the optimizer does to the weights."""
        return nullcontext()

    def owned_among(self, parameters: list[Tensor]) -> set[Tensor]:
        """Those whose state this rank keeps, whole or in part."""
        return set(parameters)

    def keep_own_state(self, optimizer: Optimizer) -> None:
        """After the optimizer has been given all of it."""

    def fingerprint(self, parameter: Tensor) -> Tensor:
        """It differs between ranks whose values have come apart."""
        return tensor_fingerprint(parameter)


def held_by(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def take_gradients(parameters: Iterable[Tensor]) -> list[Tensor | None]:
    gradients = []
    for parameter in parameters:
        gradients.append(parameter.grad)
        parameter.grad = None
    return gradients


def put_gradients(parameters: Iterable[Tensor], gradients: Iterable[Tensor | None]) -> None:
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
