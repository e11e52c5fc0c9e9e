"""Segmentation: label files, hard-pixel mining and the scores, against NumPy and a plain loop."""

import math
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from PIL import Image
from torch.nn import functional as F

from safedist import SafedistError
from safedist.errors import SafedistWarning
from safedist.tasks.segmentation import (
    BiSeNetV2,
    SegmentationData,
    SegmentationModel,
    SegmentationScores,
    SegmentationTrainer,
    losses,
)
from tests.tasks.drawn import blocks, save, write_set
from tests.tasks.runs import beside_plain_loop, build, fit_and_predict

SIZE = (48, 64)
TINY = ["model.backbone=test_resnet", "model.pretrained=false", "model.channels=8", "data.size=[48,64]"]
TINY += ["data.train_size=[48,48]", "data.batch_size=4"]


def labels(seed, shape=SIZE):
    return blocks([0, 1, 2, 3, 255], shape, seed, np.uint8)


@pytest.fixture
def root(tmp_path):
    val = [labels(10), labels(11, (60, 90)), np.full(SIZE, 255, np.uint8), labels(12, (50, 40))]
    return write_set(tmp_path / "set", [labels(seed) for seed in range(5)], val)


def first_labels(data):
    return data.val_loader.dataset[0][1].numpy()


def with_ignored(stored):
    return np.where(stored == 255, -1, stored.astype(int))


def palette_image(indices, colours):
    image = Image.fromarray(indices)
    image.putpalette(np.array(colours, np.uint8).tobytes())
    return image


def test_scores_worked_out_on_paper():
    scores = SegmentationScores(["road", "car", "absent", "imagined"])
    scores.update(torch.tensor([[0, 0, 1, 2]]), torch.tensor([[0, 0, 0, -1]]))
    scores.update(torch.tensor([[1, 3]]), torch.tensor([[1, 1]]))
    expected = {"miou": 1 / 3, "pixel_accuracy": 3 / 5, "iou/road": 2 / 3, "iou/car": 1 / 3, "iou/imagined": 0}
    assert {key: value.item() for key, value in scores.compute().items()} == pytest.approx(expected)


def test_only_ignored_pixels_give_a_warning_and_no_scores():
    scores = SegmentationScores(["a", "b"])
    scores.update(torch.tensor([[0, 1]]), torch.tensor([[-1, -1]]))
    with pytest.warns(SafedistWarning, match="every validation pixel is ignored"):
        assert scores.compute() == {}


def test_scores_on_three_ranks_are_those_of_the_predicted_files(pools, root, tmp_path):
    scores = pools[3].run(fit_and_predict, "segmentation/small", root, tmp_path, *TINY, "run.max_steps=2")

    for number in range(4):
        assert Image.open(tmp_path / f"val{number}-overlay.jpg").size == Image.open(root / f"rgb/val{number}.png").size
    truth = np.concatenate([np.ravel(Image.open(root / f"maps/val{number}.png")) for number in range(4)])
    found = np.concatenate([np.ravel(Image.open(tmp_path / f"val{number}-labels.png")) for number in range(4)])
    truth, found = truth[truth != 255], found[truth != 255]
    ious = {f"iou/{c}": np.sum((truth == c) & (found == c)) / np.sum((truth == c) | (found == c)) for c in range(4)}
    expected = {"miou": np.mean(list(ious.values())), "pixel_accuracy": np.mean(truth == found), **ious}
    assert scores[0] == scores[1] == scores[2] == pytest.approx(expected, abs=1e-12)


def plain_mining(pixel_losses):
    hard, least = pixel_losses[pixel_losses > -math.log(0.7)], math.ceil(len(pixel_losses) / 16)
    return (hard if len(hard) >= least else pixel_losses.topk(least).values).mean()


def mine_a_share(pixel_losses, valid):
    """This rank's total and count, and how many numbers it sent. Rank 0 holds only the first hundred pixels."""
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    cuts = [100, 2500][: dist.get_world_size() - 1]
    pixel_losses, valid = (values.tensor_split(cuts)[dist.get_rank()] for values in (pixel_losses, valid))
    with mock.patch.object(losses, "all_sum", wraps=losses.all_sum) as all_sum:
        weights = losses.hard_pixel_weights({"out": pixel_losses}, valid)["out"].double()
    return (pixel_losses * weights).sum(), weights.sum(), sum(call.args[0].numel() for call in all_sum.call_args_list)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kind", ["mostly-hard", "few-hard", "tied", "tied-at-zero"])
