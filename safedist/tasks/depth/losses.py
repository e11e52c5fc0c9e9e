"""The scale-invariant loss of Eigen et al. (2014), in the form of BTS (Lee et al. 2019)."""

import torch
from torch import Tensor

from safedist import all_sum


def scale_invariant_loss(estimate: Tensor, truth: Tensor, variance_focus: float = 0.85) -> Tensor:
    """The loss over the global batch's pixels whose truth is above zero; zero if there are none."""
    valid = truth > 0
    error = estimate.where(valid, 1.0).log() - truth.where(valid, 1.0).log()
    count, total, squares = all_sum(torch.stack([valid.sum().to(error.dtype), error.sum(), error.square().sum()]))
    pixels = count.clamp_min(1)
    variance = squares / pixels - variance_focus * (total / pixels) ** 2
    # The root's slope at zero is infinite, which would turn a batch without depth into NaN gradients.
    return 10 * variance.clamp_min(1e-30).sqrt() * (count > 0)
