"""Each image's detection scores, curves of precision and recall, the best threshold, and what is confused."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from safedist.tasks._answers.analysis import SHOWN, Sample, in_a_row, panel_size, samples_of
from safedist.tasks.detection.metrics import (
    ANY_SIZE,
    IOU_50,
    PLAIN,
    Rows,
    averages,
    coco_evaluation,
    detection_rows,
    object_rows,
    precisions,
    precisions_by_size,
)
from safedist.tasks.detection.predict import Caption, draw_captioned

Backgrounds = Callable[[int], tuple[Image.Image, Image.Image] | None]
"""For a sample's place, the pictures to draw its truth and its detections on."""

_SIZES = {"all": ANY_SIZE, "small": (0.0, 32.0**2), "medium": (32.0**2, 96.0**2), "large": (96.0**2, 1e10)}
_RECALLS = np.linspace(0, 1, 101)
_THRESHOLDS = np.linspace(0.05, 0.95, 91)


def score_sample(found: dict[str, Tensor], target: dict[str, Tensor]) -> Sample:
    """The scores of a set of this image alone. An image with nothing to find has none."""
    sample = {"_detections": detection_rows([found]).cpu().numpy(), "_objects": object_rows([target]).cpu().numpy()}
    rows = _rows([sample])
    scores = averages(precisions(rows)) if len(rows.labels_to_find) else dict.fromkeys(("ap", "ap50", "ap75"), math.nan)
    return {**scores, **sample}


def _rows(samples: Sequence[Sample]) -> Rows:
    sides = [[sample[key] for sample in samples] for key in ("_detections", "_objects")]
    return Rows.of(np.array([list(map(len, side)) for side in sides]).T, *map(np.concatenate, sides))


class _Outcomes(NamedTuple):
    """Which detections find an object at an IoU of 0.5, and which are false. The others are ignored."""

    scores: np.ndarray
    is_right: np.ndarray
    is_false: np.ndarray

    def among(self, chosen: np.ndarray) -> "_Outcomes":
        return _Outcomes(*(column[chosen] for column in self))

    def at(self, thresholds: np.ndarray, objects: int) -> dict[str, np.ndarray]:
        right, false = (
            np.count_nonzero(flags) - np.sort(self.scores[flags]).searchsorted(thresholds)
            for flags in (self.is_right, self.is_false)
        )
        return {
            "precision": right / np.maximum(right + false, 1),
            "recall": right / max(objects, 1),
            "f1": 2 * right / np.maximum(right + false + objects, 1),
        }

    def best(self, objects: int) -> dict[str, Any]:
        """The threshold with the highest F1. Of equals, the highest."""
        thresholds = np.unique(self.scores[self.is_right])[::-1]
        if not len(thresholds):
            return {"threshold": None, "precision": 0.0, "recall": 0.0, "f1": 0.0}
        scores = self.at(thresholds, objects)
        best = scores["f1"].argmax()
        return {"threshold": float(thresholds[best])} | {key: float(own[best]) for key, own in scores.items()}


def _outcomes(rows: Rows, classes: int) -> _Outcomes:
    is_right, is_false = np.zeros((2, len(rows.detections)), bool)
    if len(rows.detections):
        evaluation = coco_evaluation(rows, range(classes), [ANY_SIZE])
        evaluation.params.iou_thrs = [0.5]
        evaluation.evaluate()
        for image in filter(None, evaluation.eval_imgs):
            if image["dtIds"]:
                places = np.array(image["dtIds"]) - 1
                matched, counts = np.array(image["dtMatched"][0]), ~np.array(image["dtIgnore"][0])
                is_right[places], is_false[places] = matched & counts, ~matched & counts
    return _Outcomes(rows.detections[:, 5], is_right, is_false)


def analyse(
    samples: list[Sample], dataset: Any, class_names: Sequence[str], backgrounds: Backgrounds
) -> dict[str, Any]:
    rows = _rows(samples)
    outcomes, objects = _outcomes(rows, len(class_names)), rows.objects[rows.objects[:, 5] == PLAIN]
    best = outcomes.best(len(objects))
    threshold = best["threshold"] or 0.5
    is_sure = outcomes.scores >= threshold

    def by_image(boxes: np.ndarray) -> list[int]:
        return np.bincount(boxes[:, 0].astype(int), minlength=len(samples)).tolist()

    right, false = (by_image(rows.detections[is_sure & flags]) for flags in (outcomes.is_right, outcomes.is_false))
    samples = [
        sample | {"objects": count, "found": hits, "missed": count - hits, "false": errors}
        for sample, count, hits, errors in zip(samples, by_image(objects), right, false, strict=True)
    ]
    thresholds = [{"class": "all classes", "objects": len(objects)} | best]
    for label in rows.labels_to_find:
        count = int((objects[:, 6] == label).sum())
        own = outcomes.among(rows.detections[:, 6] == label)
        thresholds.append({"class": class_names[label], "objects": count} | own.best(count))
    curves, sizes = _curves_and_sizes(rows, _areas(rows, dataset), class_names)
    # Above the highest score there is no precision.
    steps = _THRESHOLDS[outcomes.scores.max(initial=_THRESHOLDS[0]) >= _THRESHOLDS]
    by_threshold = {key: (steps, own) for key, own in outcomes.at(steps, len(objects)).items()}
    counted = Rows(rows.images, rows.detections[is_sure & (outcomes.is_right | outcomes.is_false)], objects)
    pictures = [] if dataset is None else _worst(samples, rows, outcomes, threshold, class_names, backgrounds)
    at = f"at the threshold {threshold:.3f}"
    return {
        "samples": samples,
        "pictures": {f"Worst samples: the truth, and the detections {at}": pictures},
        "curves": {
            "Precision and recall at an IoU of 0.5": {"x": "recall", "y": "precision", "lines": curves},
            "Scores by threshold, over all classes": {"x": "threshold", "y": "score", "lines": by_threshold},
        },
        "matrices": {f"Confusion {at} and an IoU of 0.5": _confusion(counted, class_names)},
        "tables": {"AP by size": sizes, "The threshold with the best F1, at an IoU of 0.5": thresholds},
    }