def test_mining_keeps_the_hard_pixels_of_the_global_batch(ranks, kind, dtype):
    torch.manual_seed(0)
    uniform = torch.rand(8000, dtype=dtype)
    pixel_losses = {
        "mostly-hard": uniform,
        "few-hard": uniform**40,
        "tied": (uniform**40 * 8).ceil() / 8,
        "tied-at-zero": torch.where(uniform > 0.99, uniform, -0.0),
    }[kind]
    valid = (torch.rand(8000) < 0.8) & (torch.arange(8000) >= 100)

    total, count, sent = zip(*ranks.run(mine_a_share, pixel_losses * valid, valid), strict=True)

    torch.testing.assert_close(sum(total) / sum(count), plain_mining(pixel_losses[valid].double()), rtol=1e-6, atol=0)
    assert set(sent) == {2 + 257 * dtype.itemsize}


def plain_loss(aux_weight, reduce, model, images, truth):
    total = 0
    for head, logits in model(images).items():
        if head == "out" or aux_weight:
            logits = F.interpolate(logits, truth.shape[1:], mode="bilinear")
            pixel_losses = F.cross_entropy(logits, truth, ignore_index=-1, reduction="none")[truth != -1]
            total = total + (1 if head == "out" else aux_weight) * reduce(pixel_losses)
    return total


def train_beside_plain_loop(kind, aux_weight, out):
    torch.manual_seed(0)
    images, truth = torch.randn(8, 3, 64, 64, dtype=torch.float64), torch.randint(-1, 3, (8, 64, 64))
    model = BiSeNetV2(3) if kind == "bisenet" else SegmentationModel(3, "test_resnet", pretrained=False, channels=8)
    if kind == "few-hard":
        truth[torch.rand(truth.shape) < 0.97] = 0
        model.head.bias.data[0] = 6
    truth[:2] = -1  # Rank 0 has no valid pixel in the first batch.
    mining = kind != "all-pixels"
    loss = partial(plain_loss, aux_weight, plain_mining if mining else torch.mean)
    samples = list(zip(images, truth, strict=True))
    return beside_plain_loop(
        SegmentationTrainer, model, samples, 4, loss, out, aux_weight=aux_weight, hard_pixels=mining
    )


@pytest.mark.parametrize("kind", ["all-pixels", "few-hard", "bisenet"])
def test_training_equals_a_plain_loop(pools, tmp_path, kind):
    for difference, warned in pools[3].run(train_beside_plain_loop, kind, 0.4, tmp_path):
        assert difference < 1e-9
        assert warned == []


def test_bisenet_without_auxiliary_losses_equals_one_process_and_warns_once(pools, tmp_path):
    differences, warned = zip(*pools[2].run(train_beside_plain_loop, "bisenet", 0.0, tmp_path), strict=True)
    assert max(differences) < 1e-9
    [warning] = warned[0] + warned[1]
    assert all(head in warning for head in ("aux2", "aux3", "aux4", "aux5"))
    assert "semantic" not in warning


@pytest.mark.parametrize("size", [(40, 56), (33, 50), (3, 4)])
def test_pixel_losses_and_gradients_are_those_of_a_bilinear_resize(size):
    logits, truth = torch.randn(2, 3, 5, 7, dtype=torch.float64, requires_grad=True), torch.randint(-1, 3, (2, *size))
    ours = losses.pixel_losses(logits, truth)
    theirs = F.cross_entropy(F.interpolate(logits, size, mode="bilinear"), truth, ignore_index=-1, reduction="none")
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-12)
    gradients = [torch.autograd.grad(result.square().sum(), logits) for result in (ours, theirs)]
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-11)


def test_a_batch_of_ignored_pixels_keeps_none():
    pixel_losses = losses.pixel_losses(torch.randn(2, 3, 4, 4), torch.full((2, 8, 8), -1))
    assert not pixel_losses.any()
    assert not losses.hard_pixel_weights({"out": pixel_losses}, torch.zeros(2, 8, 8, dtype=torch.bool))["out"].any()


def test_bisenet_takes_any_size_and_runs_auxiliary_heads_only_in_training():
    model, images = BiSeNetV2(19), torch.randn(2, 3, 90, 130)
    sizes = {head: logits.shape[2:] for head, logits in model(images).items()}
    assert sizes == {"out": (12, 17), "aux2": (23, 33), "aux3": (12, 17), "aux4": (6, 9), "aux5": (3, 5)}
    assert list(model.eval()(images)) == ["out"]


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA", "I;16", "coloured-palette"])
def test_a_label_map_in_any_mode_gives_the_same_classes(root, mode):
    stored = labels(10)
    colours = np.random.default_rng(0).integers(0, 256, (256, 3))
    image = palette_image(stored, colours) if mode == "coloured-palette" else Image.fromarray(stored).convert(mode)
    image.save(root / "maps/val0.png")
    data = SegmentationData(root, size=SIZE)
    assert data.class_names == ["0", "1", "2", "3"]
    np.testing.assert_array_equal(first_labels(data), with_ignored(stored))


