"""Objects outside the model that belong to the run, such as a teacher or a loss with a state."""

from typing import Any

import torch
from torch import nn

from safedist._runtime.activity import phase
from safedist._runtime.communication import copy_from_first_rank, require_agreement
from safedist.errors import SafedistError


class Tracked:
    def __init__(self, device: torch.device) -> None:
        self.objects: dict[str, Any] = {}
        self.modules: dict[str, nn.Module] = {}
        self._device = device
        self._unclaimed: dict[str, Any] = {}
        """From a checkpoint, for objects that the program tracks only once the run is under way."""

    def add(self, objects: dict[str, Any]) -> None:
        for name, value in objects.items():
            if not all(callable(getattr(value, method, None)) for method in ("state_dict", "load_state_dict")):
                raise SafedistError(
                    f"track was given {name}, a {type(value).__name__}, which lacks state_dict or load_state_dict.\n"
                    "Give it both, or return its value from the trainer's own state_dict."
                )
        with phase("in track"):
            modules = {name: value.to(self._device) for name, value in objects.items() if isinstance(value, nn.Module)}
            together = nn.ModuleList(modules.values())
            tensors = [tensor for tensor in (*together.parameters(), *together.buffers()) if not tensor.is_sparse]
            facts = {name: type(value).__name__ for name, value in objects.items()}
            shapes = {"their shapes": repr([list(tensor.shape) for tensor in tensors])}
            require_agreement("the tracked objects", facts | shapes, "Track the same ones on every rank.")
            copy_from_first_rank(tensors, self._device)
        self.objects |= objects
        self.modules = {name: value for name, value in self.objects.items() if isinstance(value, nn.Module)}
        self.load_state_dict(self._unclaimed)

    def state_dict(self) -> dict[str, Any]:
        return self._unclaimed | {name: value.state_dict() for name, value in self.objects.items()}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        state = state or {}
        for name in (name for name in self.objects if name in state):
            try:
                self.objects[name].load_state_dict(state[name])
            except RuntimeError as error:
                raise SafedistError(f"the tracked object {name} does not fit its saved state: {error}") from None
        self._unclaimed = {name: value for name, value in state.items() if name not in self.objects}
