"""What the recipe.yaml of an earlier safedist needs, to mean today what it meant when its run began."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from safedist._cli.recipe.nodes import Nodes, signature_of
from safedist._cli.recipe.tree import TARGET, is_node, walk
from safedist.errors import SafedistError


def upgraded(stored: dict[str, Any], nodes: Nodes) -> dict[str, Any]:
    """Format 1 has left out keys whose defaults have changed since. They are spelt out, also for a subclass."""
    if stored.get("format") != 1:
        return stored
    values = dict(stored)
    for section, classes, key, value in _earlier_defaults(stored):
        node: Any = values.get(section)
        # A target that cannot be found is reported in its own place, unless it is replaced.
        with suppress(SafedistError):
            if is_node(node) and node.get(key, "auto") == "auto":
                target = nodes.locate(node[TARGET], (section,))
                if _is_one_of(target, classes) and key in signature_of(target).parameters:
                    values[section] = node | {key: value}
    return values


def _earlier_defaults(stored: dict[str, Any]) -> Iterator[tuple[str, tuple[str, ...], str, Any]]:
    yield "model", ("ReidModel", "DepthModel", "SegmentationModel"), "normalisation", "imagenet"
    yield "data", ("ReidData", "DepthData", "SegmentationData", "DetectionData", "FusionData"), "overlap", "train"
    yield "data", ("SegmentationData", "DetectionData", "FusionData"), "unlabelled", "background"
    yield "data", ("DetectionData", "FusionData"), "layout", ["voc", "yolo", "coco", "cvat", "labelme", "csv"]
    yield "data", ("SegmentationData",), "layout", ["coco", "cvat", "labelme", "yolo"]
    yield "data", ("DepthData",), "check_depth_scale", False
    yield "data", ("ReidData",), "identity_from", ["folders", "names"]
    for key, names in walk(stored.get("metrics")):
        if key[-1:] == ("class_names",) and isinstance(names, list):
            yield "trainer", ("SegmentationTrainer",), "class_names", names
            if names[:1] == ["background"]:
                yield "data", ("SegmentationData",), "zero_is_background", True
            if all(str(name).isdigit() for name in names):
                yield "data", ("SegmentationData",), "class_file", None


def _is_one_of(target: Any, names: tuple[str, ...]) -> bool:
    bases = target.__mro__ if inspect.isclass(target) else ()
    return any(base.__name__ in names and base.__module__.startswith("safedist.tasks.") for base in bases)
