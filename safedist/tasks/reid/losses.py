"""The batch-hard triplet loss."""

import torch
from torch import Tensor
from torch.nn import functional as F

from safedist import all_gather
from safedist.tasks._precision import at_least_float32


def batch_hard_triplet(features: Tensor, identities: Tensor, margin: float | None) -> Tensor:
    """Compares each image's farthest match with its nearest non-match in the global batch; the same on every rank.

    Without a margin, the hinge becomes a softplus.
    """
    features, identities = all_gather(at_least_float32(features)), all_gather(identities)
    # The matrix-product form loses the small distances, whose square root magnifies the error.
    distances = torch.cdist(features, features, compute_mode="donot_use_mm_for_euclid_dist")
    same = identities[:, None] == identities
    gap = distances.masked_fill(~same, 0).amax(1) - distances.masked_fill(same, torch.inf).amin(1)
    return (F.softplus(gap) if margin is None else F.relu(gap + margin)).mean()
