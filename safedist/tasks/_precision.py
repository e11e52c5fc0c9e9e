"""Leaving half precision for the arithmetic that needs more."""

import torch
from torch import Tensor


def at_least_float32(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))
