"""Aligned-MTL (Senushkin et al. 2023) on a matrix with a row for each task's gradient."""

import torch
from torch import Tensor
from torchjd.aggregation import AlignedMTLWeighting


def aligned_sum(gradients: Tensor) -> tuple[Tensor, float | None]:
    """The sum of the aligned gradients, and the cosine between the two tasks, or None if one has no gradient."""
    # In float32, a task 2,000 times weaker than the other would pass for a zero eigenvalue, and be dropped.
    gram = (gradients @ gradients.T).cpu().double()
    if not gram.isfinite().all():
        # An fp16 overflow. It has to reach the trainer, which skips the update.
        return gradients.sum(dim=0), None
    weights = AlignedMTLWeighting(pref_vector=torch.ones(len(gram), dtype=gram.dtype))(gram)
    norms = gram.diagonal().sqrt()
    cosine = float(gram[0, 1] / norms.prod()) if len(gram) == 2 and norms.all() else None
    return weights.to(gradients) @ gradients, cosine