@pytest.mark.parametrize("num_classes", [None, 2])
@pytest.mark.parametrize("dtype", [np.uint8, bool], ids=["0-and-255", "1-bit"])
def test_black_and_white_masks_are_two_classes(tmp_path, dtype, num_classes):
    mask = blocks([0, 255], SIZE, 0, dtype)
    data = SegmentationData(write_set(tmp_path, [mask], [mask]), size=SIZE, num_classes=num_classes)
    assert data.num_classes == 2
    np.testing.assert_array_equal(first_labels(data), mask > 0)


@pytest.mark.parametrize(
    ("image", "kind", "message"),
    [
        (Image.new("RGB", (64, 48), "red"), "PNG", "holds colours"),
        (Image.fromarray(labels(0)), "JPEG", "is a JPEG"),
        (Image.new("F", (64, 48), 0.5), "TIFF", "holds values that are not whole"),
        (palette_image(blocks([0, 1], SIZE, 0, np.uint8), [(3, 3, 3), (1, 1, 1)]), "PNG", "has a grey palette"),
        (Image.new("L", (64, 48), 11), "PNG", r"holds the value 11, .* 0 to 3\. Set data\.ignore_index=11"),
    ],
)
def test_a_bad_label_map_is_named(root, image, kind, message):
    image.save(root / "maps/val0.png", kind)
    with pytest.raises(SafedistError, match=rf"val0\.png {message}"):
        SegmentationData(root, size=SIZE, num_classes=4)


def test_the_ignored_value_may_lie_among_the_classes(tmp_path):
    stored = blocks([0, 1, 2], SIZE, 0, np.uint8)
    data = SegmentationData(write_set(tmp_path, [stored], [stored]), size=SIZE, ignore_index=0)
    np.testing.assert_array_equal(first_labels(data), np.array([-1, 1, 2])[stored])


def test_classes_are_named_by_a_file(root):
    (root / "classes.txt").write_bytes("\ufeffsky\r\nroad sign\r\nvélo\r\ncar\r\nbus\r\n\r\n".encode())
    assert SegmentationData(root, size=SIZE).class_names == ["sky", "road sign", "vélo", "car", "bus"]
    with pytest.raises(SafedistError, match=r"classes\.txt names 5 classes, but data\.num_classes is 4"):
        SegmentationData(root, size=SIZE, num_classes=4)


@pytest.fixture
def cityscapes(tmp_path):
    # The ids of unlabelled, road, parking (not scored), car and bicycle.
    ids = np.resize(np.array([0, 7, 9, 26, 33], np.uint8), (64, 125))
    for split, number in (("train", 0), ("train", 1), ("val", 0)):
        stem = f"{split}/ulm/ulm_00000{number}_000019"
        save(tmp_path / f"leftImg8bit/{stem}_leftImg8bit.png", blocks(range(256), ids.shape, number, np.uint8))
        save(tmp_path / f"gtFine/{stem}_gtFine_labelIds.png", ids)
    (tmp_path / "leftImg8bit/train/ulm/._ulm_000000_000019_leftImg8bit.png").write_bytes(b"litter")
    return tmp_path


def test_cityscapes_ids_become_its_19_classes(cityscapes):
    data = SegmentationData(cityscapes, size=SIZE)
    assert first_labels(data)[0, :5].tolist() == [-1, 0, -1, 13, 18]
    assert (data.num_classes, data.class_names[13], len(data.train_loader.dataset)) == (19, "car", 2)


def test_a_missing_cityscapes_label_is_named(cityscapes):
    next(cityscapes.glob("gtFine/val/*/*")).unlink()
    with pytest.raises(SafedistError, match=r"has no label map .*ulm_000000_000019_gtFine_labelIds\.png"):
        SegmentationData(cityscapes, size=SIZE)


def fit(*recipe):
    return build(*recipe).fit()


def test_the_bisenet_recipe_trains_and_scores_cityscapes(pools, cityscapes):
    settings = ["data.train_size=[64,64]", "run.max_steps=1", f"run.output_dir={cityscapes / 'run'}"]
    [scores] = pools[1].run(fit, "segmentation/bisenetv2", cityscapes, *settings)
    assert {"miou", "pixel_accuracy", "iou/road", "iou/car", "iou/bicycle"} <= set(scores)


def test_camvid_has_11_classes_and_its_published_share_of_ignored_pixels(real_data):
    data = SegmentationData(real_data("segmentation-camvid"), size=SIZE, ignore_index=11)
    assert (data.num_classes, len(data.train_loader.dataset), len(data.val_loader.dataset)) == (11, 100, 40)
    ignored = np.mean([(truth == -1).float().mean() for batch in data.val_loader for _, truth in batch])
    assert ignored == pytest.approx(0.017, abs=5e-4)
