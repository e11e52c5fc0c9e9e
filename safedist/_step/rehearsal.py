"""Running the loss an extra time, and leaving no trace of it."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from safedist._compat import Inventory, gradient_hooks_held, tree_map_only
from safedist._parallel.strategy import put_gradients, take_gradients
from safedist._runtime.activity import now, phase
from safedist._runtime.fingerprints import fingerprint
from safedist._runtime.randomness import capture_streams, restore_streams
from safedist._state import RunState


class Snapshot:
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


@contextmanager
def rehearsal(state: RunState) -> Iterator[None]:
    inventory = Inventory(state.model)
    snapshot, parameters = Snapshot(inventory, state.device), list(dict.fromkeys(inventory.parameters))
    own = copy.deepcopy(tree_map_only(Tensor, Tensor.detach, state.own.state_dict()))
    weights = [(value, value.detach().to("cpu", copy=True), value.requires_grad) for value in parameters]
    modes = [(module, module.training) for module in state.model.modules()]
    gradients = take_gradients(parameters)
    try:
        with phase(now.phase, mode="rehearsal"), gradient_hooks_held(parameters):
            yield
    finally:
        for parameter, value, requires_grad in weights:
            parameter.requires_grad_(requires_grad).data.copy_(value)
        for module, training in modes:
            module.training = training
        put_gradients(parameters, gradients)
        snapshot.restore()
        if fingerprint(own) != fingerprint(state.own.state_dict()):
            state.own.load_state_dict(own)


@contextmanager
def uncompiled() -> Iterator[None]:
    """Compiled graphs cannot be traced op by op, nor go through backward twice."""
    with torch.compiler.set_stance("force_eager"):
        yield
