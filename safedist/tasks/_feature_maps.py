"""From what any backbone returns to the feature maps that a task needs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from pydantic import PositiveInt
from timm.layers import LayerNorm2d
from torch import Tensor, nn
from torch.nn import functional as F

from safedist import SafedistError
from safedist.tasks._backbones import Backbone

TrialSize = tuple[PositiveInt, PositiveInt]
TRIAL_SIZE = (224, 224)
_TRIAL_IMAGES = 2
_PYRAMID_WIDTH = 256


class Level(NamedTuple):
    width: int
    stride: int


def levels_of(given: Backbone, backbone: Any, trial_size: TrialSize) -> list[Level]:
    """The width and stride of each map that the backbone returns. timm knows them, and a trial finds the others'."""
    if isinstance(given, str):
        return list(map(Level, backbone.feature_info.channels(), backbone.feature_info.reduction()))
    shape = [_TRIAL_IMAGES, 3, *trial_size]
    output = _try_out(backbone, shape)

    def refuse() -> NoReturn:
        raise SafedistError(
            f"model.backbone: for images of shape {shape}, {type(backbone).__name__} gave {_described(output)}.\n"
            f"Expected a list of feature maps from fine to coarse, each of shape [{_TRIAL_IMAGES}, channels, "
            f"{trial_size[0]} / stride, {trial_size[1]} / stride]."
        )

    maps = _as_list(output)
    if not maps or not all(isinstance(one, Tensor) and one.ndim == 4 and len(one) == _TRIAL_IMAGES for one in maps):
        refuse()
    levels: list[Level] = []
    for _, width, rows, columns in (one.shape for one in _channels_first(backbone, maps)):
        stride = _stride(trial_size[0], rows)
        if abs(columns - trial_size[1] / stride) > max(1, columns / 8) or (levels and stride < levels[-1].stride):
            refuse()
        levels.append(Level(width, stride))
    return levels


def _try_out(backbone: nn.Module, shape: list[int]) -> Any:
    """In eval mode, so that batch norm's statistics do not move."""
    modes = {module: module.training for module in backbone.modules()}
    like = next(backbone.parameters(), torch.empty(0))
    try:
        with torch.no_grad():
            return backbone.eval()(like.new_zeros(shape))
    except (RuntimeError, AssertionError, ValueError) as error:
        raise SafedistError(
            f"model.backbone: {type(backbone).__name__} fails on images of shape {shape}: {error}\n"
            "It must take a batch of RGB images. If it takes one size only, set model.trial_size=[HEIGHT,WIDTH]."
        ) from error
    finally:
        for module, mode in modes.items():
            module.training = mode


def _stride(side: int, cells: int) -> int:
    """A power of two where padding or rounding can explain the rest."""
    power = 2 ** max(round(math.log2(side / cells)), 0)
    return power if abs(cells - side / power) <= 1 else max(round(side / cells), 1)


def _as_list(output: Any) -> list[Any]:
    if isinstance(output, Mapping):
        return list(output.values())
    return list(output) if isinstance(output, list | tuple) else [output]


def _channels_first(backbone: nn.Module, maps: list[Tensor]) -> list[Tensor]:
    return [one.permute(0, 3, 1, 2) for one in maps] if getattr(backbone, "output_fmt", None) == "NHWC" else maps


def _described(output: Any) -> str:
    return ", ".join(
        str(list(one.shape)) if isinstance(one, Tensor) else type(one).__name__ for one in _as_list(output)
    )


def feature_maps(backbone: nn.Module, images: Tensor) -> list[Tensor]:
    """All of the backbone's maps for normalised images, with the channels first."""
    try:
        output = backbone(images.contiguous(memory_format=torch.channels_last))
    except AssertionError as error:
        # This is how timm's models of one fixed size refuse another.
        raise SafedistError(
            f"model.backbone does not take images of shape {list(images.shape)}: {error}\n"
            "Set data.size to its own size, or choose another backbone."
        ) from error
    return _channels_first(backbone, _as_list(output))


class ChosenMaps(nn.Module):
    """Those of a backbone's maps that a task uses."""

    def __init__(self, levels: Sequence[Level], places: Sequence[int]) -> None:
        super().__init__()
        self.places, self.levels = list(places), [levels[place] for place in places]

    def forward(self, maps: list[Tensor], size: Sequence[int]) -> list[Tensor]:
        return [maps[place] for place in self.places]


class SimplePyramid(nn.Module):
    """Maps at several strides from the last map of a backbone with one scale, after ViTDet (Li et al. 2022)."""

    def __init__(self, source: Level, strides: Sequence[int]) -> None:
        super().__init__()
        width = min(source.width, _PYRAMID_WIDTH)
        self.stride, self.levels = source.stride, [Level(width, stride) for stride in strides]
        self.norm = LayerNorm2d(source.width)
        self.scales = nn.ModuleList(_rescaling(source, level) for level in self.levels)

    def forward(self, maps: list[Tensor], size: Sequence[int]) -> list[Tensor]:
        source, pyramid = self.norm(maps[-1]), []
        for scale, (_, stride) in zip(self.scales, self.levels, strict=True):
            scaled = scale(source)
            # Patches of 14 pixels are no power of two away from the stride.
            cells = [math.ceil(side * self.stride / stride) for side in source.shape[-2:]]
            if list(scaled.shape[-2:]) != cells:
                scaled = F.interpolate(scaled, cells, mode="bilinear")
            # The last patches may reach past the image.
            pyramid.append(scaled[..., : math.ceil(size[0] / stride), : math.ceil(size[1] / stride)])
        return pyramid


def _rescaling(source: Level, target: Level) -> nn.Sequential:
    doublings = round(math.log2(source.stride / target.stride))
    factor = 2 ** abs(doublings)
    if doublings > 0:
        return nn.Sequential(nn.ConvTranspose2d(source.width, target.width, factor, factor), LayerNorm2d(target.width))
    pool = nn.MaxPool2d(factor, ceil_mode=True)
    return nn.Sequential(pool, nn.Conv2d(source.width, target.width, 1), LayerNorm2d(target.width))


def pyramid_adapter(levels: list[Level], places: Sequence[int], strides: Sequence[int]) -> ChosenMaps | SimplePyramid:
    """The maps at `places`. A backbone with one scale, such as a plain ViT, gets a simple pyramid at `strides`."""
    if len({level.stride for level in levels}) == 1:
        return SimplePyramid(levels[-1], strides)
    if len(places) < 2:
        raise SafedistError(
            f"model.backbone gives maps at the strides {[level.stride for level in levels]}. "
            f"Expected two or more at a stride of 4 or over, such as {list(strides)}."
        )
    return ChosenMaps(levels, places)
