import copy
import json
import shutil
import warnings

import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.models.detection import FCOS, RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.fcos import FCOSHead
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from safedist import Mean, SafedistError, TrainerConfig
from safedist.errors import SafedistWarning
from safedist.tasks.detection import DetectionData, DetectionModel, DetectionScores, DetectionTrainer
from safedist.tasks.detection.data import collate
from safedist.tasks.detection.norms import FrozenBatchNorm
from tests.tasks.boxes import CATEGORY_IDS, NAMES, SCENES, coco_content, write, write_coco, write_voc, write_yolo
from tests.tasks.detectors import pycocotools_scores, run_manual, tiny_model, value
from tests.tasks.runs import build

SIZE = (64, 96)
CLASSES = {"size": SIZE, "class_names": NAMES, "category_ids": CATEGORY_IDS}


def training_samples(root):
    dataset = DetectionData(root, size=SIZE, flip=0).train_loader.dataset
    return [dataset[index] for index in range(len(dataset))]


class Features(torch.nn.Module):
    out_channels = 64

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images):
        return dict(enumerate(self.model.features(images)))


@pytest.mark.parametrize("detector", ["fcos", "retinanet"])
def test_losses_and_detections_are_torchvisions(tmp_path, detector):
    model = tiny_model(DetectionModel, detector=detector).double()
    torch.nn.init.zeros_(model.detector.head.classification_head.cls_logits.bias)
    as_given = {"min_size": 64, "max_size": 96, "image_mean": [0] * 3, "image_std": [1] * 3, "score_thresh": 0.05}
    if detector == "fcos":
        anchors, head = AnchorGenerator(((8,), (16,), (32,)), ((1.0,),) * 3), FCOSHead(64, 1, 2)
        theirs = FCOS(Features(model), 2, anchor_generator=anchors, head=head, **as_given).double()
    else:
        anchors = AnchorGenerator(((32, 40, 50), (64, 80, 101), (128, 161, 203)), ((0.5, 1.0, 2.0),) * 3)
        theirs = RetinaNet(Features(model), 2, anchor_generator=anchors, detections_per_img=100, **as_given).double()
    theirs.head.load_state_dict(model.detector.head.state_dict())

    batch = collate([sample for sample in training_samples(write_voc(tmp_path)) if len(sample["targets"]["labels"])])
    images, targets = batch["images"].double(), [t | {"boxes": t["boxes"].double()} for t in batch["targets"]]
    # Many boxes of all sizes, so that they overlap, and every level has some.
    corners = torch.rand(40, 2, 2, dtype=torch.float64).sort(dim=1).values * torch.tensor(SIZE[::-1])
    targets[0] = {"boxes": corners.flatten(1), "labels": torch.randint(2, (40,))}
    ours = {name: value(term) for name, term in model(images, targets).items()}
    expected = theirs(list(images), targets)
    torch.testing.assert_close(ours, expected, rtol=1e-12, atol=0)
    for name in expected:
        gradients = [
            torch.autograd.grad(
                terms[name],
                [*head.parameters(), *model.pyramid.parameters()],
                retain_graph=True,
                materialize_grads=True,
            )
            for terms, head in ((ours, model.detector.head), (expected, theirs.head))
        ]
        torch.testing.assert_close(*gradients, rtol=0, atol=1e-11)
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(images), theirs.eval()(list(images)))


def beside_plain_loop(samples, detector, out):
    model = tiny_model(DetectionModel, detector=detector).double()
    plain = copy.deepcopy(model)
    # On three ranks: two without objects, then a batch without objects that leaves a rank idle.
    loader = DataLoader(samples, batch_sampler=[[0, 1, 2], [3, 4, 0, 1], [1, 2]], collate_fn=collate)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    DetectionTrainer(
        model, optimizer, loader, TrainerConfig(max_epochs=1, device="cpu", output_dir=out), **CLASSES
    ).fit()

    optimizer = torch.optim.SGD(plain.parameters(), 1e-3)
    for batch in loader:
        optimizer.zero_grad()
        sum(map(value, plain(batch["images"], batch["targets"]).values())).backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=1e-9, rtol=0)


