"""The gradients of one update: those of the sum of its terms, or of each top-level key for the user's `combine`."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from safedist._compat import gradient_hooks, local, multiply_all
from safedist._parallel.strategy import Reducer, put_gradients, take_gradients
from safedist._runtime import world
from safedist._runtime.activity import now, phase
from safedist._runtime.randomness import shared_stream
from safedist._step.terms import TermKey
from safedist.errors import SafedistError

Combine = Callable[[Tensor], Tensor]


class Gradients:
    def __init__(self, reducer: Reducer, seed: int, device: torch.device) -> None:
        self.idle: list[bool] = []
        """On this rank."""
        self._reducer, self._seed, self._device = reducer, seed, device
        self._summed: list[Tensor] = []
        reducer.begin()

    def can_take(self, groups: list[str]) -> bool:
        return True

    def backward(self, weighted: dict[TermKey, Tensor], is_last: bool) -> None:
        self._reducer.backward(weighted.values(), is_last=is_last)

    def start_sum(self) -> None:
        self.idle = self._reducer.start_sum()

    def wait(self) -> list[Tensor]:
        self._summed = self._reducer.wait()
        return self._summed

    def are_finite(self, their_sum: float) -> bool:
        return self._reducer.on_all_ranks(_all_finite(self._summed, their_sum))

    def finish(self, factor: float, terms: list[TermKey], unused: list[bool], are_finite: bool) -> bool:
        """Puts the true gradients on the parameters, and runs their hooks. Returns whether they are then finite."""
        if factor != 1 and self._summed:
            multiply_all(self._summed, factor)
        self._summed = []
        is_changed = self._hand_over(terms, unused, are_finite)
        hooked = [p for p in self._reducer.parameters if p.grad is not None and any(gradient_hooks(p))]
        if hooked:
            with self._alike_on_all_ranks("hooks") if world.size() > 1 else nullcontext():
                _run_hooks(hooked)
        if not hooked and not is_changed:
            return are_finite
        gradients = [local(parameter.grad) for parameter in self._reducer.parameters if parameter.grad is not None]
        return self._reducer.on_all_ranks(_all_finite(gradients, float(sum_of_all(gradients, self._device))))

    def _hand_over(self, terms: list[TermKey], unused: list[bool], are_finite: bool) -> bool:
        """Returns whether that has changed their values."""
        self._reducer.hand_over(unused)
        return False

    def _alike_on_all_ranks(self, purpose: str) -> AbstractContextManager[None]:
        # Gradient noise and aggregators such as PCGrad draw at random, and every rank must get the same update.
        return shared_stream(self._device, self._seed, purpose, now.step)


class CombinedGradients(Gradients):
    def __init__(self, reducer: Reducer, seed: int, device: torch.device, groups: list[str], combine: Combine) -> None:
        super().__init__(reducer, seed, device)
        self._parameters, self._combine = reducer.parameters, combine
        self._rows: dict[str, list[Tensor | None]] = {group: [None] * len(self._parameters) for group in groups}

    def can_take(self, groups: list[str]) -> bool:
        return groups == list(self._rows)

    def backward(self, weighted: dict[TermKey, Tensor], is_last: bool) -> None:
        for number, group in enumerate(self._rows, 1):
            put_gradients(self._parameters, self._rows[group])
            terms = [value for key, value in weighted.items() if key.group == group]
            self._reducer.backward(terms, retain_graph=number < len(self._rows))
            self._rows[group] = take_gradients(self._parameters)

    def start_sum(self) -> None:
        for group in self._rows:
            self._reducer.begin()
            put_gradients(self._parameters, self._rows[group])
            self._rows[group] = []
            self.idle += self._reducer.start_sum()
            self._reducer.wait()
            self._reducer.hand_over([False] * len(self._parameters), copy=True)
            self._rows[group] = take_gradients(self._parameters)

    def wait(self) -> list[Tensor]:
        self._summed = [gradient for row in self._rows.values() for gradient in row if gradient is not None]
        return self._summed

    def _hand_over(self, terms: list[TermKey], unused: list[bool], are_finite: bool) -> bool:
        """Each parameter gets its one group's gradient, or its slice of the combined vector."""
        if not are_finite:
            return False
        flags, present = iter(unused), sorted({key.group for key in terms})
        rows = {group: [None if next(flags) else value for value in row] for group, row in self._rows.items()}
        self._rows = {}
        shared: list[tuple[nn.Parameter, tuple[Tensor | None, ...]]] = []
        for parameter, *column in zip(self._parameters, *(rows.pop(group) for group in present), strict=True):
            reached = [gradient for gradient in column if gradient is not None]
            if len(reached) > 1:
                shared.append((parameter, tuple(column)))
            elif reached:
                parameter.grad = reached[0]
        if not shared:
            return False
        parameters = [parameter for parameter, _ in shared]
        matrix = _as_matrix(shared, len(present))
        del shared
        with phase("in combine"), self._alike_on_all_ranks("combine"):
            vector = self._combine(matrix)
        if not isinstance(vector, Tensor) or vector.shape != matrix.shape[1:]:
            got = f"shape {list(vector.shape)}" if isinstance(vector, Tensor) else f"a {type(vector).__name__}"
            raise SafedistError(
                f"combine was given a matrix of shape {list(matrix.shape)} and returned {got}.\n"
                "Return a vector with one value for each column."
            )
        for parameter, piece in zip(
            parameters, vector.detach().split([_real(p).numel() for p in parameters]), strict=True
        ):
            parameter.grad = torch.empty_like(parameter)
            _real(parameter.grad).copy_(piece.view(_real(parameter).shape))
        return True


