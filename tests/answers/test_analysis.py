"""The scores of the samples add up to the evaluation's, and detection's curves and sizes are pycocotools'."""

import contextlib
import io
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from safedist.tasks.depth import analysis as depth
from safedist.tasks.detection import analysis as detection
from safedist.tasks.reid import analysis as reid
from safedist.tasks.segmentation import analysis as segmentation
from tests.answers.trainers import TASKS, on_one_rank, untrained

NAMES = ["a", "b", "c"]


def analysed(task, sets):
    with untrained(task, sets) as trainer:
        samples = [row for batch in trainer.val_loader for row in trainer.score_samples(batch, None)]
        return trainer.analyse(samples), trainer.evaluate()


@pytest.mark.parametrize("task", TASKS)
def test_the_samples_scores_agree_with_the_totals(pools, sets, task):
    analysis, totals = on_one_rank(pools, analysed, task, sets)
    rows = analysis["samples"]
    assert all(next(iter(row)) == "sample" and next((sets / task).rglob(row["sample"])) for row in rows)
    means = {"reid": totals, "depth": totals, "fusion": ("ssim", "entropy", "mutual_information")}.get(task, ())
    for key in means:
        assert np.nanmean([row[key] for row in rows]) == pytest.approx(totals[key], abs=1e-6)
    if task == "segmentation":
        counts = analysis["matrices"]["Confusion, in pixels"]["counts"]
        accuracy = np.average([row["pixel_accuracy"] for row in rows], weights=[row["pixels"] for row in rows])
        assert counts.trace() / counts.sum() == pytest.approx(accuracy) == totals["pixel_accuracy"]
        assert np.mean([row["iou"] for row in analysis["tables"]["Scores by class"]]) == pytest.approx(totals["miou"])
    if task in ("detection", "fusion"):
        assert analysis["tables"]["AP by size"][0]["ap"] == pytest.approx(totals["ap"])
        assert [row["objects"] for row in rows] == [1, 2, 0]
    (pictures,) = analysis["pictures"].values()
    assert pictures or totals["rank1"] == 1
    assert all(picture.width > picture.height for _, picture in pictures)


def random_scenes(count=30):
    """Objects of all sizes with some crowds, and detections near them, of the wrong class, or anywhere."""
    draw, scenes = np.random.default_rng(0), []
    for _ in range(count):
        objects = draw.integers(0, 6)
        corners = draw.uniform(0, 200, (objects, 2))
        boxes, labels = np.hstack([corners, corners + draw.uniform(8, 160, (objects, 1))]), draw.integers(0, 3, objects)
        near = np.vstack([boxes, boxes, [[5, 5, 60, 60]]]) + draw.normal(0, 1.5, (2 * objects + 1, 4)).clip(-3, 3)
        claimed = np.where(draw.random(len(near)) < 0.8, [*labels, *labels, 0], draw.integers(0, 3, len(near)))
        found = {"boxes": near, "labels": claimed, "scores": draw.random(len(near))}
        target = {"boxes": boxes, "labels": labels, "crowds": draw.random(objects) < 0.1}
        areas = 0.6 * (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
        scenes.append((*({key: torch.tensor(value) for key, value in one.items()} for one in (found, target)), areas))
    return scenes


def pycocotools_evaluation(scenes, images=None):
    def entries(side, **columns):
        return [
            {"image_id": image, "category_id": label, "bbox": [x, y, right - x, bottom - y]}
            | {key: column(scene)[row].item() for key, column in columns.items()}
            for image, scene in enumerate(scenes)
            for row, ((x, y, right, bottom), label) in enumerate(
                zip(scene[side]["boxes"].tolist(), scene[side]["labels"].tolist(), strict=True)
            )
        ]

    objects = entries(1, iscrowd=lambda scene: scene[1]["crowds"], area=lambda scene: scene[2])
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = {
            "info": {},
            "images": [{"id": image} for image in range(len(scenes))],
            "categories": [{"id": label} for label in range(3)],
            "annotations": [entry | {"id": number} for number, entry in enumerate(objects, start=1)],
        }
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(entries(0, score=lambda scene: scene[0]["scores"])), "bbox")
        evaluation.params.imgIds = images or evaluation.params.imgIds
        evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    return evaluation


def analyse_boxes(scenes):
    samples = [{"sample": ""} | detection.score_sample(found, target) for found, target, _ in scenes]
    dataset = SimpleNamespace(records=[SimpleNamespace(areas=areas) for _, _, areas in scenes])
    return detection.analyse(samples, dataset, NAMES, lambda place: None)


def test_detections_curves_sizes_and_samples_are_those_of_pycocotools():
    scenes = random_scenes()
    analysis, expected = analyse_boxes(scenes), pycocotools_evaluation(scenes)
    assert [row["ap"] for row in analysis["tables"]["AP by size"]] == pytest.approx(expected.stats[[0, 3, 4, 5]])
    for label, (recalls, precisions) in enumerate(
        analysis["curves"]["Precision and recall at an IoU of 0.5"]["lines"].values()
    ):
        assert recalls == pytest.approx(expected.params.recThrs)
        assert precisions == pytest.approx(expected.eval["precision"][0, :, label, 0, -1])
    for image, row in enumerate(analysis["samples"][:8]):
        own = np.nan_to_num([row[key] for key in ("ap", "ap50", "ap75")], nan=-1)
        assert own == pytest.approx(pycocotools_evaluation(scenes, [image]).stats[:3])

    images = [image for image in expected.evalImgs if image and image["aRng"] == expected.params.areaRng[0]]
    scores, matches, ignored = (
        np.hstack([image[key] for image in images]) for key in ("dtScores", "dtMatches", "dtIgnore")
    )
    objects, counts = sum((image["gtIgnore"] == 0).sum() for image in images), ignored[0] == 0
    f1 = {
        score: 2 * (matches[0] > 0)[counts & (scores >= score)].sum() / ((counts & (scores >= score)).sum() + objects)
        for score in scores
    }
    best = next(table for title, table in analysis["tables"].items() if "best F1" in title)[0]
    assert (best["f1"], f1[best["threshold"]]) == pytest.approx([max(f1.values())] * 2)
    assert sum(row["found"] for row in analysis["samples"]) == pytest.approx(best["recall"] * objects)


