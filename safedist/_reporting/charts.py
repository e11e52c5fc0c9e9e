"""The geometry of the report's line charts."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

WIDTH, HEIGHT = 360, 200
MOST_CURVES = 8
LEFT, RIGHT, TOP, BOTTOM = 52, 346, 10, 168
_MOST_POINTS = 150
_MOST_DOTS = 30


class Series(NamedTuple):
    steps: np.ndarray
    values: np.ndarray
    """NaN where the log has null."""


NO_POINTS = Series(np.empty(0), np.empty(0))


class Curve(NamedTuple):
    colour: int
    name: str
    last: float
    line: str
    band: str
    """The outline of the least and greatest values, where each point of the line is the mean of several."""
    dots: list[tuple[float, float]]


class Chart(NamedTuple):
    title: str
    curves: list[Curve]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    is_logarithmic: bool
    not_finite: int
    across: str = "step"


def number(value: float | None) -> str:
    if value is None or not math.isfinite(value):
        return "not finite"
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"


def draw(title: str, series: Mapping[str, Series], *, may_be_logarithmic: bool = False, across: str = "step") -> Chart:
    finite = {name: Series(*(column[np.isfinite(own.values)] for column in own)) for name, own in series.items()}
    values = np.concatenate([own.values for own in finite.values()])
    not_finite = sum(len(own.values) for own in series.values()) - len(values)
    if not len(values):
        return Chart(title, [], [], [], False, not_finite, across)
    is_logarithmic = may_be_logarithmic and values.min() > 0 and values.max() > 100 * float(values.min())
    scale = np.log10 if is_logarithmic else lambda plain: np.clip(plain, -1e300, 1e300)
    places = np.concatenate([own.steps for own in series.values()])
    x_axis = _Axis(places, LEFT, RIGHT, whole=bool((places % 1 == 0).all()))
    y_axis = _Axis(scale(values), BOTTOM, TOP, whole=is_logarithmic)
    curves = [
        _curve(colour, name, series[name].values[-1], x_axis.place(own.steps), y_axis.place(scale(own.values)))
        for colour, (name, own) in enumerate(finite.items())
        if len(own.values)
    ]
    y_ticks = [(place, f"{10.0**tick:g}" if is_logarithmic else _label(tick)) for place, tick in y_axis.ticks()]
    x_ticks = [(place, _label(tick)) for place, tick in x_axis.ticks()]
    return Chart(title, curves, x_ticks, y_ticks, bool(is_logarithmic), not_finite, across)


class _Axis:
    def __init__(self, values: np.ndarray, start: int, end: int, *, whole: bool) -> None:
        self._low, self._high, self._start, self._end = float(values.min()), float(values.max()), start, end
        if self._high - self._low <= max(abs(self._high) * 1e-4, 1e-300):
            margin = 1 if whole else abs(self._high) / 10 or 1
            self._low, self._high = self._low - margin, self._high + margin
        rough = max((self._high - self._low) / 5, whole)
        power = 10.0 ** math.floor(math.log10(rough))
        self._interval = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * (1 - 1e-9))
        if not whole:
            self._low = math.floor(self._low / self._interval) * self._interval
            self._high = math.ceil(self._high / self._interval) * self._interval

    def place(self, values: np.ndarray) -> np.ndarray:
        return self._start + (values - self._low) / (self._high - self._low) * (self._end - self._start)

    def ticks(self) -> list[tuple[float, float]]:
        first, last = math.ceil(self._low / self._interval - 1e-6), math.floor(self._high / self._interval + 1e-6)
        values = np.arange(first, last + 1) * self._interval
        return list(zip(self.place(values).round(1).tolist(), values.tolist(), strict=True))


def _label(value: float) -> str:
    for size, suffix in ((1e9, ""), (1e6, "M"), (1e4, "k")):
        if abs(value) >= size:
            return f"{value / (1e6 if suffix == 'M' else 1e3):g}{suffix}" if suffix else f"{value:.3g}"
    return f"{value:g}"


def _curve(colour: int, name: str, last: float, x: np.ndarray, y: np.ndarray) -> Curve:
    if len(x) <= _MOST_POINTS:
        dots = list(zip(x.round(1).tolist(), y.round(1).tolist(), strict=True)) if len(x) <= _MOST_DOTS else []
        return Curve(colour, name, last, _points(x, y), "", dots)
    starts = np.linspace(0, len(x), _MOST_POINTS, endpoint=False).astype(int)
    sizes = np.diff(starts, append=len(x))
    middles = np.add.reduceat(x, starts) / sizes
    upper, lower = np.minimum.reduceat(y, starts), np.maximum.reduceat(y, starts)
    band = f"{_points(middles, upper)} {_points(middles[::-1], lower[::-1])}"
    return Curve(colour, name, last, _points(middles, np.add.reduceat(y, starts) / sizes), band, [])


def _points(x: np.ndarray, y: np.ndarray) -> str:
    return " ".join(f"{across:.1f},{down:.1f}" for across, down in zip(x.tolist(), y.tolist(), strict=True))
