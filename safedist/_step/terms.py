"""What a loss function returns, as a flat list of named terms."""

from collections.abc import Container, Iterator, Mapping
from numbers import Real
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from safedist._compat import Likelihood, likelihood_behind
from safedist._parallel.forward_pass import current_pass
from safedist.collectives import Mean
from safedist.errors import SafedistError


class TermKey(NamedTuple):
    group: str
    """The top-level key, which `combine` gets a row for."""
    name: str
    kind: Literal["scalar", "labels", "mean", "sum"]
    """`labels` is a cross-entropy with one label for each sample. It is a scalar for as long as none is ignored."""

    @property
    def is_by_share(self) -> bool:
        return self.kind in ("scalar", "labels")


class Reading(NamedTuple):
    """How to read a term that is the very result of `cross_entropy` or `nll_loss`."""

    counted: Container[str] = ()
    """Those in which some label has been ignored."""
    counts_all: bool = False
    opaque: Container[str] = ()
    """Those to take as any other scalar."""


class Term(NamedTuple):
    total: Tensor
    count: Tensor | None  # type: ignore[assignment]
    labels: Tensor | None = None
    """For the kind `labels`, how many were not ignored."""

    @property
    def local_value(self) -> Tensor:
        # A sum over a million pixels would overflow in half precision.
        return self.total if self.count is None else self.total / self.count.clamp(min=1)


class Terms(dict[TermKey, Term]):
    def __init__(self) -> None:
        self.carried: dict[TermKey, Tensor] = {}
        """What takes a term's gradient from the other micro-batches into this one. Its value means nothing."""

    def roots(self, key: TermKey, scale: float = 1.0) -> list[Tensor]:
        """For a backward pass that only asks where the term's gradient goes."""
        term, carried = self.get(key), self.carried.get(key)
        return [value * scale for value in (term and term.local_value, carried) if value is not None]


def flatten_terms(losses: Any, device: torch.device, reading: Reading) -> Terms:
    terms = Terms()
    for path, value in _leaves((), losses):
        name = "/".join(path)
        if any(name == other.name for other in terms):
            raise SafedistError(f"two loss terms are named {name}. Rename one.")
        kind, term = _read(name, value, device, reading)
        terms[TermKey(path[0], name, kind)] = term
    return terms


# Not a closure: one that calls itself is a cycle, and would keep the graph alive until the next garbage collection.
def _leaves(path: tuple[str, ...], value: Any) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _leaves((*path, str(key)), inner)
    elif value is not None:
        yield path or ("loss",), value


def _read(name: str, value: Any, device: torch.device, reading: Reading) -> tuple[Any, Term]:
    if isinstance(value, Mean):
        return "mean", Term(_number(name, value.total, device), _number(name, value.count, device))
    scalar = _number(name, value, device)
    # After all_gather or all_sum, the term may already cover the whole batch.
    is_readable = isinstance(value, Tensor) and name not in reading.opaque and not current_pass().mixes_samples
    likelihood = _likelihood_of(value) if is_readable else None
    if likelihood is None:
        return "scalar", Term(scalar, None)
    if likelihood.is_sum:
        return "sum", Term(scalar, None)
    is_plain = not likelihood.is_weighted and likelihood.labels == current_pass().samples
    if is_plain and not reading.counts_all and name not in reading.counted:
        return "labels", Term(scalar, None, _number(name, likelihood.counted, device))
    total, count = likelihood.total_and_count()
    return "mean", Term(_number(name, total, device), _number(name, count.detach(), device))


def _likelihood_of(value: Tensor) -> Likelihood | None:
    compiled = (likelihood for output, likelihood in current_pass().likelihoods if output is value)
    return next(compiled, None) or likelihood_behind(value)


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
    return (value.reshape(()) if value.ndim else value).to(device, torch.float64)
