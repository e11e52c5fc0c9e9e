"""Importing a task's metrics only when they are asked for, since torchmetrics takes longer than a prediction."""

from collections.abc import Callable
from importlib import import_module
from typing import Any


def metrics_on_demand(package: str, metric: str) -> Callable[[str], Any]:
    """The `__getattr__` of a task's package."""

    def find(name: str) -> Any:
        if name != metric:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.metrics"), name)

    return find
