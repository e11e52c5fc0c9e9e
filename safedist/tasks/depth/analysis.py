"""Each image's depth scores, the error by distance, and the worst images."""

import math
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from safedist.tasks._answers.analysis import Sample, worst
from safedist.tasks._dense.analysis import Estimate, compared
from safedist.tasks.depth.metrics import KEYS, image_scores, valid_pixels
from safedist.tasks.depth.pictures import colour_map

_BANDS = 10


def score_sample(estimate: Tensor, truth: Tensor, max_depth: float) -> Sample:
    estimate, truth = valid_pixels(estimate, truth, max_depth)
    scores = image_scores(estimate, truth).tolist() if len(truth) else [math.nan] * len(KEYS)
    error, bands = estimate - truth, (truth * _BANDS / max_depth).long().clamp(max=_BANDS - 1).cpu()
    terms = torch.ones_like(error), error.abs() / truth, error.square(), error
    sums = np.stack([np.bincount(bands.numpy(), term.cpu().numpy(), _BANDS) for term in terms], axis=1)
    return dict(zip(KEYS, scores, strict=True)) | {"pixels": len(truth), "_by_distance": sums}


def analyse(samples: list[Sample], dataset: Any, estimate: Estimate, max_depth: float) -> dict[str, Any]:
    width, sums = max_depth / _BANDS, np.sum([sample["_by_distance"] for sample in samples], axis=0)
    bands = [
        {
            "from (m)": round(band * width, 6),
            "to (m)": round((band + 1) * width, 6),
            "pixels": int(pixels),
            "abs_rel": relative / pixels,
            "rmse": math.sqrt(squared / pixels),
            "mean error (m)": signed / pixels,
        }
        for band, (pixels, relative, squared, signed) in enumerate(sums)
        if pixels
    ]
    middles = [band["from (m)"] + width / 2 for band in bands]
    curves = {
        f"{title} by distance": {
            "x": "true depth (m)",
            "y": key,
            "lines": {key: (middles, [band[key] for band in bands])},
        }
        for title, key in (("Relative error", "abs_rel"), ("Error in metres", "rmse"))
    }
    pictures = compared(samples, worst(samples, "abs_rel", higher_is_better=False), "abs_rel", dataset, estimate, _draw)
    return {
        "samples": samples,
        "pictures": {"Worst samples: the picture, its truth, and the prediction in the same colours": pictures},
        "curves": curves if bands else {},
        "tables": {"Error by distance, over all pixels": bands},
    }


def _draw(picture: Image.Image, truth: np.ndarray, estimate: np.ndarray) -> list[Image.Image]:
    both = np.stack([truth, estimate])
    return [colour_map(truth, both), colour_map(estimate, both)]
