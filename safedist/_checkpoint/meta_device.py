"""Giving a model that was built on the meta device its values from `init_from`, so that it need not fit the host."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from safedist._checkpoint.values import fetched
from safedist._compat import share_gradient_hooks
from safedist._runtime import world
from safedist._runtime.communication import copy_from_first_rank
from safedist._wording import listing
from safedist.errors import SafedistError


def meta_tensors(model: nn.Module) -> dict[str, Tensor]:
    """A tensor that is tied stands under each of its names."""
    tensors = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    return {name: tensor for name, tensor in tensors if tensor.is_meta}


class MetaValues:
    """Rank 0 has the weights, still in their files. It reads one tensor at a time, and sends it to the others."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model, self._device = model, device
        self._sources: dict[str, Any] = {}
        tensors = meta_tensors(model)
        if tensors and (unsaved := sorted(tensors.keys() - model.state_dict().keys())):
            raise SafedistError(
                f"the model was built on the meta device, and no file can give it {listing(unsaved, most=4)}.\n"
                "Build it under accelerate's init_empty_weights(), which leaves buffers on the CPU."
            )

    def take(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        """Keeps the weights of the meta tensors, and returns the others."""
        tensors = meta_tensors(self._model)
        found = {id(tensor): weights[name] for name, tensor in tensors.items() if name in weights}
        if lacking := [name for name, tensor in tensors.items() if id(tensor) not in found]:
            raise SafedistError(
                f"the model was built on the meta device, and init_from has no values for {listing(lacking, most=4)}.\n"
                "Set init_from to weights that hold them, or build those modules on the CPU."
            )
        self._sources = {name: found[id(tensor)] for name, tensor in tensors.items()}
        return {name: value for name, value in weights.items() if name not in tensors}

    def give(self, strategy: Any) -> None:
        """Every rank calls this. A block gets its values only as it is sharded, so the model is never whole."""
        if tensors := meta_tensors(self._model):
            waiting = strategy.waiting_parameters() if strategy.divides_gradients else set()
            self._materialise({name: tensor for name, tensor in tensors.items() if tensor not in waiting})
            if waiting:
                strategy.materialise = self._materialise

    @torch.no_grad()
    def _materialise(self, tensors: Mapping[str, Tensor]) -> None:
        """The objects stay, since the optimizer holds them."""
        for name, tensor in tensors.items():
            if not tensor.is_meta:
                continue
            # Without a source, a checkpoint is about to give the values.
            values = torch.zeros_like(tensor, device="cpu")
            if world.rank() == 0 and name in self._sources:
                values.copy_(fetched(self._sources[name]))
            copy_from_first_rank([values], self._device)
            real = nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values
            vars(real).update(vars(tensor))
            share_gradient_hooks(tensor, real)
            torch.utils.swap_tensors(tensor, real)
