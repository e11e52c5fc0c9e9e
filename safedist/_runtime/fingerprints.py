"""Telling whether two ranks, or two passes, hold the same values."""

import zlib
from collections.abc import Mapping
from functools import cache, reduce
from typing import Any

import numpy as np
import torch

from safedist._compat import local, tree_leaves

_CHUNK = 2**18
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@cache
def _multipliers(device: torch.device) -> torch.Tensor:
    # Odd, so that no change to a single element cancels.
    return (torch.randint(2**62, (_CHUNK,), generator=torch.Generator().manual_seed(0)) * 2 + 1).to(device)


def tensor_fingerprint(tensor: torch.Tensor) -> torch.Tensor:
    """A weighted sum of the tensor's bits, which is exact in any order of summation and stays on its device."""
    values = (tensor.int_repr() if tensor.is_quantized else tensor.detach().to_dense()).resolve_conj()
    values = torch.view_as_real(values) if values.is_complex() else values
    values = values.reshape(-1)
    if values.nbytes % 8 == 0 and len(values):
        # Whole words need no cast, and are fewer.
        is_aligned = values.stride(0) == 1 and values.storage_offset() * values.element_size() % 8 == 0
        bits = (values if is_aligned else values.clone(memory_format=torch.contiguous_format)).view(torch.int64)
    else:
        bits = values.view(_INTEGERS[values.element_size()])
    chunks = bits.split(_CHUNK) if len(bits) > _CHUNK else [bits]
    sums = ((chunk * _multipliers(bits.device)[: len(chunk)]).sum() for chunk in chunks)
    return reduce(lambda total, own: total * 31 + own, sums)


def bits_of(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a view of it as integers."""
    values = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
    return values.view(_INTEGERS[values.element_size()])


def quick_checksum(tensor: torch.Tensor) -> torch.Tensor:
    """The plain sum of its bits. It misses a change of order, but reads the memory once and writes none."""
    return (bits := bits_of(tensor)).sum(dtype=bits.dtype).long()


def is_near(tensor: torch.Tensor, reference: torch.Tensor, share: float) -> bool:
    """Says whether no element is further off than a share of the reference's largest finite one."""
    if tensor.shape != reference.shape or not (tensor.is_floating_point() or tensor.is_complex()) or not tensor.numel():
        return torch.equal(tensor, reference)
    return not ((tensor.detach() - reference).abs() > share * reference.abs().nan_to_num(0, 0, 0).max()).any()


def fingerprint(value: Any) -> int:
    """A 32-bit number for nested containers. Objects that are not tensors, arrays, numbers or text are passed over."""
    digest = 0
    for leaf in tree_leaves(value):
        if isinstance(leaf, torch.Tensor):
            leaf = int(tensor_fingerprint(local(leaf)))
        elif isinstance(leaf, Mapping):
            # torch's pytrees open only the mappings that they know, and a tokenizer's output is not one.
            leaf = fingerprint(dict(leaf))
        if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype != object:
            digest = zlib.crc32(leaf.tobytes(), digest)
        elif isinstance(leaf, int | float | str | bytes):
            digest = zlib.crc32(repr(leaf).encode(), digest)
    return digest
