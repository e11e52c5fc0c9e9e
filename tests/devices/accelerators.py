"""Ranks on an accelerator: the simulated one, or CUDA."""

from typing import NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from tests.ranks import Ranks


class Accelerator(NamedTuple):
    name: str
    pools: dict[int, Ranks]

    def run(self, function, *args, ranks=2):
        """Each rank's result, with its tensors on the CPU."""
        return self.pools[ranks].run(brought_to_cpu, function, *args, time_limit=300)


def brought_to_cpu(function, *args):
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, function(*args))
