"""Summing and gathering large CPU tensors through memory that the ranks of one machine share.

gloo sends them through the kernel's network stack even there, which costs several times as much.
"""

import ctypes
import mmap
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from safedist._runtime import world
from safedist._runtime.communication import gather_objects, gather_stacked
from safedist._runtime.mailboxes import WORK_HERE, Box, Mailboxes
from safedist._runtime.watchdog import pid_namespace

LEAST_BYTES = 2**20
_SLOT_BYTES = 2**22
_MOST_RANKS = 8


class SharedMemory:
    """Each rank owns one slice of a tensor. It adds up the others' values for it, and they read the sum."""

    def __init__(self, buffers: list[Tensor]) -> None:
        self._buffers = buffers
        """Of each rank, with a slot for each slice."""
        self._others = [other for other in range(world.size()) if other != world.rank()]

    def sum_in_place(self, tensor: Tensor) -> None:
        for segment in tensor.view(-1).split(world.size() * _SLOT_BYTES // tensor.itemsize):
            slices = segment.tensor_split(world.size())
            self._add_others(slices[world.rank()], slices)
            self._share(slices[world.rank()], slices)

    def gather(self, result: Tensor, own: Tensor) -> None:
        """As `all_gather_single`."""
        for piece, slices in _segments(own, result):
            slices[world.rank()].copy_(piece)
            _meet()
            self._share(piece, slices)

    def sum_and_scatter(self, result: Tensor, own: Tensor) -> None:
        """As `reduce_scatter_single`."""
        for piece, slices in _segments(result, own):
            self._add_others(piece.copy_(slices[world.rank()]), slices)
            _meet()

    # The ranks must meet between two calls of the same one of these, or a slot is written while it is read.

    def _add_others(self, total: Tensor, slices: Sequence[Tensor]) -> None:
        for other in self._others:
            self._slot(world.rank(), other, slices[other]).copy_(slices[other])
        _meet()
        for other in self._others:
            total += self._slot(other, world.rank(), total)

    def _share(self, own: Tensor, slices: Sequence[Tensor]) -> None:
        self._slot(world.rank(), world.rank(), own).copy_(own)
        _meet()
        for other in self._others:
            slices[other].copy_(self._slot(other, other, slices[other]))

    def _slot(self, writer: int, number: int, like: Tensor) -> Tensor:
        return self._buffers[writer][number * _SLOT_BYTES :][: like.nbytes].view(like.dtype)


def _segments(share: Tensor, whole: Tensor) -> Iterator[tuple[Tensor, Sequence[Tensor]]]:
    length = _SLOT_BYTES // share.itemsize
    for piece, rows in zip(share.view(-1).split(length), whole.view(world.size(), -1).split(length, 1), strict=True):
        yield piece, rows.unbind()


def shared_memory() -> SharedMemory | None:
    """None unless every rank can map the memory of every other. Every rank calls this."""
    return world.once("shared memory", _connect)


def _connect() -> SharedMemory | None:
    slots, mark = world.size() * _SLOT_BYTES, uuid.uuid4().bytes
    size = slots + ctypes.sizeof(Box)
    descriptor = None
    # Unlike a file in /dev/shm, it has no name to leave behind, and no container's small limit.
    with suppress(AttributeError, OSError):
        if world.size() <= _MOST_RANKS:
            descriptor = os.memfd_create("safedist")
            os.ftruncate(descriptor, size)
            os.pwrite(descriptor, mark, 0)
    try:
        places = gather_objects("shared memory", (pid_namespace(), os.getpid(), descriptor, mark))
        memories = []
        with suppress(OSError, ValueError):
            for machine, pid, theirs, their_mark in places:
                if machine == pid_namespace() and theirs is not None:
                    with open(f"/proc/{pid}/fd/{theirs}", "r+b") as file:
                        memory = mmap.mmap(file.fileno(), size)
                    memories += [memory] * (memory[: len(mark)] == their_mark)
        if not all(gather_objects("shared memory", len(memories) == world.size())):
            return None
        if WORK_HERE:
            boxes, pids = [Box.from_buffer(memory, slots) for memory in memories], [place[1] for place in places]
            world.once("mailboxes", lambda: Mailboxes(boxes, pids, world.rank()))
        return SharedMemory([torch.frombuffer(memory, dtype=torch.uint8) for memory in memories])
    finally:
        if descriptor is not None:
            os.close(descriptor)


def _meet() -> None:
    gather_stacked(torch.zeros(1, dtype=torch.uint8, device="cpu"), "graph")
