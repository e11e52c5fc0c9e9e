"""An exported model takes images from 0 to 1, and gives what its task predicts."""

import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from torch.nn import functional as F
from torchvision.ops import MultiScaleRoIAlign, batched_nms, remove_small_boxes
from torchvision.transforms.v2.functional import normalize

from safedist import SafedistError
from safedist._cli.export import export
from safedist.tasks.detection.candidates import _pooled
from tests.commands import succeed
from tests.tasks.runs import build
from tests.tasks.tiny_recipes import write_data

# Those of timm's test_resnet.
STATISTICS = [0.5] * 3, [0.5] * 3
WITHOUT_SAFEDIST = """
import sys, numpy, torch
sys.modules["safedist"] = None
numpy.save("found.npy", torch.export.load("model.pt2").module()(torch.tensor(numpy.load("images.npy"))).detach())
"""


def test_reid_gives_the_runs_embeddings_under_onnxruntime_and_without_safedist(command_pools, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    one, settings = command_pools[1], write_data("reid/small", tmp_path / "set")
    succeed(one, "launch", "reid/small", "data.root=set", *settings, "run.max_steps=2", "run.output_dir=run")
    succeed(one, "predict", "run", "set/query", "--out", "out")
    predicted = np.load("out/embeddings.npz")
    pixels = [Image.open(path).convert("RGB").resize((32, 32), Image.BICUBIC) for path in predicted["paths"]]
    images = (np.stack(pixels).transpose(0, 3, 1, 2) / 255).astype(np.float32)
    assert len(images) > 3
    np.save("images.npy", images)
    (tmp_path / "set").rename("gone")

    succeed(one, "export", "run", "--out", "model.onnx")
    (found,) = onnxruntime.InferenceSession("model.onnx").run(["embeddings"], {"images": images})
    np.testing.assert_allclose(found, predicted["embeddings"], atol=1e-5)

    succeed(one, "export", "run", "--out", "model.pt2", "--checkpoint", "best")
    subprocess.run([sys.executable, "-c", WITHOUT_SAFEDIST], check=True, timeout=120)
    np.testing.assert_allclose(np.load("found.npy"), predicted["embeddings"], atol=1e-5)


def tiny_trainer(recipe, folder, *overrides):
    trainer = build(recipe, folder, *write_data(recipe, folder), f"run.output_dir={folder / 'run'}", *overrides)
    trainer.model.eval().requires_grad_(False)
    return trainer


def test_depth_is_in_metres_at_the_size_of_the_validation_images_where_the_recipe_has_none(tmp_path):
    trainer, images = tiny_trainer("depth/small", tmp_path, "data.size=null"), torch.rand(5, 3, 48, 64)

    def depth(images):
        return F.interpolate(trainer.model(normalize(images, *STATISTICS)), (48, 64), mode="bilinear")

    # This recipe averages with the mirror image.
    expected = (depth(images) + depth(images.flip(-1)).flip(-1)) / 2
    assert trainer.example_input().shape[1:] == images.shape[1:]
    torch.testing.assert_close(trainer.export_step(images), {"depth": expected})

    trainer = type(trainer)(trainer.model.requires_grad_(), trainer.optimizers, trainer.train_loader, trainer.config)
    with pytest.raises(SafedistError, match=r"Add trainer\.size="):
        export(trainer, tmp_path / "model.pt2")


def test_segmentation_gives_logits_for_each_pixel(tmp_path):
    trainer, images = tiny_trainer("segmentation/small", tmp_path), torch.rand(1, 3, 64, 64)
    expected = F.interpolate(trainer.model(normalize(images, *STATISTICS))["out"], (64, 64), mode="bilinear")
    export(trainer, tmp_path / "model.pt2")
    torch.testing.assert_close(torch.export.load(tmp_path / "model.pt2").module()(images), expected)


def make_decisive(detector):
    """Untrained heads give every box the same score, and leave it on its anchor."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in detector.named_parameters():
        if any(layer in name for layer in ("cls_logits.", "cls_score.", "bbox_reg.", "bbox_pred.")):
            parameter.copy_(0.05 * torch.randn(parameter.shape, generator=generator))
    detector.topk_candidates = 10**6


def assert_suppressed_as_torchvision_does(boxes, scores, expected, overlap, least_side=0):
    assert len(expected["scores"]) > 5
    boxes = (boxes if boxes.ndim == 3 else boxes[:, None].expand(*scores.shape, 4)).reshape(-1, 4)
    labels, scores = torch.arange(scores.shape[1]).repeat(len(scores)), scores.flatten()
    kept = remove_small_boxes(boxes, least_side)
    kept = kept[scores[kept] > 0.05]
    kept = kept[batched_nms(boxes[kept], scores[kept], labels[kept], overlap)[:100]]
    found = {"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept]}
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("detector", ["fcos", "retinanet", "faster_rcnn"])
def test_suppressing_the_exported_boxes_gives_the_detectors_own(tmp_path, detector):
    settings = [f"model.detector={detector}", "data.size=[72,100]", "model.extra_levels=true"]
    trainer = tiny_trainer("detection/small", tmp_path, *settings)
    model, pixels = trainer.model.double(), torch.randint(256, (2, 3, 72, 100), dtype=torch.uint8)
    make_decisive(model.detector)
    rules = (0.5, 1e-2) if detector == "faster_rcnn" else (model.detector.nms_thresh,)
    for boxes, scores, expected in zip(
        *trainer.export_step(pixels.double() / 255).values(), model(pixels), strict=True
    ):
        assert_suppressed_as_torchvision_does(boxes, scores, expected, *rules)


def test_boxes_of_every_size_are_pooled_as_torchvision_pools_them():
    generator, size = torch.Generator().manual_seed(0), (601, 950)
    levels = [torch.rand(2, 3, *(-(-side // 2**n) for side in size), generator=generator).double() for n in range(2, 7)]
    corners = (1.4 * torch.rand(2, 200, 2, 2, generator=generator) ** 2 - 0.1).clamp(0, 1).double().sort(2).values
    boxes = (corners * torch.tensor(size[::-1])).flatten(2)
    pool = MultiScaleRoIAlign(["0", "1", "2", "3"], 7, 2)
    expected = pool({str(index): level for index, level in enumerate(levels)}, list(boxes), [size] * 2)
    assert len(pool.map_levels(list(boxes)).unique()) == 4
    torch.testing.assert_close(_pooled(pool, levels, boxes, size).flatten(0, 1), expected)


@pytest.mark.long
def test_fusion_with_two_stages_gives_its_image_and_its_boxes_under_onnxruntime(tmp_path):
    trainer = tiny_trainer("fusion/small", tmp_path, "model.detector=faster_rcnn")
    make_decisive(trainer.model.detector)
    trainer.model.detector.rpn._pre_nms_top_n["testing"] = trainer.model.detector.rpn._post_nms_top_n["testing"] = 60
    export(trainer, tmp_path / "model.onnx")

    pixels = torch.randint(256, (4, 4, 64, 64), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    outputs = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": (pixels / 255).numpy()})
    fused, *found = map(torch.from_numpy, outputs)
    expected_image, detections = trainer.model(pixels)
    torch.testing.assert_close(fused, expected_image.clamp(0, 1))
    for boxes, scores, expected in zip(*found, detections, strict=True):
        assert_suppressed_as_torchvision_does(boxes, scores, expected, 0.5, 1e-2)
