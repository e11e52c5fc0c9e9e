"""Calling the user's `data.transform`, and checking what it gives back."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from torchvision import tv_tensors
from torchvision.transforms import v2

from safedist import SafedistError

Transform = Callable[..., Any] | Sequence[Callable[..., Any]]
# Blurring or resampling floats may overshoot their range a little.
_OVERSHOOT = 0.25
_ABOVE_ANY_FILL = 256


class OwnTransform:
    """Hands over an 8-bit `tv_tensors.Image` with the task's target, if it has one, and takes back the same.

    With `blank`, the target is a map, and the pixels that torchvision's transforms add to it get this value.
    """

    def __init__(self, transform: Transform, blank: int | None = None) -> None:
        steps: list[Any] = list(transform) if isinstance(transform, list | tuple) else [transform]
        for step in steps:
            if not callable(step):
                raise SafedistError(
                    f"data.transform holds {step!r}, which cannot be called. Give a node, or a list of nodes, such as "
                    "{_target_: torchvision.transforms.v2.ColorJitter, hue: 0.1}."
                )
        self._steps: list[Any] = [
            partial(_filling, step, blank) if blank is not None and _is_torchvisions(step) else step for step in steps
        ]

    def picture(self, pixels: Tensor) -> Tensor:
        result: Any = tv_tensors.Image(pixels)
        for step in self._steps:
            result = _called(step, result)
        return _eight_bit(result, pixels.shape)

    def pair(self, pixels: Tensor, target: Any) -> tuple[Tensor, Any]:
        result: Any = tv_tensors.Image(pixels), target
        for step in self._steps:
            result = _called(step, *result)
            if not isinstance(result, list | tuple) or len(result) != 2:
                refuse("the picture and its target, as a pair", result)
        return _eight_bit(result[0], pixels.shape), result[1]


def own_transform(transform: Transform | None, blank: int | None = None) -> OwnTransform | None:
    return None if transform is None else OwnTransform(transform, blank)


def _is_torchvisions(step: Any) -> bool:
    """Such a step moves the values of a mask, and never reads them."""
    is_shipped = type(step).__module__.startswith("torchvision.transforms.v2") and not isinstance(step, v2.Lambda)
    return is_shipped and all(map(_is_torchvisions, getattr(step, "transforms", ())))


def _filling(step: Callable[..., Any], blank: int, image: Any, target: Tensor) -> tuple[Any, Tensor]:
    """torchvision fills a mask as it fills the picture, and 0 is a class. So it moves the pixels' numbers instead."""
    values = F.pad(target.as_subclass(Tensor).flatten(), (_ABOVE_ANY_FILL, 0), value=blank)
    numbers = torch.arange(_ABOVE_ANY_FILL, len(values), dtype=torch.int32).view(target.shape)
    image, moved = _called(step, image, tv_tensors.Mask(numbers))
    return image, tv_tensors.Mask(values[moved.as_subclass(Tensor).clamp(min=0)])


def _called(step: Callable[..., Any], *inputs: Any) -> Any:
    try:
        return step(*inputs)
    except (TypeError, ValueError, RuntimeError) as error:
        raise SafedistError(
            f"data.transform: {getattr(step, '__name__', type(step).__name__)} was called with {_described(inputs)}, "
            f"and raised {type(error).__name__}: {error}"
        ) from error


def _eight_bit(picture: Any, shape: Sequence[int]) -> Tensor:
    if isinstance(picture, Image.Image):
        picture = v2.functional.pil_to_tensor(picture)
    picture = checked(picture, shape, "a picture")
    if picture.dtype == torch.uint8:
        return picture
    low, high = picture.min().item(), picture.max().item()
    if not (picture.is_floating_point() and low >= -_OVERSHOOT and high <= 1 + _OVERSHOOT):
        raise SafedistError(
            f"data.transform gave a picture of {picture.dtype} from {low:.3g} to {high:.3g}. Expected 8 bits, or "
            "floats from 0 to 1. Leave Normalize out: the task normalises on the device."
        )
    return (255 * picture).round().clamp(0, 255).to(torch.uint8)


def checked(value: Any, shape: Sequence[int], what: str) -> Tensor:
    """The value as a plain tensor, if it has the shape."""
    if not isinstance(value, Tensor) or list(value.shape) != list(shape):
        refuse(f"{what} of shape {list(shape)}", value)
    return value.as_subclass(Tensor)


def refuse(expected: str, found: Any) -> NoReturn:
    raise SafedistError(
        f"data.transform must give back {expected}, but gave {_described(found)}.\n"
        "Return what it is given, in the same form and at the same size. data.size sets the size."
    )


def _described(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_described(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "(" + ", ".join(map(_described, value[:4])) + ")"
    return f"{type(value).__name__} {list(value.shape)}" if hasattr(value, "shape") else type(value).__name__
