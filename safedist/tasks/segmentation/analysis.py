"""Each image's segmentation scores, the confusion of classes, and the worst images."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from safedist.tasks._answers.analysis import Sample, worst
from safedist.tasks._dense.analysis import Estimate, compared
from safedist.tasks.segmentation.metrics import confusion_of, scores_of
from safedist.tasks.segmentation.pictures import legend, overlay


def score_sample(estimate: Tensor, labels: Tensor, class_names: Sequence[str]) -> Sample:
    confusion = confusion_of(estimate, labels, len(class_names)).cpu()
    scores = dict.fromkeys(["miou", "pixel_accuracy", *(f"iou/{name}" for name in class_names)], math.nan)
    scores |= {key: score.item() for key, score in scores_of(confusion, class_names).items()}
    # Most cells of one image's matrix are zero.
    cells = confusion.numpy().nonzero()
    return scores | {"pixels": int(confusion.sum()), "_cells": np.stack([*cells, confusion.numpy()[cells]])}


def analyse(samples: list[Sample], dataset: Any, estimate: Estimate, class_names: Sequence[str]) -> dict[str, Any]:
    confusion = np.zeros((len(class_names),) * 2, np.int64)
    for rows, columns, counts in (sample["_cells"] for sample in samples):
        confusion[rows, columns] += counts
    right, labelled, predicted = confusion.diagonal(), confusion.sum(axis=1), confusion.sum(axis=0)
    by_class = [
        {
            "class": name,
            "pixels": int(labelled[label]),
            "iou": right[label] / (labelled[label] + predicted[label] - right[label]),
            "precision": right[label] / predicted[label] if predicted[label] else None,
            "recall": right[label] / labelled[label] if labelled[label] else None,
        }
        for label, name in enumerate(class_names)
        if labelled[label] or predicted[label]
    ]
    matrix = {"rows": class_names, "columns": class_names, "counts": confusion}
    pictures = compared(samples, worst(samples, "miou", higher_is_better=True), "miou", dataset, estimate, _draw)
    return {
        "samples": samples,
        "pictures": {
            "Worst samples: the picture, its truth, and the prediction": [
                ("The classes", legend(class_names)),
                *pictures,
            ]
        },
        "matrices": {"Confusion, in pixels": matrix | {"row_title": "truth", "column_title": "predicted"}},
        "tables": {"Scores by class": by_class},
    }


def _draw(picture: Image.Image, truth: np.ndarray, estimate: np.ndarray) -> list[Image.Image]:
    return [overlay(picture, truth), overlay(picture, estimate)]
