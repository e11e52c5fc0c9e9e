"""COCO scoring of 5,000 images with 100 detections each, beside torchmetrics and the engines on their own.

Every contender starts from the same tensors and ends with AP, AP50 and AP75, so conversions count.
"""

import argparse
import contextlib
import io
import statistics
import time
from functools import partial

import faster_coco_eval
import hotcoco
import numpy as np
import torch
from torchmetrics.detection import MeanAveragePrecision

from safedist.tasks.detection import DetectionScores

CLASSES, DETECTIONS, BATCH = 80, 100, 16


def make_images(count):
    """About 7 objects in an image, as in COCO. A third of the detections are near one, and 1% are crowds."""
    torch.manual_seed(0)

    def boxes(number):
        corner = 400 * torch.rand(number, 2)
        return torch.cat([corner, corner + 16 + 200 * torch.rand(number, 2)], dim=1)

    detections, targets = [], []
    for objects in torch.randint(1, 14, (count,)).tolist():
        truth, labels = boxes(objects), torch.randint(CLASSES, (objects,))
        source, near = torch.randint(objects, (DETECTIONS,)), torch.rand(DETECTIONS) < 1 / 3
        error = torch.rand(DETECTIONS, 1)
        moved = truth[source] + 16 * error * (torch.rand(DETECTIONS, 4) - 0.5)
        found = {
            # Sixteenths of a pixel, so that a width is the same number in float32 and in float64.
            "boxes": (16 * torch.where(near[:, None], moved, boxes(DETECTIONS))).round() / 16,
            "labels": torch.where(near, labels[source], torch.randint(CLASSES, (DETECTIONS,))),
            "scores": torch.rand(DETECTIONS) * torch.where(near, 1 - error[:, 0], 0.3),
        }
        crowds = (torch.rand(objects) < 0.01).long()
        detections.append(found)
        targets.append({"boxes": (16 * truth).round() / 16, "labels": labels, "crowds": crowds, "iscrowd": crowds})
    return detections, targets


def with_metric(make_metric, keys, detections, targets):
    metric = make_metric()
    for start in range(0, len(targets), BATCH):
        metric.update(detections[start : start + BATCH], targets[start : start + BATCH])
    scores = metric.compute()
    return [float(scores[key]) for key in keys]


def with_torchmetrics(backend, detections, targets):
    def make_metric():
        metric = MeanAveragePrecision(backend=backend)
        # Its own recall steps are rounded through float32, and so are not quite COCO's.
        metric.rec_thresholds = np.linspace(0, 1, 101).tolist()
        metric.iou_thresholds = np.linspace(0.5, 0.95, 10).tolist()
        return metric

    return with_metric(make_metric, ("map", "map_50", "map_75"), detections, targets)


def with_engine(make_dataset, make_evaluation, detections, targets):
    """An engine through pycocotools' interface, asked only for what safedist asks for."""

    def dataset(images, key, column):
        annotations = []
        for image_id, image in enumerate(images):
            for (x, y, right, bottom), label, value in zip(
                image["boxes"].tolist(), image["labels"].tolist(), image[column].tolist(), strict=True
            ):
                entry = {"id": len(annotations) + 1, "image_id": image_id, "category_id": label, "iscrowd": 0}
                box = {"bbox": [x, y, right - x, bottom - y], "area": (right - x) * (bottom - y), key: value}
                annotations.append(entry | box)
        listed = [{"id": image_id, "width": 640, "height": 640} for image_id in range(len(images))]
        categories = [{"id": label, "name": str(label)} for label in range(CLASSES)]
        return make_dataset({"images": listed, "annotations": annotations, "categories": categories})

    evaluation = make_evaluation(dataset(targets, "iscrowd", "crowds"), dataset(detections, "score", "scores"), "bbox")
    evaluation.params.areaRng, evaluation.params.areaRngLbl, evaluation.params.maxDets = [[0, 1e10]], ["all"], [100]
    evaluation.evaluate()
    evaluation.accumulate()
    precision = np.asarray(evaluation.eval["precision"])
    return [float(part[part >= 0].mean()) for part in (precision, precision[0], precision[5])]


CONTENDERS = {
    "torchmetrics with pycocotools": partial(with_torchmetrics, "pycocotools"),
    "faster-coco-eval": partial(with_engine, faster_coco_eval.COCO, faster_coco_eval.COCOeval_faster),
    "hotcoco": partial(with_engine, hotcoco.COCO, hotcoco.COCOeval),
    "safedist": partial(with_metric, partial(DetectionScores, list(map(str, range(CLASSES)))), ("ap", "ap50", "ap75")),
}


def summary(times, baseline):
    median = statistics.median(times)
    return f"{median:6.2f} s ({min(times):.2f} to {max(times):.2f}) {statistics.median(baseline) / median:5.1f}x"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=5000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    images = make_images(arguments.images)

    seconds, cpu_seconds, scores = {name: [] for name in CONTENDERS}, {name: [] for name in CONTENDERS}, {}
    for _ in range(arguments.rounds):
        for name, contender in CONTENDERS.items():
            start, cpu_start = time.perf_counter(), time.process_time()
            with contextlib.redirect_stdout(io.StringIO()):
                scores[name] = contender(*images)
            seconds[name].append(time.perf_counter() - start)
            cpu_seconds[name].append(time.process_time() - cpu_start)

    baseline = next(iter(CONTENDERS))
    print(f"{arguments.images} images, median of {arguments.rounds}; AP, AP50, AP75 = {np.round(scores[baseline], 6)}")
    for name in CONTENDERS:
        difference = np.abs(np.subtract(scores[name], scores[baseline])).max()
        wall, cpu = (summary(times[name], times[baseline]) for times in (seconds, cpu_seconds))
        print(f"{name:30} wall {wall}  CPU {cpu}  scores differ by {difference:.0e}")


if __name__ == "__main__":
    main()
