"""Running and scoring tiny detectors, for the detection and fusion tests."""

import re
from pathlib import Path

import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from safedist import Mean
from tests.cli.harness import safedist
from tests.tasks.boxes import NAMES

TINY = ["model.pretrained=false", "model.backbone=test_resnet", "model.channels=64", "data.size=[64,64]"]


def pycocotools_scores(content, results):
    truth = COCO()
    truth.dataset = {"info": {}} | content
    truth.createIndex()
    evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    scores = dict(zip(("ap", "ap50", "ap75"), evaluation.stats, strict=False))
    for index, category_id in enumerate(evaluation.params.catIds):
        precision = evaluation.eval["precision"][:, :, index, 0, -1]
        if precision.min() >= 0:
            scores[f"ap/{truth.cats[category_id]['name']}"] = precision.mean()
    return scores


def tiny_model(model_class, **options):
    torch.manual_seed(0)
    defaults = {"backbone": "test_resnet", "pretrained": False, "channels": 64, "extra_levels": False}
    return model_class(len(NAMES), **defaults | options)


def value(term):
    """A loss term's value on one process."""
    return term.total / term.count if isinstance(term, Mean) else term


def manual(page):
    """A page of the manual up to its results, which need real data."""
    return (Path(__file__).parents[2] / "docs" / page).read_text().partition("\n## Results")[0]


def run_manual(page, steps):
    """Runs the page's commands in the working folder on a tiny model, and gives what each printed."""
    printed = {}
    for command, arguments in re.findall(r"(?m)(?:^|`)safedist (\w+) ([^`\n]+)", manual(page)):
        smaller = [*TINY, f"run.max_steps={steps}", "run.device=cpu"] if command in ("launch", "check") else []
        result = safedist(command, *arguments.split(), *smaller)
        assert result.status == 0 and "Warning" not in result.stderr, result.stderr
        printed[command] = result.stdout
    return printed
