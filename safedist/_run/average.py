"""The moving average of a model's weights and buffers."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim.swa_utils import get_ema_multi_avg_fn

from safedist._compat import is_sharded, local


class MovingAverage:
    """As `AveragedModel` with `use_buffers=True`, whose update would wait for the device."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        # The weight that an old-style weight norm has computed holds a graph, and cannot be copied.
        attributes = (value for module in model.modules() for value in vars(module).values())
        computed = {id(value): value.detach() for value in attributes if isinstance(value, Tensor) and value.grad_fn}
        self.model = copy.deepcopy(model, computed).eval()
        for parameter in self.model.parameters():
            parameter.requires_grad = False
        self._source, self._average, self._updates = model, get_ema_multi_avg_fn(decay), 0

    def restart(self) -> None:
        """Takes the model's values, as the next update will too."""
        self._updates = 0
        for average, tensor in self._pairs():
            average.detach().copy_(tensor.detach())

    @torch.no_grad()
    def update(self, applied: Tensor | None = None) -> None:
        if not self._updates:
            self.restart()
        else:
            by_kind: dict[Any, list[tuple[Tensor, Tensor]]] = {}
            for average, tensor in self._pairs():
                if average.dtype == torch.bool or average.layout != torch.strided:
                    average.copy_(tensor)
                else:
                    pair = (
                        (local(average), local(tensor))
                        if is_sharded(average) == is_sharded(tensor)
                        else (average, tensor)
                    )
                    by_kind.setdefault((average.device, average.dtype), []).append(pair)
            for pairs in by_kind.values():
                self._average([average for average, _ in pairs], [tensor for _, tensor in pairs], self._updates)
        self._updates += 1

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        """A tensor that has appeared, or changed its shape or dtype, starts its average anew."""
        averages, pairs = _tensors_of(self.model), []
        for name, tensor in _tensors_of(self._source).items():
            average = averages.get(name)
            if is_lazy(tensor):
                continue
            if average is None or is_lazy(average) or (average.shape, average.dtype) != (tensor.shape, tensor.dtype):
                average = self._replace(name, tensor)
            pairs += [] if average is None else [(average, tensor)]
        return pairs

    def _replace(self, name: str, tensor: Tensor) -> Tensor | None:
        path, _, own_name = name.rpartition(".")
        if (module := dict(self.model.named_modules()).get(path)) is None:
            return None
        value = tensor.detach().clone()
        if isinstance(tensor, nn.Parameter):
            setattr(module, own_name, nn.Parameter(value, requires_grad=False))
        else:
            module.register_buffer(own_name, value, persistent=name in self._source.state_dict())
        return getattr(module, own_name)

    @contextmanager
    def in_the_model(self) -> Iterator[None]:
        """The user's code, and any reference that it holds to a layer, then sees the average."""
        self.swap()
        try:
            yield
        finally:
            self.swap()

    def swap(self) -> None:
        """The model and the average exchange their values."""
        for average, tensor in self._pairs():
            # FSDP2 gathers from the memory that it was given, so rows are copied.
            kept = torch.empty_like(tensor).copy_(tensor.detach()) if is_sharded(tensor) else tensor.data
            tensor.data, average.data = average.data, kept

    def state_dict(self) -> dict[str, Any]:
        self._pairs()
        tensors = {name: tensor for name, tensor in _tensors_of(self.model).items() if not is_lazy(tensor)}
        return {"updates": self._updates, "tensors": tensors}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """A run that had no average starts one."""
        self.restart()
        if state:
            self._updates = state["updates"]
            for name, tensor in _tensors_of(self.model).items():
                if name in state["tensors"]:
                    tensor.detach().copy_(state["tensors"][name])


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return dict((*model.named_parameters(), *model.named_buffers()))