@pytest.mark.parametrize("detector", ["fcos", "retinanet"])
def test_three_ranks_train_as_a_plain_loop(pools, tmp_path, detector):
    pools[3].run(beside_plain_loop, training_samples(write_voc(tmp_path / "data")), detector, tmp_path / "run")


@pytest.mark.parametrize("detector", ["fcos", "retinanet", "faster_rcnn"])
def test_batch_without_objects_teaches_background(tmp_path, detector):
    model = tiny_model(DetectionModel, detector=detector)
    batch = collate(training_samples(write_voc(tmp_path))[1:3])
    losses = model(batch["images"], batch["targets"])
    assert all(term.count > 0 for term in losses.values() if isinstance(term, Mean))
    sum(map(value, losses.values())).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert next(model.backbone.parameters()).grad.any()


@pytest.mark.parametrize("seed", range(4))
def test_every_side_of_fcos_boxes_learns_from_the_first_batch(tmp_path, seed):
    torch.manual_seed(seed)
    model = DetectionModel(3, "test_resnet", pretrained=False)
    batch = collate(training_samples(write_voc(tmp_path))[:1])
    value(model(batch["images"], batch["targets"])["bbox_regression"]).backward()
    assert model.detector.head.regression_head.bbox_reg.bias.grad.all()


@pytest.mark.parametrize("detector", ["fcos", "retinanet", "faster_rcnn"])
def test_boxes_keep_full_precision_under_autocast(tmp_path, detector):
    model = tiny_model(DetectionModel, detector=detector)
    batch = collate(training_samples(write_voc(tmp_path))[:2])
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        losses = [value(term) for term in model(batch["images"], batch["targets"]).values()]
        found = model.eval()(batch["images"])[0]
    assert {tensor.dtype for tensor in [*losses, found["boxes"], found["scores"]]} == {torch.float32}
    assert set(found["labels"].tolist()) <= {0, 1}


class NoisyOracle(DetectionTrainer):
    """Finds each object twice, roughly, on the canvas. Its few scores make ties, which the order of images decides."""

    def eval_step(self, batch):
        found = [
            guess(target, placement) for target, placement in zip(batch["targets"], batch["placements"], strict=True)
        ]
        self.metrics["scores"].update(*self._to_score(found, batch))


def guess(target, placement):
    random = torch.Generator().manual_seed(int(target["boxes"].sum()))
    boxes, labels = target["boxes"].repeat(2, 1), target["labels"].repeat(2)
    boxes += 0.3 * (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2) * (torch.rand(boxes.shape, generator=random) - 0.5)
    scale = torch.tensor(placement.scaled[::-1] * 2).double() / torch.tensor(placement.original[::-1] * 2)
    return {"boxes": boxes * scale, "labels": labels, "scores": torch.randint(1, 5, labels.shape, generator=random) / 4}


def oracle_scores(root, out):
    data = DetectionData(root, size=SIZE, val_batch_size=7)
    model = torch.nn.Linear(1, 1)
    trainer = NoisyOracle(
        model,
        torch.optim.SGD(model.parameters()),
        data.train_loader,
        TrainerConfig(max_steps=1, device="cpu", output_dir=out),
        val_loader=data.val_loader,
        metrics={"scores": DetectionScores(data.class_names)},
        **CLASSES | {"class_names": data.class_names, "category_ids": data.category_ids},
    )
    return trainer.evaluate()


