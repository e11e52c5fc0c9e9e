"""Each task's trainer with random weights, on a tiny drawn set."""

from contextlib import contextmanager

import torch

from tests.tasks.runs import build
from tests.tasks.tiny_recipes import task_of

TASKS = ["reid", "detection", "fusion", "depth", "segmentation"]


def draw_sets(folder):
    for task in TASKS:
        task_of(f"{task}/small").write(folder / task)
    return folder


@contextmanager
def untrained(task, sets, *settings):
    trainer = build(f"{task}/small", sets / task, *task_of(f"{task}/small").settings, *settings)
    with torch.no_grad():
        for name, parameter in trainer.model.named_parameters():
            # A new detector is sure that there is nothing, and its boxes are a pixel wide.
            if name.endswith(("cls_logits.bias", "bbox_reg.bias")):
                parameter.fill_(2.0)
        trainer.model.eval()
        yield trainer


def on_one_rank(pools, function, *arguments):
    return pools[1].run(function, *arguments)[0]
