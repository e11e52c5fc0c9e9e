"""What makes a recipe quick on an accelerator: no waits, one graph, and 8-bit samples that are otherwise unchanged."""

import os
from contextlib import ExitStack
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2

from safedist._data.moving import to_device
from safedist.tasks._dense.transforms import Augmentation
from safedist.tasks._loaders import worker_count
from safedist.tasks.detection.targets import padded
from safedist.tasks.segmentation import SegmentationData
from tests.simulated import device
from tests.tasks.detectors import value
from tests.tasks.drawn import blocks, write_set
from tests.tasks.runs import build
from tests.tasks.tiny_recipes import write_data

ONE_GRAPH = ["reid/sbs_r50_ibn", "detection/fcos_r50", "detection/retinanet_r50", "depth/nyu_r50", "segmentation/small"]
ONE_GRAPH += ["fusion/m3fd"]


def tiny(recipe, folder, *settings):
    return build(recipe, folder, *write_data(recipe, folder), f"run.output_dir={folder / 'run'}", *settings)


def total(losses):
    return sum(map(total, losses.values())) if isinstance(losses, dict) else value(losses)


def waits_of_the_loss(recipe, folder):
    trainer = tiny(recipe, folder, "run.device=sim", *["model.freeze_batch_norm=true"] * ("fcos" in recipe))
    batch = to_device(next(iter(trainer.train_loader)), trainer.device)
    with device.counting() as counts:
        total(trainer.compute_loss(batch)).backward()
    assert counts.operators["convolution_backward"] > 5
    return counts.waits


@pytest.mark.parametrize("recipe", ONE_GRAPH)
def test_no_loss_waits_for_the_device(simulated_pools, tmp_path, recipe):
    assert simulated_pools[1].run(waits_of_the_loss, recipe, tmp_path) == [{}]


def graphs_of_an_epoch(recipe, folder):
    term = {"re": "triplet", "fu": "fusion", "se": "out"}.get(
        recipe[:2], "scale_invariant" if "depth" in recipe else "classification"
    )
    trainer, graphs = tiny(recipe, folder, f"trainer.loss_weights.{term}=2"), []
    torch.compiler.reset()
    compiled = torch.compile(
        trainer.compute_loss, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    # Outside a step these two cannot be traced. On one process they do nothing.
    with ExitStack() as patches:
        for name in ("depth.losses.all_sum", "segmentation.losses.all_sum", "reid.losses.all_gather"):
            patches.enter_context(mock.patch(f"safedist.tasks.{name}", lambda x: x))
        for batch in trainer.train_loader:
            compiled(batch)
    return len(graphs)


@pytest.mark.parametrize(
    "recipe", [pytest.param(recipe, marks=[pytest.mark.long] * ("fcos" not in recipe)) for recipe in ONE_GRAPH]
)
def test_each_loss_is_one_graph_for_a_whole_epoch(pools, tmp_path, recipe):
    assert pools[1].run(graphs_of_an_epoch, recipe, tmp_path) == [1]


def test_boxes_are_padded_to_few_counts():
    def slots(count):
        return padded([{"boxes": torch.ones(count, 4), "labels": torch.ones(count)}], 8)["labels"].shape[1]

    assert {slots(count) for count in range(129)} == {8, 32, 128}


@pytest.mark.parametrize(
    ("zoom", "rotation"), [((0.5, 2), 0), ((0.9, 1.2), 5), ((1, 1), 0), ((1, 1), 40), ((10, 12), 0)]
)
def test_maps_are_augmented_as_torchvision_augments_the_whole_picture(zoom, rotation):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (70, 110, 3), np.uint8))
    target = torch.from_numpy(blocks(range(9), (35, 55), 0, np.int16))
    fill = {tv_tensors.Image: [124, 116, 104], tv_tensors.Mask: -1}
    turn = [v2.RandomRotation(rotation, InterpolationMode.BILINEAR, fill=fill)] * bool(rotation)
    steps = [*turn, v2.RandomCrop((48, 64), pad_if_needed=True, fill=fill), v2.RandomHorizontalFlip()]
    augment = Augmentation((60, 90), (48, 64), zoom, rotation, flip=True, colour_jitter=0.3, blank=-1)
    for seed in range(20):
        torch.manual_seed(seed)
        factor = torch.empty(()).uniform_(*zoom).item()
        size = round(60 * factor), round(90 * factor)
        whole = tv_tensors.Image(image.resize(size[::-1], Image.Resampling.BILINEAR))
        mask = tv_tensors.Mask(F.interpolate(target[None, None].float(), size, mode="nearest-exact")[0, 0].short())
        expected = v2.Compose([*steps, v2.ColorJitter(0.3, 0.3, 0.3)])(whole, mask)
        torch.manual_seed(seed)
        pixels, moved = augment(image, target)
        assert torch.equal(moved, expected[1])
        # Only the window of a large picture is scaled. Pillow holds its corners in float32, so a tie may round the
        # other way, and each of the three changes of colour may magnify that.
        gaps = (pixels.int() - expected[0]).abs()
        assert gaps.max() <= 4 and gaps.float().mean() < 0.1 if factor > 2 else not gaps.any()


