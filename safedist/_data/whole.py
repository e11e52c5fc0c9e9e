"""Putting a global batch together on every rank, from what each has loaded."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from safedist._data.cutting import join
from safedist._data.parts import Part, Place, failed_part
from safedist._data.walking import map_tensors, tensors_in
from safedist._runtime import world
from safedist._runtime.communication import bytes_of, can_travel, gather_objects, gather_stacked
from safedist._runtime.randomness import capture_streams, restore_streams, streams_preserved
from safedist.errors import SafedistError

Division = Literal["split", "whole", "in turn"]
"""Who gets a batch: each rank a part, each rank all of it, or one rank after the other."""


class Samples:
    """Samples that wait to be collated. It is no container, so that nothing pins or moves it."""

    def __init__(self, items: list[Any], failure: str | None = None) -> None:
        self.items, self.streams = items, capture_streams()
        self.failure = failure
        """Why this rank could not collate them by themselves."""


class Finished:
    """A global batch that needs nothing from other ranks."""

    def __init__(self, batch: Any) -> None:
        self.batch = batch


class CollateError(SafedistError):
    """`collate_fn` has failed on a part, and may still take the whole batch."""


def rows_of(place: Place, division: Division, number: int, total: int) -> tuple[range, range]:
    """Returns this rank's samples of the batch with that number, and those that it loads."""
    if division == "in turn":
        rows = range(total if number % place.world_size == place.rank else 0)
        return rows, rows
    return place.span(total), place.to_load(total)


def collated(collate: Callable[[list[Any]], Any], everyones: list[Samples]) -> Any:
    """One process collates under the random streams that its last sample has left."""
    with streams_preserved():
        restore_streams(next(own.streams for own in reversed(everyones) if own.items))
        try:
            return collate([item for own in everyones for item in own.items])
        except Exception as error:
            raise SafedistError(f"on rank {world.rank()}, {failed_part('collating a batch', error).failure}") from None


def joined_parts(part: Part) -> Any:
    """Joins the ranks' finished parts. Raises ValueError on all unless each field has a row for each sample."""
    tensors = tensors_in(part.batch)
    # Tensors travel on their device, and only the rest of the batch between the hosts.
    has_rows = all(own.ndim and len(own) == max(part.samples, 1) and own.layout == torch.strided for own in tensors)
    outline = map_tensors(lambda own: torch.empty(len(own), 0), part.batch) if has_rows else part.batch
    layout = [(own.dtype, own.shape[1:], own.device.type) for own in tensors] if has_rows else None
    can_go = can_travel(outline) and not any(own.grad_fn for own in tensors)
    sizes, layouts, outlines, able = zip(
        *gather_objects("the parts of a batch", (part.samples, layout, outline if can_go else None, can_go)),
        strict=True,
    )
    if not all(able):
        raise ValueError("it holds a graph, or cannot be sent to another rank")

    def joined(batches: Any) -> Any:
        return join([own for own, size in zip(batches, sizes, strict=True) if size], list(filter(None, sizes)))

    if layout is None or any(other != layout for other in layouts) or len(tensors_in(joined(outlines))) != len(tensors):
        return joined(gather_objects("the parts of a batch", part.batch))
    gathered = iter([gather_along(own[: part.samples], 0, list(sizes)) for own in tensors])
    return map_tensors(lambda _: next(gathered), joined(outlines))


def gather_along(own: Tensor, axis: int, sizes: list[int]) -> Tensor:
    """Returns all ranks' rows along an axis. Every rank knows each one's number of rows."""
    shape = [*own.shape[:axis], max(sizes), *own.shape[axis + 1 :]]
    if len(sizes) == 1 or 0 in shape:
        stacked = own.new_empty(len(sizes), *shape)
    else:
        padded = own if own.shape[axis] == max(sizes) else own.new_zeros(shape)
        if padded is not own:
            padded.narrow(axis, 0, own.shape[axis]).copy_(own)
        # Bytes travel whatever their dtype.
        stacked = gather_stacked(bytes_of(padded), "graph").view(own.dtype).view(-1, *shape)
    rows = [theirs.narrow(axis, 0, size) for theirs, size in zip(stacked, sizes, strict=True)]
    # The dry run follows values from one operation to the next, and a message is none.
    rows[world.rank()] = own
    is_channels_last = not own.is_contiguous() and own.is_contiguous(memory_format=torch.channels_last)
    layout = torch.channels_last if is_channels_last else torch.contiguous_format
    return torch.cat(rows, axis).contiguous(memory_format=layout)
