"""Warnings about a data set."""

import warnings
from collections.abc import Sequence

from safedist.errors import SafedistWarning


def warn(message: str) -> None:
    warnings.warn(message, SafedistWarning, stacklevel=2)


def warn_about(what: str, places: Sequence[object], shown: int = 10) -> None:
    """One warning for all the places, or none if there are none."""
    if places:
        rest = f"; and {len(places) - shown} more" if len(places) > shown else ""
        warn(f"{what}: {'; '.join(map(str, places[:shown]))}{rest}.")
