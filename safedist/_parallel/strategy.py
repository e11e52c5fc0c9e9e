"""The seam between an update and the ranks. What stands behind it here is one process."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from safedist._compat import Inventory, gradient_hooks_held
from safedist._parallel.tape import Backward
from safedist.config import TrainerConfig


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

    def hand_over(self, unused: list[bool], *, copy: bool = False) -> None:
        """Gives each parameter a gradient that its user may keep or change, or None if no rank used it."""


class Strategy:
    def __init__(self, model: nn.Module, config: TrainerConfig, device: torch.device) -> None:
        self._model, self._config, self._device = model, config, device

    def prepare(self) -> None:
        """Gives every rank the same model, on its device."""
        self._model.to(self._device)

    def stepping(self, inventory: Inventory) -> AbstractContextManager[object]:
        """Surrounds each `train_step`."""
        return nullcontext()

    def reducer(self, parameters: list[nn.Parameter], has_idle_parameters: bool) -> Reducer:
        return Reducer(parameters)

    def clip(self, parameters: list[nn.Parameter]) -> Tensor | None:
        """Returns the norm of the gradients before clipping."""
        limit = self._config.max_grad_norm
        return None if limit is None else nn.utils.clip_grad_norm_(parameters, limit)


def take_gradients(parameters: Iterable[Tensor]) -> list[Tensor | None]:
    gradients = []
    for parameter in parameters:
        gradients.append(parameter.grad)
        parameter.grad = None
    return gradients


def put_gradients(parameters: Iterable[Tensor], gradients: Iterable[Tensor | None]) -> None:
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
