"""The user's transform, backbone, weights and loss weights, in every task."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from torchvision.transforms import v2

from safedist import SafedistError
from safedist.tasks.depth import DepthData, DepthModel
from safedist.tasks.detection import DetectionData, DetectionModel
from safedist.tasks.fusion import FusionData, FusionModel
from safedist.tasks.reid import ReidData, ReidModel
from safedist.tasks.segmentation import BiSeNetV2, SegmentationData, SegmentationModel
from tests.commands import command, succeed
from tests.run_folder import log_of
from tests.tasks.boxes import write_voc
from tests.tasks.detectors import value
from tests.tasks.own_parts import OWN_PARTS, Stages
from tests.tasks.runs import build
from tests.tasks.tiny_recipes import write_data
from tests.verifying import verify

TASKS = ["reid", "detection", "depth", "segmentation", "fusion"]
EXAMPLE = Path(__file__).parents[2] / "examples/own_detection.yaml"
BOXES = {"channels": 64, "head_convs": 1}
MODELS = {
    "reid": lambda **options: ReidModel(3, last_stride=2, **options),
    "detection": lambda **options: DetectionModel(2, **BOXES, **options),
    "depth": lambda **options: DepthModel(channels=8, **options),
    "segmentation": lambda **options: SegmentationModel(3, channels=8, **options),
    "fusion": lambda **options: FusionModel(2, **BOXES, **options),
}
DATA = {
    "reid": lambda root, **options: ReidData(root, (64, 64), 4, 2, erase=0, **options),
    "detection": lambda root, **options: DetectionData(root, size=(64, 64), **options),
    "depth": lambda root, **options: DepthData(root, size=(64, 64), **options),
    "segmentation": lambda root, **options: SegmentationData(root, size=(64, 64), **options),
    "fusion": lambda root, **options: FusionData(root, size=(64, 64), **options),
}


def tiny(recipe, folder, *settings):
    return build(recipe, folder, *write_data(recipe, folder), f"run.output_dir={folder / 'run'}", *settings)


def terms(losses, prefix=""):
    if not isinstance(losses, dict):
        return {prefix[:-1]: value(losses)}
    return {name: term for key, inner in losses.items() for name, term in terms(inner, f"{prefix}{key}/").items()}


def first_terms(trainer):
    torch.manual_seed(0)
    random.seed(0)
    return terms(trainer.compute_loss(next(iter(trainer.train_loader))))


@pytest.mark.parametrize("task", TASKS)
def test_three_ranks_equal_one_with_own_parts(pools, tmp_path, task):
    recipe, data = f"{task}/small", tmp_path / "set"
    same, text = verify(pools, 3, tmp_path, recipe, f"data.root={data}", *write_data(recipe, data), *OWN_PARTS)
    assert same, text


def test_the_example_trains_stops_resumes_predicts_and_exports(command_pools, tmp_path):
    one, data, run = command_pools[1], tmp_path / "set", tmp_path / "run"
    sizes = [setting for setting in write_data("detection/small", data) if "backbone" not in setting]
    launch = ["launch", EXAMPLE, f"data.root={data}", *sizes, "run.max_steps=3", "run.log_every=1"]
    assert command(command_pools[2], *launch, f"run.output_dir={run}", stop_after=1).status == 143
    assert "ap" in json.loads(succeed(one, *launch, f"run.output_dir={run}", "--resume", "auto"))
    assert [line["loss/background"] > 0 for line in log_of(run) if "loss" in line] == [True] * 3
    succeed(one, "predict", run, data / "images/val/b1.png", "--out", tmp_path / "out", "--trust")
    assert (tmp_path / "out/b1-boxes.jpg").is_file()
    succeed(one, "export", run, "--out", tmp_path / "model.pt2", "--trust")


@pytest.mark.parametrize("task", TASKS)
def test_a_plain_vit_trains_at_a_size_that_its_patches_do_not_divide(tmp_path, task):
    sizes = ["data.size=[72,100]", *["data.train_size=[72,100]"] * (task in ("depth", "segmentation"))]
    trainer = tiny(f"{task}/small", tmp_path, "model.backbone=test_vit", *sizes)
    sum(first_terms(trainer).values()).backward()
    assert [name for name, one in trainer.model.named_parameters() if one.requires_grad and one.grad is None] == []


@pytest.mark.parametrize(
    ("backbone", "strides"),
    [
        (Stages, [4, 8, 16]),
        (lambda: Stages(lambda maps: dict(enumerate(maps[1:]))), [8, 16]),
        (lambda: torch.nn.Conv2d(3, 8, 14, 14), [8, 16, 32]),
        (lambda: "test_vit", [8, 16, 32]),
        (lambda: "swin_tiny_patch4_window7_224", [8, 16, 32]),
    ],
    ids=["list", "mapping", "patches-of-14", "vit", "channels-last"],
)
def test_each_level_has_the_size_of_its_stride(backbone, strides):
    model = MODELS["detection"](backbone=backbone(), pretrained=False, extra_levels=False)
    levels = model.features(torch.zeros(1, 3, 224, 448, dtype=torch.uint8))
    assert model.strides == strides
    assert [level.shape[2:] for level in levels] == [(224 // stride, 448 // stride) for stride in strides]


def test_the_trial_leaves_the_backbone_as_it_was():
    backbone = Stages()
    MODELS["depth"](backbone=backbone)
    assert backbone.stages[0][1].training and backbone.stages[0][1].num_batches_tracked == 0


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(
    ("finish", "found"),
    [
        (lambda maps: maps[-1].mean((2, 3)), r"gave \[2, 12\]\.\nExpected .*\[2, channels, 224 / stride"),
        (lambda maps: maps[::-1], r"gave \[2, 12, 14, 14\], \[2, 8, 28, 28\].*\nExpected .* from fine to coarse"),
        (lambda maps: [one.permute(0, 2, 3, 1) for one in maps], r"gave \[2, 56, 56, 6\]"),
        (lambda maps: maps[0] + maps[1], r"fails on images of shape \[2, 3, 224, 224\].*\n.*model\.trial_size"),
    ],
)
def test_a_backbone_that_does_not_fit_is_named_with_its_shapes(task, finish, found):
    with pytest.raises(SafedistError, match=rf"model\.backbone: .*{found}"):
        MODELS[task](backbone=Stages(finish))


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("name", ["test_convnext", "test_vit"])
def test_a_backbone_starts_from_the_file_of_its_classifier(tmp_path, task, name):
    weights, path = timm.create_model(name).state_dict(), str(tmp_path / "weights.safetensors")
    save_file({key: torch.full_like(tensor, 0.25) for key, tensor in weights.items()}, path)
    assert all((one == 0.25).all() for one in MODELS[task](backbone=name, pretrained=path).backbone.parameters())
    with pytest.raises(SafedistError, match=r"model\.pretrained: .*stages\.0\.0\.weight: expected \[6, 3, 3, 3\]"):
        MODELS[task](backbone=Stages(), pretrained=path)


def test_bisenets_branches_start_from_a_run_with_other_classes(tmp_path):
    source = BiSeNetV2(2)
    torch.save(source.state_dict(), tmp_path / "weights.pt")
    model = BiSeNetV2(5, pretrained=str(tmp_path / "weights.pt"))
    torch.testing.assert_close(model.semantic.state_dict(), source.semantic.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("task", ["reid", "depth", "segmentation"])
@pytest.mark.parametrize(
    ("settings", "mean", "std"),
    [([], [0.5] * 3, [0.5] * 3), (["model.normalisation=imagenet"], [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])],
)
def test_a_backbone_gets_the_means_that_it_was_trained_with(tmp_path, task, settings, mean, std):
    trainer, seen = tiny(f"{task}/small", tmp_path, *settings), []
    trainer.model.eval().backbone.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    pixels = torch.randint(256, (2, 3, 64, 64), dtype=torch.uint8)
    trainer.model(pixels)
    trainer.export_step(pixels / 255)
    torch.testing.assert_close(seen[:2], [v2.functional.normalize(pixels / 255, mean, std)] * 2)


@pytest.mark.parametrize(
    ("task", "weights", "factors"),
    [
        ("reid", {"triplet": 3}, {"triplet": 3}),
        ("detection", {"classification": 0, "bbox_ctrness": 2}, {"classification": 0, "bbox_ctrness": 2}),
        ("depth", {"scale_invariant": 0.5}, {"scale_invariant": 0.5}),
        ("segmentation", {"aux": 2}, {"aux": 2}),
        ("fusion", {"fusion": 2, "fusion/ssim": 3}, {"fusion/ssim": 6, "fusion/laplacian": 2, "fusion/intensity": 2}),
    ],
)
def test_each_term_is_multiplied_by_its_weight(tmp_path, task, weights, factors):
    plain = first_terms(tiny(f"{task}/small", tmp_path / "a"))
    weighted = first_terms(tiny(f"{task}/small", tmp_path / "b", f"trainer.loss_weights={json.dumps(weights)}"))
    assert factors.keys() <= plain.keys()
    torch.testing.assert_close(weighted, {name: factors.get(name, 1) * term for name, term in plain.items()})


def test_a_weight_for_no_term_is_refused(tmp_path):
    with pytest.raises(SafedistError, match=r"loss_weights has triplets, but the loss's terms are identity, triplet"):
        first_terms(tiny("reid/small", tmp_path, "trainer.loss_weights.triplets=2"))


def first_sample(task, root, transform):
    dataset = DATA[task](root, transform=transform).train_loader.dataset
    torch.manual_seed(0)
    random.seed(0)
    return dataset[0]


@pytest.mark.parametrize("task", TASKS)
def test_a_transform_moves_the_picture_with_its_target(tmp_path, task):
    write_data(f"{task}/small", tmp_path)
    plain = first_sample(task, tmp_path, None)
    found = first_sample(task, tmp_path, [v2.ToDtype(torch.float32, scale=True), v2.RandomVerticalFlip(1)])
    if task == "reid":
        assert torch.equal(found["image"], plain["image"].flip(-2))
    elif task in ("depth", "segmentation"):
        torch.testing.assert_close(found, tuple(one.flip(-2) for one in plain), rtol=0, atol=0)
    else:
        left, top, right, bottom = plain["targets"]["boxes"].T
        assert len(left) and torch.equal(found["images"], plain["images"].flip(-2))
        torch.testing.assert_close(found["targets"]["boxes"], torch.stack([left, 64 - bottom, right, 64 - top], dim=1))


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (v2.Resize((20, 30)), r"a picture of shape \[3, 64, 64\], but gave Image \[3, 20, 30\]"),
        ([v2.ToDtype(torch.float32, scale=True), v2.Normalize([2] * 3, [1] * 3)], "Leave Normalize out"),
        (lambda: None, r"was called with \(Image \[3, 64, 64\]"),
        (lambda *_: None, "but gave NoneType"),
        ("ColorJitter", "cannot be called"),
    ],
)
def test_a_transform_that_does_not_fit_is_named_at_once(tmp_path, task, transform, message):
    write_data(f"{task}/small", tmp_path)
    with pytest.raises(SafedistError, match=rf"data\.transform.*{message}"):
        DATA[task](tmp_path, transform=transform)


@pytest.mark.parametrize(("task", "blank"), [("segmentation", -1), ("depth", 0)])
@pytest.mark.parametrize("fill", [0, 128])
def test_pixels_that_a_transform_adds_to_a_map_teach_nothing(tmp_path, task, blank, fill):
    write_data(f"{task}/small", tmp_path)
    _, plain = first_sample(task, tmp_path, None)
    _, found = first_sample(task, tmp_path, v2.Compose([v2.RandomAffine((0, 0)), v2.Pad([10, 0, -10, 0], fill)]))
    assert (found[:, :10] == blank).all() and torch.equal(found[:, 10:], plain[:, :-10])


def test_a_transform_may_drop_boxes_but_not_without_their_labels(tmp_path):
    root = write_voc(tmp_path)
    away = first_sample("detection", root, lambda image, target: (image, target | {"boxes": target["boxes"] + 100}))
    assert away["targets"]["labels"].tolist() == []
    with pytest.raises(SafedistError, match=r"a label for each box, of shape \[1\], but gave Tensor \[2\]"):
        first_sample("detection", root, lambda image, target: (image, target | {"boxes": target["boxes"][:1]}))


def test_a_mosaics_boxes_lie_on_its_objects(tmp_path):
    dataset, counts = DetectionData(write_voc(tmp_path), size=(96, 160), mosaic=1).train_loader.dataset, set()
    random.seed(0)
    for _ in range(30):
        sample = dataset[0]
        assert sample["images"].shape == (3, 96, 160)
        counts.add(len(sample["targets"]["labels"]))
        for label, box in zip(sample["targets"]["labels"].tolist(), sample["targets"]["boxes"], strict=True):
            left, top, right, bottom = box.round().int().tolist()
            assert (sample["images"][(2, 0)[label], top + 1 : bottom - 1, left + 1 : right - 1] > 150).all()
    # No image has more than two.
    assert max(counts) > 2


def batches_of_two_epochs(root, out, *settings):
    trainer, seen = build("detection/small", root, "run.max_steps=6", f"run.output_dir={out}", *settings), {}
    trainer.model.register_forward_pre_hook(
        lambda model, inputs: seen.update({trainer.step: inputs[0]}) if model.training else None
    )
    trainer.fit()
    return seen


def test_colour_and_mosaic_end_on_time_in_workers_that_keep_running(tmp_path):
    data = tmp_path / "set"
    settings = write_data("detection/small", data)
    strong = ["data.mosaic=1", "data.colour_jitter=0.4", "data.augment_epochs=1", "data.workers=1"]
    plain = batches_of_two_epochs(data, tmp_path / "plain", *settings)
    ended = batches_of_two_epochs(data, tmp_path / "ended", *settings, *strong)
    assert [torch.equal(plain[step], ended[step]) for step in range(6)] == [False] * 3 + [True] * 3


def test_a_large_photograph_is_decoded_small_and_keeps_its_boxes(tmp_path):
    pixels = np.zeros((1200, 1600, 3), np.uint8)
    pixels[300:900, 400:800] = 255
    for split in ("train", "val"):
        for folder in ("images", "labels"):
            (tmp_path / folder / split).mkdir(parents=True)
        Image.fromarray(pixels).save(tmp_path / f"images/{split}/{split}.jpg", quality=80 + len(split))
        (tmp_path / f"labels/{split}/{split}.txt").write_text("0 0.375 0.5 0.25 0.5\n")
    dataset = DetectionData(tmp_path, size=(96, 128), flip=0, reduced_decoding=True).train_loader.dataset
    assert dataset.pictures.read(dataset.records[0], 128)[0].size == (200, 150)
    whole = DetectionData(tmp_path, size=(96, 128)).train_loader.dataset
    assert whole.pictures.read(whole.records[0], 128)[0].size == (1600, 1200)
    rows, columns = (dataset[0]["images"][0] > 127).nonzero().T
    assert dataset[0]["targets"]["boxes"].tolist() == [[32, 24, 64, 72]]
    assert [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] == [32, 24, 64, 72]


@pytest.mark.parametrize(("recipe", "factor"), [("detection/small", 0.5), ("fusion/small", 0.25), ("fusion/m3fd", 0.5)])
def test_the_backbones_rate_follows_the_optimizers(tmp_path, recipe, factor):
    groups = tiny(recipe, tmp_path, "optimizer.lr=1e-4").optimizers["default"].param_groups
    assert [group["initial_lr"] for group in groups] == pytest.approx([1e-4, factor * 1e-4])


def test_weights_that_were_trained_on_other_means_do_not_load_unnoticed():
    earlier = MODELS["depth"](backbone="test_resnet", pretrained=False, normalisation="imagenet").state_dict()
    with pytest.raises(RuntimeError, match="normalisation"):
        MODELS["depth"](backbone="test_resnet", pretrained=False).load_state_dict(earlier)


@pytest.mark.parametrize("detector", ["fcos", "retinanet", "faster_rcnn"])
def test_a_detector_that_starts_from_classes_in_another_order_finds_the_same(tmp_path, detector):
    source = tiny("detection/small", tmp_path / "a", f"model.detector={detector}", "run.max_steps=1")
    source.fit()
    names = f"trainer.class_names={json.dumps(source.class_names[::-1])}"
    swapped = tiny(
        "detection/small", tmp_path / "b", f"model.detector={detector}", names, f"run.init_from={tmp_path}/a/run"
    )
    images = torch.rand(1, 3, 64, 64)
    ours, theirs = (trainer.model.eval().before_suppression(255 * images) for trainer in (swapped, source))
    assert not torch.allclose(ours["scores"], theirs["scores"])
    torch.testing.assert_close(ours["scores"].flip(2), theirs["scores"])
    torch.testing.assert_close(ours["boxes"].flip(2) if detector == "faster_rcnn" else ours["boxes"], theirs["boxes"])


@pytest.mark.parametrize("task", TASKS)
def test_a_training_sample_is_named_by_its_picture(tmp_path, task):
    write_data(f"{task}/small", tmp_path)
    dataset = DATA[task](tmp_path).train_loader.dataset
    names = {Path(dataset.sample_name(index)) for index in range(len(dataset))}
    assert len(names) == len(dataset) and all(path.is_file() and "train" in path.as_posix() for path in names)
