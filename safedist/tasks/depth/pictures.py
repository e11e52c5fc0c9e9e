"""Depth as a 16-bit map, and in colour."""

import numpy as np
from PIL import Image

from safedist import SafedistError
from safedist.tasks._images import side_by_side

_LARGEST = 2**16 - 1
_NEAR_TO_FAR = np.array([(255, 245, 170), (250, 150, 60), (205, 55, 95), (95, 30, 130), (10, 10, 50)])


def depth_map(metres: np.ndarray, depth_scale: float) -> Image.Image:
    values = (metres.astype(np.float64) * depth_scale).round()
    if not np.isfinite(values).all():
        raise SafedistError("the model gives depths that are not finite. Lower the learning rate, or use bf16.")
    if values.max() > _LARGEST:
        raise SafedistError(
            f"a predicted depth is {metres.max():.1f} m, but 16 bits reach only {_LARGEST / depth_scale:.1f} m where "
            f"one metre is {depth_scale:g}. Lower trainer.depth_scale to {_LARGEST // metres.max():g} or less."
        )
    # Zero would read as "no measurement".
    return Image.fromarray(values.clip(1).astype(np.uint16))


def beside_colour_map(image: Image.Image, metres: np.ndarray) -> Image.Image:
    return side_by_side(image, colour_map(metres, metres))


def colour_map(metres: np.ndarray, scale_of: np.ndarray) -> Image.Image:
    """The logarithm of depth, from light for the nearest of `scale_of` to dark for its farthest. Zero is grey."""
    known = scale_of[scale_of > 0]
    near, far = np.percentile(np.log(known.clip(1e-3)), (1, 99)) if known.size else (0, 1)
    levels, stops = np.log(metres.clip(1e-3)), np.linspace(near, far, len(_NEAR_TO_FAR))
    colours = np.stack([np.interp(levels, stops, channel).astype(np.uint8) for channel in _NEAR_TO_FAR.T], axis=-1)
    colours[metres == 0] = 128
    return Image.fromarray(colours)
