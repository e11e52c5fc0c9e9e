"""How the rows of sharded blocks travel. A device does it well by itself, and a CPU needs help."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from safedist._compat import users_of_storage
from safedist._parallel.forward_pass import current_pass
from safedist._runtime.communication import exchange_shares

# FSDP2 holds two messages of weights, one of gradients, and their sum.
_MOST_BUFFERS = 4


class Transport:
    def __init__(self) -> None:
        self._buffers: list[tuple[Tensor, int]] = []
        """The latest last, each with the number of users that it has when it is free."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        """A CPU has no caching allocator. But a rehearsal would take a write to an old buffer for one of the loss."""
        if device.type != "cpu" or current_pass().mode == "rehearsal":
            return torch.empty(*size, dtype=dtype, device=device)
        for index, (buffer, users) in enumerate(self._buffers):
            if (buffer.shape, buffer.dtype, users_of_storage(buffer)) == (tuple(size), dtype, users):
                self._buffers.append(self._buffers.pop(index))
                return buffer.detach()
        # It may be first needed in an evaluation, and later in training.
        with torch.inference_mode(False):
            buffer = torch.empty(*size, dtype=dtype, device=device)
        self._buffers = [*self._buffers, (buffer, users_of_storage(buffer))][-_MOST_BUFFERS:]
        return buffer.detach()

    def free(self) -> None:
        self._buffers.clear()

    @torch.no_grad()
    def exchange(self, result: Tensor, own: Tensor, *, is_sum: bool) -> None:
        """Gathers the ranks' rows, or gives each rank the sum of its rows. Every rank calls this."""
        exchange_shares(dist.reduce_scatter_single if is_sum else dist.all_gather_single, result, own)
