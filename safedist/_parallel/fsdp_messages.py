"""The memory of FSDP2's messages. An accelerator's allocator uses it again by itself, and the host's does not."""

from collections.abc import Sequence

import torch
from torch import Tensor

from safedist._compat import users_of_storage
from safedist._parallel.forward_pass import current_pass
from safedist._runtime.tuning import trim_heap_at_new_peak

# FSDP2 holds two messages of weights, one of gradients and their sum, and the exchange needs one to work in.
_MOST_BUFFERS = 5
_LEAST_ELEMENTS = 2**18


class Messages:
    def __init__(self) -> None:
        self.buffers: list[tuple[Tensor, int]] = []
        """The latest last, each with the number of users that it has when it is free."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        is_large = device.type == "cpu" and size[0] >= _LEAST_ELEMENTS
        if is_large:
            trim_heap_at_new_peak()
        # A rehearsal would take a write to an old buffer for one of the loss.
        if not is_large or current_pass().mode != "real" or torch.is_inference_mode_enabled():
            return torch.empty(*size, dtype=dtype, device=device)
        for index, (buffer, users) in enumerate(self.buffers):
            if (buffer.shape, buffer.dtype, users_of_storage(buffer)) == (tuple(size), dtype, users):
                self.buffers.append(self.buffers.pop(index))
                return buffer.detach()
        buffer = torch.empty(*size, dtype=dtype, device=device)
        self.buffers = [*self.buffers, (buffer, users_of_storage(buffer))][-_MOST_BUFFERS:]
        return buffer.detach()

    def scratch_for(self, whole: Tensor) -> Tensor | None:
        """For a large message gloo would allocate its own in each call. All ranks get one, or none does."""
        is_large = whole.is_cpu and len(whole) >= _LEAST_ELEMENTS
        return self.allocate(whole.shape, dtype=whole.dtype, device=whole.device) if is_large else None
