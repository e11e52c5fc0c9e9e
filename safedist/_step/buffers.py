"""A copy of a model's buffers, from which the device itself can undo what a skipped update has done to them."""

from operator import attrgetter

import torch
from torch import Tensor

from safedist._compat import Inventory, copy_all
from safedist._runtime.saved_state import is_writable

_layout_of = attrgetter("dtype", "shape")


class BufferCopy:
    """It is kept from step to step, and costs a few launches for each dtype, however many buffers there are."""

    def __init__(self, inventory: Inventory) -> None:
        # Any buffer may be resized in place, but for batch norm's statistics.
        self._inventory, self._layouts = inventory, list(map(_layout_of, inventory.other_buffers))
        by_kind: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}
        for buffer in filter(is_writable, inventory.buffer_values):
            by_kind.setdefault((buffer.dtype, buffer.device), []).append(buffer)
        self._groups = [(own, _Flat(own), _Flat(own)) for own in by_kind.values()]

    @staticmethod
    def can_hold(buffers: list[Tensor], device: torch.device) -> bool:
        return all(
            type(own) is Tensor and own.layout == torch.strided and not own.is_quantized and own.device == device
            for own in buffers
        )

    def fits(self, inventory: Inventory) -> bool:
        return inventory is self._inventory and list(map(_layout_of, inventory.other_buffers)) == self._layouts

    @torch.no_grad()
    def take(self) -> None:
        for buffers, before, _ in self._groups:
            copy_all(before.views, buffers)

    @torch.no_grad()
    def restore(self) -> None:
        for buffer, (dtype, shape) in zip(self._inventory.other_buffers, self._layouts, strict=True):
            if _layout_of(buffer) != (dtype, shape):
                buffer.data = buffer.new_empty(shape, dtype=dtype)
        for buffers, before, _ in self._groups:
            # Through .data, because a graph that was built before `optimize` may have saved the tensor.
            copy_all([buffer.data for buffer in buffers], before.views)

    @torch.no_grad()
    def restore_if(self, condition: Tensor) -> None:
        for buffers, before, after in self._groups:
            copy_all(after.views, buffers)
            torch.where(condition, before.whole, after.whole, out=after.whole)
            copy_all(buffers, after.views)


class _Flat:
    def __init__(self, likes: list[Tensor]) -> None:
        sizes = [like.numel() for like in likes]
        self.whole = likes[0].detach().new_empty(sum(sizes))
        self.views = [part.view(like.shape) for part, like in zip(self.whole.split(sizes), likes, strict=True)]
