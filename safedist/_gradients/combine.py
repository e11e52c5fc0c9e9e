"""Gradients kept apart for each top-level key of the losses, and merged by the user's function."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from safedist._gradients.reducer import LocalReducer, Reducer
from safedist._gradients.rewind import put_gradients, take_gradients
from safedist._gradients.terms import TermKey
from safedist._gradients.window import Forward
from safedist.errors import SafedistError


class GroupGradients:
    def __init__(self, groups: list[str], reducer: LocalReducer) -> None:
        self._reducer, self._parameters = reducer, reducer.parameters
        self._rows: dict[str, list[Tensor | None]] = {group: [None] * len(self._parameters) for group in groups}

    def backward(self, forward: Forward, weighted: dict[TermKey, Tensor]) -> None:
        for number, group in enumerate(self._rows, 1):
            root = forward.root(value for key, value in weighted.items() if key.group == group)
            if not forward.tape.is_placeholder:
                put_gradients(self._parameters, self._rows[group])
            if root is not None:
                root.backward(retain_graph=number < len(self._rows))
            gradients = take_gradients(self._parameters)
            if not forward.tape.is_placeholder:
                self._rows[group] = gradients

    def reduce(self) -> list[bool]:
        """Sums each group's gradients over the ranks. Returns this rank's idle parameters, group after group."""
        idle = []
        for group in self._rows:
            put_gradients(self._parameters, self._rows[group])
            self._rows[group] = []
            idle += self._reducer.backward(None)
            self._reducer.wait()
            summed = take_gradients(self._parameters)
            # DDP's gradients are views of buckets, which the next group overwrites.
            is_shared = isinstance(self._reducer, Reducer)
            self._rows[group] = [value.clone() if is_shared and value is not None else value for value in summed]
        return idle

    def tensors(self) -> list[Tensor]:
        return [gradient for row in self._rows.values() for gradient in row if gradient is not None]

    def merge(self, combine: Callable[[Tensor], Tensor], present: set[str], unused: list[bool]) -> None:
        """Gives each parameter its gradient: its one group's, or its slice of the combined vector."""
        flags = iter(unused)
        rows = {group: [None if next(flags) else value for value in row] for group, row in self._rows.items()}
        self._rows = {}
        columns = list(zip(*(rows.pop(group) for group in sorted(present)), strict=True))
        shared: list[tuple[nn.Parameter, tuple[Tensor | None, ...]]] = []
        for parameter, column in zip(self._parameters, columns, strict=True):
            reached = [gradient for gradient in column if gradient is not None]
            if len(reached) > 1:
                shared.append((parameter, column))
            elif reached:
                parameter.grad = reached[0]
        if not shared:
            return
        parameters = [parameter for parameter, _ in shared]
        matrix = _as_matrix(shared, len(present))
        del columns, shared
        vector = combine(matrix)
        if not isinstance(vector, Tensor) or vector.shape != matrix.shape[1:]:
            got = f"shape {list(vector.shape)}" if isinstance(vector, Tensor) else f"a {type(vector).__name__}"
            raise SafedistError(
                f"combine was given a matrix of shape {list(matrix.shape)} and returned {got}.\n"
                "Return a vector with one value for each column."
            )
        for parameter, piece in zip(parameters, vector.detach().split([p.numel() for p in parameters]), strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(piece.view(parameter.shape))


def _as_matrix(shared: list[tuple[nn.Parameter, tuple[Tensor | None, ...]]], rows: int) -> Tensor:
    sizes = [parameter.numel() for parameter, _ in shared]
    is_double = any(parameter.dtype == torch.float64 for parameter, _ in shared)
    matrix = shared[0][0].new_zeros(rows, sum(sizes), dtype=torch.float64 if is_double else torch.float32)
    for block, (parameter, column) in zip(matrix.split(sizes, dim=1), shared, strict=True):
        for row, gradient in zip(block, column, strict=True):
            if gradient is not None:
                row.view(parameter.shape).copy_(gradient.to_dense())
    return matrix