def scene(objects, found):
    """Each entry is a class and the place of its box in a row. A detection also has a score."""

    def boxes(entries):
        places = torch.tensor([entry[1] for entry in entries], dtype=torch.float64)[:, None]
        labels = torch.tensor([entry[0] for entry in entries], dtype=torch.int64)
        return {"boxes": 20 * places * torch.tensor([1, 0, 1, 0]) + torch.tensor([0, 0, 10, 10]), "labels": labels}

    scores = torch.tensor([entry[2] for entry in found], dtype=torch.float64)
    return boxes(found) | {"scores": scores}, boxes(objects), np.full(len(objects), np.nan)


def test_detections_confusion_is_that_worked_out_on_paper():
    first = scene([(0, 0), (0, 1), (1, 2), (2, 3)], [(0, 0, 0.9), (1, 1, 0.8), (1, 2, 0.6), (2, 3, 0.1), (2, 5, 0.3)])
    analysis = analyse_boxes([first, scene([], [(2, 0, 0.7), *[(0, place, 0.2) for place in range(1, 5)]])])
    ((title, matrix),) = analysis["matrices"].items()
    assert "threshold 0.600" in title
    assert matrix["counts"].tolist() == [[1, 1, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1], [0, 0, 1, 0]]
    assert [(row["found"], row["missed"], row["false"]) for row in analysis["samples"]] == [(2, 2, 1), (0, 0, 1)]


@pytest.mark.parametrize(("objects", "found", "ap"), [([(0, 0)], [], 0), ([], [(0, 0, 0.9)], None), ([], [], None)])
def test_a_set_without_detections_or_objects_is_analysed(objects, found, ap):
    analysis = analyse_boxes([scene(objects, found)])
    assert analysis["tables"]["AP by size"][0]["ap"] == ap
    assert next(iter(analysis["matrices"].values()))["counts"].sum() == len(objects) + len(found)


def test_depths_error_by_distance_is_that_worked_out_on_paper():
    maps = [([2.25, 1.0, 9.0], [1.5, 0.0, 7.5]), ([1.5, 1.0], [1.5, 1.25]), ([1.0], [0.0])]
    samples = [depth.score_sample(torch.tensor(estimate), torch.tensor(truth), 10) for estimate, truth in maps]
    (bands,) = depth.analyse(samples, None, None, 10)["tables"].values()
    assert [list(band.values()) for band in bands] == [
        pytest.approx([1, 2, 3, (0.5 + 0.2) / 3, ((0.75**2 + 0.25**2) / 3) ** 0.5, 0.5 / 3]),
        pytest.approx([7, 8, 1, 0.2, 1.5, 1.5]),
    ]
    assert np.isnan(samples[2]["abs_rel"])


def test_segmentations_confusion_is_that_worked_out_on_paper():
    maps = [([0, 1, 1, 2], [0, 0, 1, -1]), ([2, 2], [1, 2]), ([0], [-1])]
    samples = [segmentation.score_sample(torch.tensor(one), torch.tensor(labels), NAMES) for one, labels in maps]
    (matrix,) = segmentation.analyse(samples, None, None, NAMES)["matrices"].values()
    assert matrix["counts"].tolist() == [[1, 1, 0], [0, 1, 1], [0, 0, 1]]
    assert [sample["miou"] for sample in samples] == pytest.approx([0.5, 0.25, np.nan], nan_ok=True)


def test_the_cmc_curve_is_that_worked_out_on_paper():
    """Embeddings on a circle. The first query's nearest image is from its own camera, and the third has no match."""
    degrees = torch.tensor([0.0, 90, 180, 1, 10, 20, 80, 30]).deg2rad()
    batch = {
        "identity": torch.tensor([0, 1, 2, 0, 1, 0, 1, 0]),
        "camera": torch.tensor([0, 0, 0, 0, 1, 1, 1, 2]),
        "is_query": torch.arange(8) < 3,
    }
    samples = reid.score_samples(torch.stack([degrees.cos(), degrees.sin()], dim=1), batch)
    analysis = reid.analyse([{"sample": place} | one for place, one in enumerate(samples)], None, (8, 8))
    rows = [[row[key] for key in ("first_match", "map")] for row in analysis["samples"]]
    assert np.ravel(rows) == pytest.approx([2, (1 / 2 + 2 / 3) / 2, 1, (1 + 2 / 4) / 2, np.nan, np.nan], nan_ok=True)
    assert [row["nearest"] for row in analysis["samples"]] == [4, 6, None]
    assert analysis["curves"]["CMC"]["lines"]["CMC"][1].tolist() == [0.5, 1, 1, 1, 1]
