"""Following what each single number of an `eval_step` has been divided by.

A sum over a rank's part adds up to the sum over the batch. A mean does so only once it is multiplied by its own count,
so a metric's total is sound if every rank's contribution is left with the same divisor.
"""

import math
from collections import deque
from itertools import permutations
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safedist._compat import OperatorMode

# Where each loss takes its reduction, of which 1 is the mean.
_LOSSES = {
    "mse_loss": 2,
    "smooth_l1_loss": 2,
    "huber_loss": 2,
    "soft_margin_loss": 2,
    "binary_cross_entropy": 3,
    "binary_cross_entropy_with_logits": 4,
    "nll_loss_forward": 3,
    "nll_loss2d_forward": 3,
}
_SAME = {"detach", "alias", "clone", "to", "_to_copy", "view", "expand", "broadcast_to", "neg", "rsub", "sum", "mean"}
_CURVED = {"exp", "exp2", "log", "log2", "log10", "sqrt"}
# Under inference_mode these arrive whole.
_COMPOSITE = {"cross_entropy_loss", "nll_loss_nd", "nll_loss", "nll_loss2d", "l1_loss", "item"}
_MOST_NUMBERS_READ = 8

Terms = tuple[float | None, ...]
"""The divisor of each term of a number: None for a plain sum, and NaN where no factor could make it a sum."""


class _Read(NamedTuple):
    value: float
    terms: Terms


class Divisors(OperatorMode):
    """It changes no result. A number whose making it cannot follow has no terms."""

    def __init__(self) -> None:
        super().__init__()
        # The tensor is kept, so that no other can get its id.
        self._known: dict[int, tuple[Tensor, Terms]] = {}
        self._read: deque[_Read] = deque(maxlen=_MOST_NUMBERS_READ)

    def terms_of(self, value: Any) -> Terms:
        return self._known[id(value)][1] if id(value) in self._known else ()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = str(func).partition(".")[2].partition(".")[0].rstrip("_")
        if name in _COMPOSITE:
            with self:
                if (result := func.decompose(*args, **(kwargs or {}))) is not NotImplemented:
                    return result
        result = func(*args, **(kwargs or {}))
        first = result[0] if isinstance(result, tuple) and result else result
        if isinstance(first, Tensor) and first.ndim == 0 and args:
            self._known[id(first)] = first, self._terms(name, args, result)
        elif name == "_local_scalar_dense" and not isinstance(result, complex) and self.terms_of(args[0]):
            self._read.append(_Read(result, self.terms_of(args[0])))
        return result

    def _terms(self, name: str, args: Any, result: Any) -> Terms:
        left, right = args[0], args[1] if len(args) > 1 else None
        if name in _LOSSES:
            if len(args) > _LOSSES[name] and args[_LOSSES[name]] != 1:
                return (None,)
            return _divided((None,), result[1] if isinstance(result, tuple) else left.numel())
        if name in ("sum", "mean") and left.ndim:
            return (None,) if name == "sum" else (left.numel(),)
        if name == "lift_fresh":
            return self._terms_of_number(left)
        if name in _SAME:
            return self.terms_of(left)
        if name in _CURVED:
            return (math.nan,) * len(self.terms_of(left))
        if name in ("add", "sub"):
            return self.terms_of(left) + self.terms_of(right)
        if name == "div":
            return _divided(self.terms_of(left), right)
        if name == "mul":
            for mean, factor in ((left, right), (right, left)):
                if any(divisor is not None for divisor in self.terms_of(mean)):
                    return _divided(self.terms_of(mean), 1 / count) if (count := _count(factor)) else ()
            # A plain sum may well be the count of a mean that was made out of sight.
            return self.terms_of(left) or self.terms_of(right)
        return ()

    def _terms_of_number(self, tensor: Tensor) -> Terms:
        """A Python number is known by its value, if it was read from a tensor or is the ratio of two that were."""
        if not self._read or not tensor.is_floating_point() or (value := float(tensor)).is_integer():
            return ()

        def is_it(candidate: float) -> bool:
            return torch.tensor(candidate, dtype=tensor.dtype).item() == value

        matches = {read.terms for read in self._read if is_it(read.value)}
        if not matches:
            pairs = [(total, count.value) for total, count in permutations(self._read, 2) if count.value]
            matches = {_divided(total.terms, count) for total, count in pairs if is_it(total.value / count)}
        return matches.pop() if len(matches) == 1 else ()


def _divided(terms: Terms, by: Any) -> Terms:
    if not terms or (count := _count(by)) is None:
        return ()
    return tuple(count * (1 if divisor is None else divisor) for divisor in terms)


def _count(value: Any) -> float | None:
    if isinstance(value, Tensor):
        # Half precision has rounded a large count.
        if value.is_meta or (value.is_floating_point() and value.element_size() < 4 and abs(value.item()) > 256):
            return None
        value = value.item()
    return float(value) if isinstance(value, int | float) else None
