"""Cross-entropy over the valid pixels of the global batch, or over its hard ones."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional as F

from safedist import all_sum
from safedist.tasks._dense.layers import resize
from safedist.tasks._precision import at_least_float32
from safedist.tasks.segmentation.labels import IGNORED

_HARD_LOSS = -math.log(0.7)
_LEAST_SHARE = 1 / 16


def pixel_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """Each pixel's cross-entropy at the labels' size, and zero where it is ignored."""
    # Cross-entropy would copy channels-last logits, after resizing has made them 16 or more times as large.
    logits = resize(at_least_float32(logits).contiguous(), labels.shape[-2:])
    return F.cross_entropy(logits, labels.long(), ignore_index=IGNORED, reduction="none")


@torch.no_grad()
def hard_pixel_weights(losses: Mapping[str, Tensor], valid: Tensor) -> dict[str, Tensor]:
    """For each head, 1 at the pixels with a loss above -ln 0.7, or at the hardest sixteenth if those are fewer."""
    hard = {head: loss > _HARD_LOSS for head, loss in losses.items()}
    valid_count, *hard_counts = all_sum(torch.stack([mask.sum() for mask in (valid, *hard.values())])).tolist()
    least = math.ceil(valid_count * _LEAST_SHARE)
    # The counts are global, so every rank takes the same branch.
    return {
        head: hard[head] if count >= least else _largest(loss, valid, least)
        for (head, loss), count in zip(losses.items(), hard_counts, strict=True)
    }


def _largest(losses: Tensor, valid: Tensor, count: int) -> Tensor:
    """Weights that pick the `count` largest valid losses of all ranks. Ties at the cut share the places left.

    Floats without a sign sort as their bits do, so the cut is found a byte at a time, from histograms. The ranks
    exchange 256 counts for each byte, however many pixels they hold.
    """
    bits = losses.abs().view(torch.int64 if losses.dtype == torch.float64 else torch.int32)
    candidates, cut = bits[valid], 0
    for shift in reversed(range(0, 8 * bits.itemsize, 8)):
        digits = (candidates >> shift) & 255
        histogram = all_sum(torch.bincount(digits, minlength=256)).tolist()
        digit = 255
        while histogram[digit] < count:
            count -= histogram[digit]
            digit -= 1
        candidates, cut = candidates[digits == digit], cut << 8 | digit
    return (bits > cut).to(losses.dtype).masked_fill(valid & (bits == cut), count / histogram[digit])
