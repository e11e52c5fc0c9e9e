"""Summing large CPU tensors through memory that the ranks of one machine share.

gloo sends them through the kernel's network stack even there, which costs several times as much.
"""

import mmap
import os
import uuid
from contextlib import suppress

import torch
from torch import Tensor

from safedist._runtime import world
from safedist._runtime.communication import gather_objects, gather_stacked
from safedist._runtime.watchdog import pid_namespace

LEAST_BYTES = 2**20
_SLOT_BYTES = 2**22
_MOST_RANKS = 8


class SharedMemory:
    """Each rank owns one slice of a tensor. It adds up the others' values for it, and they read the sum."""

    def __init__(self, buffers: list[Tensor]) -> None:
        self._buffers = buffers
        """Of each rank, with a slot for each slice."""

    def sum_in_place(self, tensor: Tensor) -> None:
        rank, size = world.rank(), world.size()
        others = [other for other in range(size) if other != rank]
        slots = [buffer.view(tensor.dtype).view(size, -1) for buffer in self._buffers]
        for segment in tensor.view(-1).split(slots[0].numel()):
            slices = segment.tensor_split(size)
            own = slices[rank]
            for other in others:
                slots[rank][other, : len(slices[other])] = slices[other]
            _meet()
            for other in others:
                own += slots[other][rank, : len(own)]
            slots[rank][rank, : len(own)] = own
            _meet()
            for other in others:
                slices[other].copy_(slots[other][other, : len(slices[other])])


def shared_memory() -> SharedMemory | None:
    """None unless every rank can map the memory of every other. Every rank calls this."""
    return world.once("shared memory", _connect)


def _connect() -> SharedMemory | None:
    size, mark = world.size() * _SLOT_BYTES, uuid.uuid4().bytes
    descriptor = None
    # Unlike a file in /dev/shm, it has no name to leave behind, and no container's small limit.
    with suppress(AttributeError, OSError):
        if world.size() <= _MOST_RANKS:
            descriptor = os.memfd_create("safedist")
            os.ftruncate(descriptor, size)
            os.pwrite(descriptor, mark, 0)
    try:
        places = gather_objects("shared memory", (pid_namespace(), os.getpid(), descriptor, mark))
        buffers = []
        with suppress(OSError, ValueError):
            for machine, pid, theirs, their_mark in places:
                if machine == pid_namespace() and theirs is not None:
                    with open(f"/proc/{pid}/fd/{theirs}", "r+b") as file:
                        memory = mmap.mmap(file.fileno(), size)
                    buffers += [torch.frombuffer(memory, dtype=torch.uint8)] * (memory[: len(mark)] == their_mark)
        return SharedMemory(buffers) if all(gather_objects("shared memory", len(buffers) == world.size())) else None
    finally:
        if descriptor is not None:
            os.close(descriptor)


def _meet() -> None:
    gather_stacked(torch.zeros(1), "graph")