def _areas(rows: Rows, dataset: Any) -> np.ndarray:
    """Those that a COCO file states, as pycocotools takes them, or else those of the boxes."""
    of_boxes = rows.objects[:, 3] * rows.objects[:, 4]
    stated = np.concatenate([np.empty(0), *(record.areas for record in samples_of(dataset))])
    return np.where(np.isnan(stated), of_boxes, stated) if len(stated) == len(of_boxes) else of_boxes


def _curves_and_sizes(rows: Rows, areas: np.ndarray, class_names: Sequence[str]) -> tuple[dict[str, Any], list[Any]]:
    counts = [
        int(((rows.objects[:, 5] == PLAIN) & (low <= areas) & (areas <= high)).sum()) for low, high in _SIZES.values()
    ]
    precision = np.zeros((10, len(_RECALLS), len(class_names), len(_SIZES)))
    if len(rows.detections):
        precision = precisions_by_size(rows, range(len(class_names)), list(_SIZES.values()), areas)
    curves = {class_names[label]: (_RECALLS, precision[IOU_50, :, label, 0]) for label in rows.labels_to_find}
    sizes = []
    for name, count, own in zip(_SIZES, counts, np.moveaxis(precision, -1, 0), strict=True):
        scores = averages(own[..., own[0, 0] >= 0]) if count else dict.fromkeys(("ap", "ap50", "ap75"))
        sizes.append({"size": name, "objects": count} | scores)
    return curves, sizes


def _confusion(rows: Rows, class_names: Sequence[str]) -> dict[str, Any]:
    counts = np.zeros((len(class_names) + 1,) * 2, np.int64)
    counts[:-1, -1] = np.bincount(rows.objects[:, 6].astype(int), minlength=len(class_names))
    if len(rows.detections):
        counts = coco_evaluation(rows, range(len(class_names)), [ANY_SIZE]).confusion_matrix(0.5)["matrix"]
    return {
        "rows": [*class_names, "(no object)"],
        "columns": [*class_names, "(missed)"],
        "counts": counts.astype(np.int64),
        "row_title": "truth",
        "column_title": "detected as",
    }


def _worst(
    samples: list[Sample],
    rows: Rows,
    outcomes: _Outcomes,
    threshold: float,
    class_names: Sequence[str],
    backgrounds: Backgrounds,
) -> list[tuple[str, Image.Image]]:
    """The images with the most errors. One without objects has no AP, but may have many."""
    errors = np.array([sample["missed"] + sample["false"] for sample in samples])
    pictures = []
    for place in np.argsort(-errors, kind="stable")[:SHOWN].tolist():
        if (pair := backgrounds(place)) is None:
            continue
        sample, is_shown = samples[place], (rows.detections[:, 0] == place) & (outcomes.scores >= threshold)
        objects, found = rows.objects[rows.objects[:, 0] == place], rows.detections[is_shown]
        truth = [class_names[int(row[6])] + " (not scored)" * int(row[5] != PLAIN) for row in objects]
        claims = [
            f"{class_names[int(row[6])]} {row[5]:.2f}" + " FALSE" * int(is_false)
            for row, is_false in zip(found, outcomes.is_false[is_shown], strict=True)
        ]
        caption = f"{sample['sample']}: {sample['missed']} of {sample['objects']} missed, {sample['false']} false"
        pictures.append((caption, in_a_row(_panel(pair[0], objects, truth), _panel(pair[1], found, claims))))
    return pictures


def _panel(picture: Image.Image, boxes: np.ndarray, captions: list[str]) -> Image.Image:
    size = panel_size(picture.height, picture.width)
    corners = np.column_stack([boxes[:, 1:3], boxes[:, 1:3] + boxes[:, 3:5]]) * size[0] / picture.width
    rows: list[Caption] = list(zip(corners.tolist(), boxes[:, 6].astype(int).tolist(), captions, strict=True))
    return draw_captioned(picture.resize(size), rows)
