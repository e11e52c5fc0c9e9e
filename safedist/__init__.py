"""N processes give the result of one process, or the job stops promptly and names the cause."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from safedist.errors import SafedistError

if TYPE_CHECKING:
    from safedist._cli.export import export
    from safedist._cli.predictor import load
    from safedist.collectives import Mean, all_gather, all_sum, process_group
    from safedist.config import TrainerConfig
    from safedist.trainer import SafeTrainer

__all__ = [
    "Mean",
    "SafeTrainer",
    "SafedistError",
    "TrainerConfig",
    "all_gather",
    "all_sum",
    "export",
    "load",
    "process_group",
]

_HOMES = {
    "Mean": "collectives",
    "all_gather": "collectives",
    "all_sum": "collectives",
    "process_group": "collectives",
    "TrainerConfig": "config",
    "SafeTrainer": "trainer",
    "export": "_cli.export",
    "load": "_cli.predictor",
}


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `safedist --help` should not pay.
    if name not in _HOMES:
        raise AttributeError(f"module 'safedist' has no attribute {name!r}")
    return getattr(import_module(f"safedist.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