@pytest.mark.parametrize("source", ["drawn", "detection-coco-tiny"])
def test_scores_on_three_ranks_equal_pycocotools(pools, tmp_path, real_data, source):
    root = write_coco(tmp_path / "data") if source == "drawn" else real_data(source)
    path = root / "annotations/instances_val2017.json"
    content = json.loads(path.read_text())
    if source == "drawn":
        crowd = {"id": 9, "image_id": 12, "category_id": 7, "bbox": [0, 0, 60, 60], "iscrowd": 1, "area": 1}
        content["annotations"].append(crowd)
        write(path, json.dumps(content))

    data, results = DetectionData(root, size=SIZE), []
    for sample, image in zip(data.val_loader.dataset, sorted(content["images"], key=lambda i: i["id"]), strict=True):
        found, (height, width) = guess(sample["targets"], sample["placements"]), sample["placements"].scaled
        for (left, top, right, bottom), label, score in zip(
            *(column.tolist() for column in found.values()), strict=True
        ):
            left, right = (min(max(x / width, 0), 1) * image["width"] for x in (left, right))
            top, bottom = (min(max(y / height, 0), 1) * image["height"] for y in (top, bottom))
            result = {"image_id": image["id"], "category_id": data.category_ids[label], "score": score}
            results.append(result | {"bbox": [left, top, right - left, bottom - top]})

    expected = pycocotools_scores(content, results)
    assert 0.2 < expected["ap"] < 0.8
    for scores in pools[3].run(oracle_scores, root, tmp_path / "run"):
        assert scores == pytest.approx(expected, abs=1e-9)


def test_scores_without_detections_or_objects_are_zero():
    none = {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0, dtype=torch.long), "scores": torch.zeros(0)}
    one = {"boxes": torch.tensor([[0.0, 0, 5, 5]]), "labels": torch.tensor([1]), "scores": torch.ones(1)}
    zeros = {"ap": 0, "ap50": 0, "ap75": 0}
    assert DetectionScores(NAMES)([none], [one]) == zeros | {"ap/red": 0}
    assert DetectionScores(NAMES)([one], [none]) == zeros
    assert DetectionScores(NAMES)([one, none], [one, none])["ap"] == pytest.approx(1)


def test_other_data_set_is_scored_by_class_name(tmp_path):
    def scores(class_names):
        data, model = DetectionData(tmp_path, size=SIZE), tiny_model(DetectionModel)
        trainer = DetectionTrainer(
            model,
            torch.optim.SGD(model.parameters()),
            data.train_loader,
            TrainerConfig(max_steps=1, device="cpu", output_dir=tmp_path / ".run"),
            val_loader=data.val_loader,
            metrics={"scores": DetectionScores(class_names)},
            **CLASSES | {"class_names": class_names},
        )
        return trainer.evaluate()

    for path in write_voc(tmp_path).glob("Annotations/*"):
        write(path, path.read_text().replace("blue thing", "red"))
    assert set(scores(NAMES)) == {"ap", "ap50", "ap75", "ap/red"}
    with pytest.raises(SafedistError, match=r"has the classes \['red'\]"):
        scores(["cat", "dog"])


