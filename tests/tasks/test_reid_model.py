import math
from itertools import product

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch.nn import functional as F

from safedist import SafedistError
from safedist.tasks.reid import ReidModel
from safedist.tasks.reid.backbone import InstanceBatchNorm, NonLocal
from safedist.tasks.reid.losses import batch_hard_triplet
from safedist.tasks.reid.model import CircleClassifier, GeneralizedMean


def tiny(**options):
    return ReidModel(5, **{"backbone": "test_resnet", "pretrained": False, **options})


@pytest.mark.parametrize("margin", [0.3, None])
def test_triplet_loss_and_gradient_are_those_of_the_hardest_of_all_triplets(margin):
    torch.manual_seed(0)
    features, identities = torch.randn(9, 4, dtype=torch.float64, requires_grad=True), torch.arange(9) % 3
    worst = []
    for anchor, identity in zip(features, identities, strict=True):
        pairs = product(features[identities == identity], features[identities != identity])
        gap = max(torch.dist(anchor, match) - torch.dist(anchor, other) for match, other in pairs)
        worst.append(torch.log(1 + gap.exp()) if margin is None else (gap + margin).clamp(min=0))
    expected, loss = torch.stack(worst).mean(), batch_hard_triplet(features, identities, margin)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(torch.autograd.grad(loss, features), torch.autograd.grad(expected, features))


def test_triplet_loss_is_finite_for_repeated_images_and_large_half_precision_features():
    features = torch.tensor([[6e4, 0], [6e4, 0], [6e4, 0], [-6e4, 0]], dtype=torch.float16, requires_grad=True)
    with torch.autocast("cpu", torch.float16):
        loss = batch_hard_triplet(features, torch.tensor([0, 0, 1, 1]), 0.5)
    loss.backward()
    assert loss.item() == pytest.approx((4 * 0.5 + 12e4) / 4)
    assert features.grad.isfinite().all()


def test_circle_logits_worked_out_on_paper():
    classifier = CircleClassifier(2, 3)
    classifier.weight.data = torch.tensor([[2.0, 0], [0, 3], [-1, 0]])
    logits = classifier(torch.tensor([[8.0, 6.0]]), torch.tensor([0]))
    assert logits[0].tolist() == pytest.approx([64 * 0.55 * 0.15, 64 * 0.95 * 0.25, 0], abs=1e-4)


def test_generalized_mean_starts_as_the_cubic_mean_and_does_not_overflow():
    pooled = GeneralizedMean()(torch.tensor([[[[100.0, 200.0]]]], dtype=torch.float16))
    assert pooled.item() == pytest.approx(math.cbrt((100**3 + 200**3) / 2))


def test_ibn_normalises_half_of_the_channels_by_image_and_half_by_batch():
    norm, features = torch.nn.BatchNorm2d(4).eval(), torch.randn(3, 4, 5, 5)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        tensor.data.uniform_(0.5, 2)
    by_image = F.instance_norm(features, weight=norm.weight, bias=norm.bias)
    expected = torch.cat([by_image[:, :2], norm(features)[:, 2:]], dim=1)
    torch.testing.assert_close(InstanceBatchNorm(norm).eval()(features), expected)


def test_non_local_block_starts_as_the_identity_then_mixes_positions_but_not_images():
    block, features = NonLocal(8).eval(), torch.randn(2, 8, 3, 2, requires_grad=True)
    torch.testing.assert_close(block(features), features)
    block.norm.weight.data.fill_(1)
    (gradient,) = torch.autograd.grad(block(features)[0, :, 0, 0].sum(), features)
    assert gradient[0].all() and not gradient[1].any()


@pytest.mark.parametrize("backbone", ["resnet18", "test_resnet", "resnetblur18"])
@pytest.mark.parametrize(("last_stride", "size"), [(1, (4, 2)), (2, (2, 1))])
def test_last_stride_sets_the_size_of_the_feature_map(backbone, last_stride, size):
    model = tiny(backbone=backbone, last_stride=last_stride)
    assert model.backbone(torch.randn(2, 3, 64, 32))[-1].shape[2:] == size


def test_other_networks_work_without_the_resnet_options():
    with pytest.raises(SafedistError, match=r"test_efficientnet is not a ResNet.*last_stride=2"):
        tiny(backbone="test_efficientnet")
    model = tiny(backbone="test_efficientnet", last_stride=2)
    model(torch.randn(2, 3, 64, 32)).embedding.sum().backward()
    assert all(parameter.grad is not None for parameter in model.backbone.parameters())


@pytest.mark.parametrize("suffix", ["pth", "safetensors"])
def test_backbone_starts_from_a_file_of_ibn_weights(tmp_path, suffix):
    weights = {}
    for key, value in timm.create_model("test_resnet").state_dict().items():
        stage, _, name = key.partition(".0.bn1.")
        if stage not in ("layer1", "layer2", "layer3"):
            weights[key] = value
        elif value.ndim:
            weights[f"{stage}.0.bn1.BN.{name}"] = torch.rand(len(value) // 2)
            if name in ("weight", "bias"):
                weights[f"{stage}.0.bn1.IN.{name}"] = torch.rand(len(value) // 2)
    path = tmp_path / f"ibn.{suffix}"
    if suffix == "pth":
        torch.save({"state_dict": {f"module.{key}": value for key, value in weights.items()}}, path)
    else:
        save_file(weights, path)
    loaded = tiny(pretrained=str(path), ibn=True, non_local=True).backbone.state_dict()
    assert all(torch.equal(loaded[key], value) for key, value in weights.items() if not key.startswith("fc."))
    with pytest.raises(SafedistError, match=r"layer1\.0\.bn1\.weight.*model\.ibn"):
        tiny(pretrained=str(path))


@pytest.mark.parametrize("name", ["weights.pth", "weights.safetensors"])
@pytest.mark.parametrize("content", [None, b"", b"<html>Not found</html>", b"PK\3\4"])
def test_missing_or_broken_file_of_weights_is_named(tmp_path, name, content):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(SafedistError, match=rf"model\.pretrained: .*{name}"):
        tiny(pretrained=str(tmp_path / name))
