"""Undoing what forward and backward passes did."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from safedist._gradients.inventory import Inventory
from safedist._runtime.randomness import capture_streams, restore_streams


class Rewind:
    """The model's buffers and the random streams, as they are now."""

    def __init__(self, inventory: Inventory, device: torch.device) -> None:
        self._buffers, self._device = inventory.buffers, device
        self._values = [buffer.detach().clone() for _, _, buffer in self._buffers]
        self._streams = capture_streams(device)

    def restore_buffers(self) -> None:
        for (owner, name, buffer), value in zip(self._buffers, self._values, strict=True):
            owner[name] = buffer
            # Through .data, because a graph that was built before `optimize` may have saved the buffer.
            if buffer.shape != value.shape or buffer.layout != torch.strided:
                buffer.data = value.clone()
            elif not torch.equal(buffer, value):
                buffer.data.copy_(value)

    def restore(self) -> None:
        self.restore_buffers()
        restore_streams(self._streams, self._device)


def take_gradients(parameters: Iterable[Tensor]) -> list[Tensor | None]:
    gradients = []
    for parameter in parameters:
        gradients.append(parameter.grad)
        parameter.grad = None
    return gradients


def put_gradients(parameters: Iterable[Tensor], gradients: Iterable[Tensor | None]) -> None:
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient


@contextmanager
def gradients_set_aside(parameters: list[nn.Parameter]) -> Iterator[None]:
    gradients = take_gradients(parameters)
    try:
        yield
    finally:
        put_gradients(parameters, gradients)


@contextmanager
def leaving_no_trace(model: nn.Module, device: torch.device) -> Iterator[None]:
    rewind = Rewind(Inventory(model), device)
    try:
        # Compiled graphs cannot be traced op by op, nor go through backward twice.
        with gradients_set_aside(list(model.parameters())), uncompiled():
            yield
    finally:
        rewind.restore()


@contextmanager
def uncompiled() -> Iterator[None]:
    with torch.compiler.set_stance("force_eager"):
        yield


@contextmanager
def weights_preserved(model: nn.Module) -> Iterator[None]:
    """A train_step may clamp weights, average them, freeze them or switch modes."""
    weights = [(value, value.detach().to("cpu", copy=True), value.requires_grad) for value in model.parameters()]
    modes = [(module, module.training) for module in model.modules()]
    try:
        yield
    finally:
        for parameter, value, requires_grad in weights:
            parameter.requires_grad_(requires_grad).data.copy_(value)
        for module, training in modes:
            module.training = training
