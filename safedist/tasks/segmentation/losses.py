"""Cross-entropy over the valid pixels of the global batch, or over its hard ones."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional as F

from safedist import all_sum
from safedist.tasks._dense.layers import resize_by_products
from safedist.tasks._precision import at_least_float32
from safedist.tasks.segmentation.labels import IGNORED

_HARD_LOSS = -math.log(0.7)
_LEAST_ONE_IN = 16


def pixel_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """Each pixel's cross-entropy at the labels' size, and zero where it is ignored."""
    logits = at_least_float32(resize_by_products(logits, labels.shape[-2:]))
    return F.cross_entropy(logits, labels.long(), ignore_index=IGNORED, reduction="none")


@torch.no_grad()
def hard_pixel_weights(losses: Mapping[str, Tensor], valid: Tensor) -> dict[str, Tensor]:
    """For each head, 1 at the pixels with a loss above -ln 0.7, or at the hardest sixteenth if those are fewer."""
    least = (all_sum(valid.sum()) + _LEAST_ONE_IN - 1) // _LEAST_ONE_IN
    hard = {head: loss > _HARD_LOSS for head, loss in losses.items()}
    # Both choices are computed, since the host would have to wait for the device to learn which one is needed.
    return {
        head: torch.where(all_sum(hard[head].sum()) >= least, hard[head], _largest(loss, valid, least))
        for head, loss in losses.items()
    }


def _largest(losses: Tensor, valid: Tensor, count: Tensor) -> Tensor:
    """Weights that pick the `count` largest valid losses of all ranks. Ties at the cut share the places left.

    Floats without a sign sort as their bits do, so the cut is found a byte at a time, from histograms. The ranks
    exchange 257 counts for each byte, however many pixels they hold.
    """
    is_double = losses.dtype == torch.float64
    bits = losses.abs().view(torch.int64 if is_double else torch.int32).masked_fill(~valid, -1)
    cut = bits.new_zeros(1)
    for shift in reversed(range(0, 64 if is_double else 32, 8)):
        at_least = all_sum(_counts_from((bits >> shift) - (cut << 8)))
        digit = (at_least[1:256] >= count).sum(0, keepdim=True)
        cut = (cut << 8) + digit.to(cut.dtype)
    from_cut, above_cut = at_least.gather(0, digit), at_least.gather(0, digit + 1)
    return torch.where(bits == cut, (count - above_cut).to(losses.dtype) / (from_cut - above_cut), bits > cut)


def _counts_from(digits: Tensor) -> Tensor:
    """How many digits are at least 0, at least 1, and so on to 256."""
    bins = (256 - digits.clamp(-1, 256)).long().reshape(-1, digits.shape[-1])
    # A histogram for each column: with one in all, a GPU's threads would queue at its fullest bin.
    histograms = torch.zeros(258, bins.shape[1], dtype=torch.int32, device=bins.device)
    histograms = histograms.scatter_add(0, bins, histograms.new_ones(()).expand_as(bins))
    return histograms.sum(1).cumsum(0)[:257].flip(0)
