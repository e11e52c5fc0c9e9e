"""Random changes of brightness, contrast and saturation."""

import torch
from torch import Tensor
from torchvision.transforms import v2


class ColourJitter:
    """torchvision's draws and values for an 8-bit RGB picture, in one buffer of floats where it makes a dozen."""

    def __init__(self, strength: float) -> None:
        self._draws = v2.ColorJitter(strength, strength, strength)

    def __call__(self, pixels: Tensor) -> Tensor:
        drawn = self._draws.make_params([pixels])
        if drawn["brightness_factor"] is None:
            return pixels
        values = pixels.contiguous().float()
        for step in drawn["fn_idx"].tolist():
            if step == 0:
                values.mul_(drawn["brightness_factor"])
            elif step == 1:
                _blend(values, _grey(values).mean(), drawn["contrast_factor"])
            elif step == 2:
                _blend(values, _grey(values), drawn["saturation_factor"])
            else:
                continue
            values.clamp_(0, 255).floor_()
        return values.to(torch.uint8)


def _grey(values: Tensor) -> Tensor:
    return values[0].mul(0.2989).add_(values[1], alpha=0.587).add_(values[2], alpha=0.114).floor_()


def _blend(values: Tensor, other: Tensor, share: float) -> None:
    values.mul_(share).add_(other, alpha=1 - share)
