"""The usual depth scores, taken on each image and then averaged."""

import torch
from torch import Tensor
from torchmetrics import Metric

from safedist.tasks._warnings import warn

KEYS = ("abs_rel", "sq_rel", "rmse", "rmse_log", "log10", "silog", "d1", "d2", "d3")


class DepthScores(Metric):
    """Takes batches of maps in metres, and scores the pixels whose truth is above zero."""

    bare_keys = True
    full_state_update = False
    totals: Tensor
    images: Tensor

    def __init__(self, max_depth: float = 10.0) -> None:
        super().__init__()
        self.max_depth = max_depth
        self.add_state("totals", torch.zeros(len(KEYS), dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("images", torch.zeros((), dtype=torch.int64), dist_reduce_fx="sum")

    def higher_is_better_for(self, key: str) -> bool | None:
        return key in ("d1", "d2", "d3") if key in KEYS else None

    def update(self, estimates: Tensor, truths: Tensor) -> None:
        for estimate, truth in zip(estimates, truths, strict=True):
            estimate, truth = valid_pixels(estimate, truth, self.max_depth)
            if len(truth):
                self.totals += image_scores(estimate, truth)
                self.images += 1

    def compute(self) -> dict[str, Tensor]:
        if not self.images:
            # Zeros would read as a perfect result.
            warn(
                "no validation image has a valid depth, so there are no scores. "
                "Check data.depth_scale, data.min_depth, data.max_depth and data.eval_crop."
            )
            return {}
        return dict(zip(KEYS, self.totals / self.images, strict=True))


def valid_pixels(estimate: Tensor, truth: Tensor, max_depth: float) -> tuple[Tensor, Tensor]:
    valid = truth > 0
    return estimate[valid].double().clamp(1e-3, max_depth), truth[valid].double()


def image_scores(estimate: Tensor, truth: Tensor) -> Tensor:
    error, ratio = estimate - truth, estimate / truth
    log_error, factor = ratio.log(), torch.maximum(ratio, truth / estimate)
    return torch.stack(
        [
            (error.abs() / truth).mean(),
            (error.square() / truth).mean(),
            error.square().mean().sqrt(),
            log_error.square().mean().sqrt(),
            ratio.log10().abs().mean(),
            log_error.std(correction=0),
            *((factor < 1.25**power).double().mean() for power in (1, 2, 3)),
        ]
    )