@pytest.mark.long
def test_manuals_commands_learn_and_predictions_score_the_same(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(write_coco(tmp_path / "my-photos") / "val2017", "more-photos")
    shutil.copy("my-photos/train2017/a1.png", "photo.jpg")
    write_yolo(tmp_path / "other-photos")
    printed, out = run_manual("detection.md", steps=80), tmp_path / "found"
    scores = json.loads(printed["launch"])
    assert scores["ap50"] > 0.5
    assert json.loads(printed["eval"]) == pytest.approx(scores, abs=1e-6)
    assert (out / "photo-boxes.jpg").exists()

    ids = {stem: image_id for image_id, stem in enumerate(SCENES["val"], start=10)}
    rows = json.loads((out / "detections.json").read_text())
    results = [row | {"image_id": ids[row["image_id"]]} for row in rows if row["image_id"] != "photo"]
    assert pycocotools_scores(coco_content(SCENES["val"]), results) == pytest.approx(scores, abs=1e-6)
    for stem, (size, _) in SCENES["val"].items():
        assert Image.open(out / f"{stem}-boxes.jpg").size == size


@pytest.mark.parametrize(
    ("recipe", "write_set"), [("fcos_r50", write_coco), ("retinanet_r50", write_yolo), ("faster_rcnn_r50", write_voc)]
)
def test_full_size_recipe_steps_and_evaluates(tmp_path, recipe, write_set):
    options = ["model.pretrained=false", "model.backbone=resnet10t", "model.channels=64", "data.size=[64,96]"]
    options += ["data.batch_size=2", "run.max_steps=2", f"run.output_dir={tmp_path}/run"]
    with warnings.catch_warnings():
        warnings.simplefilter("error", SafedistWarning)
        trainer = build(f"detection/{recipe}", write_set(tmp_path / "data"), *options)
        before = copy.deepcopy(dict(trainer.model.named_parameters()))
        assert set(trainer.fit()) == {"ap", "ap50", "ap75", "ap/blue thing", "ap/red"}
    changed = {name for name, tensor in trainer.model.named_parameters() if not torch.equal(tensor, before[name])}
    assert {name.split(".")[0] for name in changed} == {"backbone", "pyramid", "detector"}
    assert not any(name.startswith("backbone.layer1") for name in changed)


@pytest.mark.parametrize("scale", [lambda x: x, lambda x: 2 * x - 1, lambda x: (x - 0.45) / 0.22])
def test_floats_that_are_not_from_0_to_255_are_refused(scale):
    with pytest.raises(SafedistError, match=r"(?s)from 0 to 255, but was given floats.*byte"):
        tiny_model(DetectionModel).eval()(scale(torch.rand(1, 3, *SIZE)))


def test_group_norm_in_layout_is_torchs():
    norm = tiny_model(DetectionModel).double().detector.head.regression_head.conv[1]
    for parameter in norm.parameters():
        parameter.data.normal_()
    maps = (3 + torch.randn(3, 64, 5, 7, dtype=torch.float64)).contiguous(memory_format=torch.channels_last)
    inputs, upstream = [maps.requires_grad_(), *norm.parameters()], torch.randn_like(maps)
    ours, theirs = norm.in_layout(maps), torch.nn.functional.group_norm(maps, 32, norm.weight, norm.bias)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-12)
    gradients = [torch.autograd.grad(result, inputs, upstream) for result in (ours, theirs)]
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-11)
    assert all(one.is_contiguous(memory_format=torch.channels_last) for one in (ours, gradients[0][0]))


def test_frozen_batch_norm_in_layout_is_torchs():
    norm, maps = torch.nn.BatchNorm2d(4).double().eval(), torch.randn(2, 4, 3, 5, dtype=torch.float64)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        tensor.data.uniform_(0.5, 2)
    torch.testing.assert_close(FrozenBatchNorm(norm).in_layout(maps), norm(maps), rtol=0, atol=1e-12)


def test_frozen_batch_norm_stays_frozen_and_keeps_its_keys():
    model, usual = tiny_model(DetectionModel, freeze_batch_norm=True), tiny_model(DetectionModel)
    sum(level.sum() for level in model.eval().train().features(255 * torch.rand(2, 3, *SIZE))).backward()
    torch.testing.assert_close(model.state_dict(), usual.state_dict(), atol=0, rtol=0)
    assert model.backbone.bn1.weight.grad is None
    assert model.backbone.conv1[0].weight.grad.any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"channels": 50}, "model.channels"),
        ({"frozen": ["trunk.*"]}, "model.frozen"),
        ({"head_convs": 5}, "model.head_convs"),
    ],
)
def test_bad_model_setting_is_named(options, message):
    with pytest.raises(SafedistError, match=message):
        tiny_model(DetectionModel, **options)


@pytest.mark.parametrize("size", [(1, 1), (2, 2), (4, 1), (3, 5)])
def test_the_coarsest_levels_equal_torchvisions_also_in_bf16_on_the_narrowest_maps(size):
    torch.manual_seed(0)
    ours = DetectionModel(2, "test_resnet", pretrained=False, channels=64).pyramid.extra_blocks
    theirs, x = LastLevelP6P7(64, 64), torch.randn(1, 64, *size)
    theirs.load_state_dict(ours.state_dict())

    def levels_and_gradients(block):
        levels, _ = block([x], [x], ["p5"])
        return levels, torch.autograd.grad(levels[1].float().sum() + levels[2].float().sum(), block.p7.weight)

    expected = levels_and_gradients(theirs)
    torch.testing.assert_close(levels_and_gradients(ours), expected)
    for _ in range(5):
        with torch.autocast("cpu"):
            torch.testing.assert_close(levels_and_gradients(ours)[1], expected[1], atol=0.05, rtol=0.02)
