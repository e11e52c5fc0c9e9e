"""Cosine similarities, without the whole matrix or a second copy of the gallery in memory."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

_SIMILARITIES_AT_ONCE = 2**24
_GALLERY_ROWS_AT_ONCE = 2048


def similarity_rows(queries: Tensor, gallery: Sequence[Tensor]) -> Iterator[np.ndarray]:
    """Each query's dot products with a gallery that comes in pieces. A row is valid only until the next is taken."""
    size, features = sum(map(len, gallery)), queries.shape[1]
    # Each block reads the whole gallery, so a large one gets larger blocks, of up to half its own memory.
    blocks = queries.split(max(_SIMILARITIES_AT_ONCE // size, features // 2, 1))
    # Both buffers are used again and again, since fresh pages are slow to touch.
    products, joined = queries.new_empty(len(blocks[0]), size), queries.new_empty(_GALLERY_ROWS_AT_ONCE, features)
    slabs = _regrouped(gallery)
    for block in blocks:
        rows = products[: len(block)]
        for pieces, columns in zip(slabs, rows.split(_GALLERY_ROWS_AT_ONCE, dim=1), strict=True):
            _multiply(block, pieces, joined[: columns.shape[1]], out=columns)
        yield from rows.cpu().numpy()


def _multiply(queries: Tensor, pieces: list[Tensor], slab: Tensor, out: Tensor) -> None:
    if not queries.is_cpu:
        out.copy_(queries @ torch.cat(pieces, out=slab).T)
        return
    # On AMD processors NumPy's matrix product takes little more than half the time of torch's. NumPy joins the pieces
    # too, because torch's threads would still be spinning when its own start.
    joined = np.concatenate([piece.numpy() for piece in pieces], out=slab.numpy())
    np.matmul(queries.numpy(), joined.T, out=out.numpy())


def _regrouped(pieces: Sequence[Tensor]) -> list[list[Tensor]]:
    """Slabs of one size. The pieces follow the number of ranks, and the products' rounding must not."""
    slabs: list[list[Tensor]] = []
    room = 0
    for piece in pieces:
        while len(piece):
            if not room:
                slabs.append([])
                room = _GALLERY_ROWS_AT_ONCE
            taken, piece = piece[:room], piece[room:]
            slabs[-1].append(taken)
            room -= len(taken)
    return slabs
