"""The one comparison with one process. The split check, the check of the whole batch and `verify` all end here."""

import math
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

import torch
from torch import Tensor

Kind = Literal["term", "gradient", "buffer", "weight", "metric"]


class Quantity(NamedTuple):
    kind: Kind
    name: str


class Measured(NamedTuple):
    value: Tensor
    scale: float = 0.0
    """The size of what was added up to give it, since its rounding error is a share of that."""


Measurements = dict[Quantity, Measured]


class Tolerance(NamedTuple):
    value: float
    gradient: float
    floor: float
    """Below this, an absolute difference never counts."""


class Difference(NamedTuple):
    quantity: Quantity
    relative: float
    one: Tensor | None
    many: Tensor | None
    counts: bool
    """Whether it exceeds the tolerance."""


def differences(
    one: Mapping[Quantity, Measured], many: Mapping[Quantity, Measured], tolerance: Tolerance
) -> Iterator[Difference]:
    """Compares each quantity that either side has, in the order of one process."""
    for quantity in {**one, **many}:
        expected, actual = one.get(quantity), many.get(quantity)
        if expected is None or actual is None or expected.value.shape != actual.value.shape:
            yield Difference(quantity, math.inf, expected and expected.value, actual and actual.value, True)
            continue
        gap, size = _distance(expected.value, actual.value), size_of(expected.value)
        share = tolerance.gradient if quantity.kind == "gradient" else tolerance.value
        scale = max(size, expected.scale, actual.scale)
        counts = gap > share * scale + tolerance.floor
        yield Difference(
            quantity, gap / ((size if counts else 0.0) or scale or gap or 1.0), expected.value, actual.value, counts
        )


def size_of(tensor: Tensor) -> float:
    return float(_as_numbers(tensor).abs().nan_to_num(0, 0, 0).norm())


def _distance(expected: Tensor, actual: Tensor) -> float:
    expected, actual = _as_numbers(expected), _as_numbers(actual)
    apart = (expected != actual) & ~(expected.isnan() & actual.isnan())
    return float((expected[apart] - actual[apart]).abs().nan_to_num(math.inf, math.inf).norm())


def _as_numbers(tensor: Tensor) -> Tensor:
    return tensor.to_dense().cpu().to(torch.complex128 if tensor.is_complex() else torch.float64)