def _real(tensor: Tensor) -> Tensor:
    """A complex number takes two columns."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _as_matrix(shared: list[tuple[nn.Parameter, tuple[Tensor | None, ...]]], rows: int) -> Tensor:
    likes = [_real(parameter.detach()) for parameter, _ in shared]
    sizes = [like.numel() for like in likes]
    is_double = any(like.dtype == torch.float64 for like in likes)
    matrix = likes[0].new_zeros(rows, sum(sizes), dtype=torch.float64 if is_double else torch.float32)
    for block, like, (_, column) in zip(matrix.split(sizes, dim=1), likes, shared, strict=True):
        for row, gradient in zip(block, column, strict=True):
            if gradient is not None:
                row.view(like.shape).copy_(_real(gradient.to_dense()))
    return matrix


@torch.no_grad()
def _run_hooks(parameters: list[nn.Parameter]) -> None:
    """As backward would on one process: once, on the whole gradient, and from the last layer to the first."""
    for parameter in reversed(parameters):
        on_gradient, on_parameter = gradient_hooks(parameter)
        for hook in list(on_gradient.values()):
            if (changed := hook(parameter.grad)) is not None:
                # A fused optimizer needs the parameter's strides.
                parameter.grad = changed if changed.is_sparse else torch.empty_like(parameter).copy_(changed)
        for hook in list(on_parameter.values()):
            hook(parameter)


def sum_of_all(gradients: list[Tensor], device: torch.device) -> Tensor:
    """Finite only if every element is. One read of the memory, where isfinite would also write a mask."""
    if not gradients:
        return torch.zeros((), device=device)
    if device.type != "cpu" and not any(gradient.is_sparse for gradient in gradients):
        return torch.nn.utils.get_total_norm(gradients).to(device)
    return torch.stack([gradient.sum().real for gradient in gradients]).sum()


def _all_finite(gradients: list[Tensor], their_sum: float) -> bool:
    # The sum of finite numbers can overflow, so only a finite sum is proof.
    return math.isfinite(their_sum) or all(bool(gradient.to_dense().isfinite().all()) for gradient in gradients)