@pytest.mark.parametrize("zoom", [(0.75, 0.8), (2, 3)])
def test_decoding_a_png_only_down_to_the_window_changes_no_sample(tmp_path, zoom):
    root = write_set(tmp_path, [blocks([0, 1], (1000, 1000), 0, np.uint8)], [np.eye(40, dtype=np.uint8)])
    dataset = SegmentationData(root, train_size=(64, 64), zoom=zoom).train_loader.dataset
    whole = dataset.read(dataset.pairs[0])
    assert not np.asarray(dataset.read(dataset.pairs[0], 0.5)[0])[500:].any()
    for seed in range(8):
        torch.manual_seed(seed)
        expected = dataset.transform(*whole)
        torch.manual_seed(seed)
        torch.testing.assert_close(dataset[0], expected, rtol=0, atol=0)


def test_reid_gives_its_model_what_erasing_after_normalising_gives(tmp_path):
    trainer, seen = tiny("reid/small", tmp_path, "data.erase=0.7"), []
    trainer.model.backbone.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    steps = [v2.Resize((32, 32), InterpolationMode.BICUBIC), v2.RandomApply([v2.AutoAugment()], 0)]
    steps += [v2.RandomHorizontalFlip(), v2.RandomCrop(32, padding=6), v2.PILToTensor()]
    # The means are those of timm's test_resnet.
    steps += [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.5] * 3), v2.RandomErasing(0.7)]
    dataset = trainer.train_loader.dataset
    torch.manual_seed(0)
    expected = torch.stack([v2.Compose(steps)(Image.open(shot.path)) for shot in dataset.shots])
    torch.manual_seed(0)
    batch = trainer.train_loader.collate_fn(list(dataset))
    assert batch["image"].dtype == torch.uint8
    assert batch["identity"].tolist() == [shot.identity for shot in dataset.shots]
    trainer.compute_loss(batch)
    torch.testing.assert_close(seen[0], expected)


@pytest.mark.parametrize(
    ("cores", "ranks", "accelerator", "workers"),
    [(2, 2, False, 0), (32, 2, False, 2), (16, 2, True, 7), (96, 1, True, 16)],
)
def test_automatic_workers_follow_the_ranks_cores(monkeypatch, cores, ranks, accelerator, workers):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: accelerator)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert worker_count("auto") == workers


@pytest.mark.parametrize("deterministic", [False, True])
def test_cudnn_chooses_its_kernels_in_training_unless_the_run_is_deterministic(pools, tmp_path, deterministic):
    assert pools[1].run(cudnn_setting_in_and_after_fit, tmp_path, deterministic) == [[not deterministic, False]]


def cudnn_setting_in_and_after_fit(folder, deterministic):
    trainer, seen = tiny("reid/bot_r50", folder, "run.max_steps=1", f"run.deterministic={deterministic}"), []
    trainer.after_step(lambda: seen.append(torch.backends.cudnn.benchmark))
    trainer.fit()
    return [*seen, torch.backends.cudnn.benchmark]
