"""The small sums of an update, which travel beside its gradients."""

import torch
from torch import Tensor

from safedist._runtime import world
from safedist._runtime.communication import Collective, finish, start_sum, sum_in_place


class Post:
    """With an accelerator each sum starts at once. On the CPU nothing could overlap, so they wait to go as one."""

    def __init__(self, device: torch.device) -> None:
        self._is_bundled = device.type == "cpu"
        self._waiting: list[Tensor] = []

    def send(self, numbers: Tensor) -> "Message":
        """They must be float64, and are summed in place."""
        if world.size() == 1:
            return Message(numbers, self, None)
        if self._is_bundled:
            self._waiting.append(numbers)
            return Message(numbers, self, None)
        return Message(numbers, self, start_sum(numbers, "hosts" if numbers.is_cpu else "gradients"))

    def deliver(self) -> None:
        if waiting := self._waiting:
            self._waiting, bundle = [], sum_in_place(torch.cat(waiting), "hosts")
            for numbers, sums in zip(waiting, bundle.split(list(map(len, waiting))), strict=True):
                numbers.copy_(sums)


class Message:
    def __init__(self, numbers: Tensor, post: Post, work: Collective | None) -> None:
        self._numbers, self._post, self._work = numbers, post, work

    def summed(self) -> Tensor:
        self._post.deliver()
        if self._work:
            finish(self._work)
            self._work = None
        return self._numbers
