"""The only module that touches torchmetrics' private attributes."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from torch import nn
from torchmetrics import ClasswiseWrapper, Metric, MetricCollection
from torchmetrics.aggregation import SumMetric
from torchmetrics.image import RootMeanSquaredErrorUsingSlidingWindow


def _never_distributed() -> bool:
    return False


def take_over(root: Metric | MetricCollection) -> list[Metric]:
    """Stops the metric and those inside it from communicating or sharing states, and returns them all."""
    metrics = []
    for module in _walk(root, set()):
        if isinstance(module, MetricCollection):
            # Groups are found from the first batch, so they would differ between ranks.
            module._enable_compute_groups, module._groups_checked, module._groups = False, False, {}
        elif isinstance(module, Metric):
            module.distributed_available_fn = _never_distributed
            metrics.append(module)
    return metrics


def _walk(value: Any, seen: set[int]) -> Iterator[nn.Module]:
    if id(value) in seen:
        return
    if isinstance(value, nn.Module):
        seen.add(id(value))
        yield value
        inside = [*value._modules.values(), *(plain_attributes(value).values() if isinstance(value, Metric) else ())]
    else:
        inside = list(value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ())
    for item in inside:
        if isinstance(item, nn.Module | dict | list | tuple):
            yield from _walk(item, seen)


def reset(metric: Metric) -> None:
    metric.reset()
    # Composed metrics pass the call on and keep their own count.
    metric._update_count = 0


def reductions_of(metric: Metric) -> Mapping[str, Any]:
    # This wrapper lists its child's states as its own.
    return {} if isinstance(metric, ClasswiseWrapper) else metric._reductions


def default_of(metric: Metric, state: str) -> Any:
    return metric._defaults[state]


def put_states(metric: Metric, states: Mapping[str, Any], updates: int) -> None:
    for name, state in states.items():
        setattr(metric, name, state)
    metric._update_count, metric._computed = updates, None


@cache
def _housekeeping() -> frozenset[str]:
    return frozenset(vars(SumMetric())) - {"sum_value", "nan_strategy", "state_name"}


def plain_attributes(metric: Metric) -> dict[str, Any]:
    """What the metric's own class keeps on it, other than through add_state."""
    skipped = _housekeeping() | metric._defaults.keys()
    if isinstance(metric, RootMeanSquaredErrorUsingSlidingWindow):
        # It is added up, but has no part in the result.
        skipped |= {"rmse_map"}
    return {name: value for name, value in {**vars(metric), **metric._buffers}.items() if name not in skipped}


def is_users(metric: Metric) -> bool:
    return not type(metric).update.__module__.startswith("torchmetrics.")
