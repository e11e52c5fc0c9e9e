"""A backbone with the changes that re-identification makes to ResNets."""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from safedist import SafedistError
from safedist.tasks._backbones import Backbone, feature_extractor, load_weights


class InstanceBatchNorm(nn.Module):
    """IBN-a (Pan et al. 2018): instance norm on half of the channels. It starts from the batch norm it replaces."""

    def __init__(self, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        half = norm.num_features // 2
        # The names are those of the published weights.
        self.IN = nn.InstanceNorm2d(half, affine=True)
        self.BN = nn.BatchNorm2d(norm.num_features - half)
        self.IN.load_state_dict({name: value[:half] for name, value in norm.named_parameters()})
        self.BN.load_state_dict({name: v[half:] if v.ndim else v for name, v in norm.state_dict().items()})

    def forward(self, features: Tensor) -> Tensor:
        first, second = features.split([self.IN.num_features, self.BN.num_features], dim=1)
        return torch.cat([self.IN(first), self.BN(second)], dim=1)


class NonLocal(nn.Module):
    """Attention between all positions (Wang et al. 2018). It starts as the identity, to suit pretrained weights."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.project_in = nn.Conv2d(channels, 3 * (channels // 2), 1, bias=False)
        self.project_out = nn.Conv2d(channels // 2, channels, 1, bias=False)
        self.norm = nn.BatchNorm2d(channels)
        nn.init.zeros_(self.norm.weight)

    def forward(self, features: Tensor) -> Tensor:
        query, key, value = self.project_in(features).flatten(2).mT.chunk(3, dim=2)
        attended = F.scaled_dot_product_attention(query, key, value).mT.unflatten(2, features.shape[2:])
        return features + self.norm(self.project_out(attended))


def build_backbone(given: Backbone, pretrained: bool | str, last_stride: int, ibn: bool, non_local: bool) -> Any:
    """A module that maps images to feature maps, of which the last is pooled."""
    backbone = feature_extractor(given, pretrained, out_indices=(-1,))
    if (last_stride == 1 or ibn or non_local) and not (
        hasattr(backbone, "layer4") and hasattr(backbone, "feature_info")
    ):
        name = given if isinstance(given, str) else type(given).__name__
        raise SafedistError(
            f"model.backbone: {name} is not a ResNet of timm. "
            "Set model.last_stride=2 model.ibn=false model.non_local=false."
        )
    if last_stride == 1:
        _keep_resolution(backbone.layer4[0])
    if ibn:
        for block in [*backbone.layer1, *backbone.layer2, *backbone.layer3]:
            block.bn1 = InstanceBatchNorm(block.bn1)
    load_weights(backbone, pretrained, keys="model.backbone and model.ibn")
    if non_local:
        channels = {stage["module"]: stage["num_chs"] for stage in backbone.feature_info.info}
        backbone.layer2 = _with_non_local(backbone.layer2, channels["layer2"], count=2)
        backbone.layer3 = _with_non_local(backbone.layer3, channels["layer3"], count=3)
    return backbone


def _keep_resolution(block: nn.Module) -> None:
    for name, module in list(block.named_modules()):
        if isinstance(module, nn.Conv2d):
            module.stride = (1, 1)
        elif isinstance(module, nn.AvgPool2d) or name == "aa":
            block.set_submodule(name, nn.Identity())


def _with_non_local(stage: nn.Sequential, channels: int, count: int) -> nn.Sequential:
    """The stage with a non-local block after each of its last `count` blocks, which keep their names."""
    modules: OrderedDict[str, nn.Module] = OrderedDict()
    for index, block in enumerate(stage):
        modules[str(index)] = block
        if index >= len(stage) - count:
            modules[f"non_local{index}"] = NonLocal(channels)
    return nn.Sequential(modules)
