"""What a loss function returns, as a flat list of named terms."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from safedist.collectives import Mean
from safedist.errors import SafedistError


class TermKey(NamedTuple):
    group: str
    """The top-level key, which `combine` gets a row for."""
    name: str
    kind: Literal["scalar", "mean"]


class Term(NamedTuple):
    total: Tensor
    count: Tensor | None  # type: ignore[assignment]

    @property
    def local_value(self) -> Tensor:
        # A sum over a million pixels would overflow in half precision.
        return self.total if self.count is None else self.total / self.count.clamp(min=1)


Terms = dict[TermKey, Term]


def flatten_terms(losses: Any, device: torch.device) -> Terms:
    terms: Terms = {}

    def visit(path: tuple[str, ...], value: Any) -> None:
        if isinstance(value, Mapping):
            for key, inner in value.items():
                visit((*path, str(key)), inner)
        elif value is not None:
            path = path or ("loss",)
            key = TermKey(path[0], "/".join(path), "mean" if isinstance(value, Mean) else "scalar")
            if any(key.name == other.name for other in terms):
                raise SafedistError(f"two loss terms are named {key.name}. Rename one.")
            if isinstance(value, Mean):
                terms[key] = Term(_number(key.name, value.total, device), _number(key.name, value.count, device))
            else:
                terms[key] = Term(_number(key.name, value, device), None)

    visit((), losses)
    return terms


def _number(name: str, value: Any, device: torch.device) -> Tensor:
    if isinstance(value, Real):
        return torch.full((), float(value), dtype=torch.float64, device=device)
    if not isinstance(value, Tensor):
        raise SafedistError(
            f"the loss term {name} is a {type(value).__name__}.\n"
            "Return a scalar tensor, a Mean, or a mapping from names to those."
        )
    if value.numel() != 1:
        raise SafedistError(
            f"the loss term {name} has shape {list(value.shape)}, but must be one number.\n"
            "Return its .mean(), or Mean(total, count) if samples count unequally."
        )
    return value.reshape(()).to(device, torch.float64)
