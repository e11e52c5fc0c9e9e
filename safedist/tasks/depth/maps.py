"""Depth files in metres, and whether their scale is plausible."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from safedist import SafedistError
from safedist.tasks._folders.inventory import Inventory
from safedist.tasks._images import read_map
from safedist.tasks._warnings import warn

_SCALES = "1000 for millimetres, 256 for KITTI, 5000 for TUM RGB-D, 100 for centimetres"
_STATED_SCALE = re.compile(
    rb"(?i)depth[_ ]?(?:scale|shift|(?:map)?_?factor)\W{1,6}(\d{1,20}\.?\d{0,20}(?:e-?\d{1,2})?)"
)
_OVERRULE = "If the settings are right as they are, set data.check_depth_scale=false."
_SATURATED = 2**16 - 1


@dataclass(frozen=True)
class Scales:
    """The stored value of one metre, for each kind of file."""

    whole: float
    floating: float
    eight_bit: float | None

    def of(self, stored: Image.Image, path: Path) -> tuple[float, str]:
        """The file's scale, and the key that sets it."""
        if stored.mode.startswith("I"):
            return self.whole, "data.depth_scale"
        if stored.mode == "F":
            return self.floating, "data.depth_scale_float"
        channels = np.asarray(stored.convert("RGB"))
        if (channels != channels[..., :1]).any():
            raise SafedistError(
                f"{path} is not a 16-bit depth map: it holds colours (mode {stored.mode}). "
                f"Save metres times data.depth_scale ({self.whole:g}) as a 16-bit grey PNG, or metres as a NumPy file."
            )
        if self.eight_bit is None:
            raise SafedistError(
                f"{path} is not a 16-bit depth map: it holds 8-bit values, and does not say how far they reach. "
                "If they are metric, set data.depth_scale_8bit to the value of one metre: 25.5 where 255 is 10 m."
            )
        return self.eight_bit, "data.depth_scale_8bit"

    def metres(self, stored: Image.Image, path: Path) -> np.ndarray:
        """Zero where there is no reading. In float64, since in float32 100 / 1000 is above 0.1."""
        scale = self.of(stored, path)[0]
        values = np.asarray(stored if stored.mode[0] in "IF" else stored.convert("L"), np.float64)
        depth = np.nan_to_num(values, posinf=0, neginf=0) / scale
        # An array may come with a second one, which marks the valid pixels.
        if path.suffix == ".npy" and (valid := path.with_stem(f"{path.stem}_mask")).is_file():
            if (marks := np.asarray(read_map(valid))).shape != depth.shape:
                raise SafedistError(f"{valid} has another shape than {path}. Mend or remove it.")
            return np.where(marks != 0, depth, 0)
        return depth


def check_scale(
    inventory: Inventory, paths: Sequence[Path], scales: Scales, low: float, high: float, check: bool = True
) -> str:
    """Says how the maps are read. With `check`, it refuses a scale at which they make no sense in metres."""
    readings: dict[tuple[float, str], list[np.ndarray]] = {}
    for path in paths:
        stored = read_map(path)
        scale, key = scales.of(stored, path)
        depth = scales.metres(stored, path)
        readings.setdefault((scale, key), []).append(depth[(depth > 0) & (depth != _SATURATED / scale)][::7])
    for (scale, key), found in readings.items() if check else ():
        depth = np.concatenate(found)
        if not ((depth >= low) & (depth <= high)).any() and len(readings) == 1:
            continue  # The caller refuses these.
        near, far = np.percentile(depth, (1, 99)) if depth.size else (low, high)
        outside, far_outside = (
            np.mean((depth < low / factor) | (depth > high * factor)) if depth.size else 0 for factor in (1, 2)
        )
        if outside > 0.05 or far < high / 10:
            problem = f"{outside:.0%} of the readings lie outside" if outside > 0.05 else "they fill little of"
            message = (
                f"at {key}={scale:g}, the depths under {inventory.root} run from {near:.3g} to {far:.3g} m, and "
                f"{problem} the range of {low:g} to {high:g} m. Set {key} to the stored value of one metre "
                f"({_SCALES}), or change data.min_depth and data.max_depth. {_OVERRULE}"
            )
            if outside > 1 / 3 or far_outside > 0.05 or far < max(high / 20, min(high / 10, 1)):
                raise SafedistError(message)
            # A range may be meant to cut off a sensor's poor readings, and a room may be all that a far sensor saw.
            warn(message)
        if key == "data.depth_scale":
            _compare_with_stated(inventory, scale)
    return " and ".join(f"one metre is {scale:g} ({key})" for scale, key in readings)


def _compare_with_stated(inventory: Inventory, scale: float) -> None:
    """Cameras' files give the scale in units of their own, so they can contradict it but not settle it."""
    files = sorted(inventory.files(".json", ".txt", ".yaml", ".yml"), key=lambda path: len(path.parts))
    for path in files[:50]:
        with path.open("rb") as file:
            found = _STATED_SCALE.search(file.read(2**16))
        if found and not np.isclose(float(found[1]), [scale, 1 / scale, 1000 / scale], rtol=0.01).any():
            raise SafedistError(
                f"{path} gives a depth scale of {found[1].decode()}, but data.depth_scale is {scale:g}. "
                f"Set data.depth_scale to the stored value of one metre. {_OVERRULE}"
            )
