"""The user's metrics under the names that their scores get."""

from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any

import torch
from torchmetrics import Metric, MetricCollection

from safedist._evaluation.batch_dependence import refuse_if_batch_dependent
from safedist._evaluation.internals import take_over
from safedist._runtime import world
from safedist.errors import SafedistError

Metrics = Mapping[str, Any] | MetricCollection


def adopt(metrics: Metrics | None, device: torch.device) -> Metrics:
    """The metrics as `eval_step` sees them: on the device, and local to this rank."""
    if metrics is None:
        metrics = {}
    if not isinstance(metrics, Mapping | MetricCollection):
        raise SafedistError(
            f"metrics is a {type(metrics).__name__}. Give a mapping from name to metric, such as "
            "{'accuracy': MulticlassAccuracy(10)}, or a MetricCollection."
        )
    roots = {"metrics": metrics} if isinstance(metrics, MetricCollection) else metrics
    for name, root in roots.items():
        if not isinstance(name, str):
            raise SafedistError(f"metrics has the key {name!r}. Name each metric with a string.")
        if not isinstance(root, Metric | MetricCollection):
            what = f"the class {root.__name__}" if isinstance(root, type) else f"a {type(root).__name__}"
            raise SafedistError(f"metric {name!r} is {what}. Give an instance of torchmetrics.Metric.")
        for metric in take_over(root):
            metric.to(device)
    if world.size() > 1:
        for name, member in members(metrics):
            for metric in take_over(member):
                refuse_if_batch_dependent(name, metric)
    return metrics if isinstance(metrics, MetricCollection) else MappingProxyType(dict(metrics))


def members(metrics: Metrics, prefix: str = "") -> Iterator[tuple[str, Metric]]:
    """Each metric that is computed by itself. A collection stands for its members."""
    for name, metric in metrics.items():
        if isinstance(metric, MetricCollection):
            yield from members(metric, f"{prefix}{name}/")
        else:
            yield f"{prefix}{name}", metric
