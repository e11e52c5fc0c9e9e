"""The gradients of one update: those of the sum of its terms, or of each top-level key for the user's `combine`."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter

import torch
from torch import Tensor, nn

from safedist._compat import gradient_hook_tables, gradient_hooks, local, multiply_all
from safedist._parallel.strategy import Reducer, put_gradients, take_gradients
from safedist._runtime import world
from safedist._runtime.activity import phase
from safedist._runtime.randomness import shared_stream
from safedist._step.ledger import Results
from safedist._step.terms import TermKey
from safedist._step.weighting import times
from safedist._step.window import Window
from safedist.errors import SafedistError

Combine = Callable[[Tensor], Tensor]


class Gradients:
    def __init__(self, window: Window, reducer: Reducer) -> None:
        self.reducer, self._window = reducer, window
        self._summed: list[Tensor] = []
        self._factor: Tensor | float = 1.0
        self._is_on_its_way, config = False, window.program.config
        is_logged = (window.step + 1) % config.log_every == 0 or window.step + 1 == config.max_steps
        self.has_norm = (
            is_logged or window.parts[-1].is_last or config.max_grad_norm is not None or window.device.type != "cuda"
        )
        reducer.begin()

    def can_take(self, groups: list[str]) -> bool:
        return True

    def are_final(self) -> bool:
        """Whether none of the user's code comes between their sum and the optimizer."""
        return not gradient_hook_tables(self.reducer.parameters)

    def backward(self, weighted: dict[TermKey, Tensor], is_last: bool) -> None:
        self.reducer.backward(weighted.values(), is_last=is_last)

    def start_sum(self) -> list[bool]:
        """Returns which parameters were idle on this rank."""
        self._is_on_its_way = True
        return self.reducer.start_sum()

    def wait(self, correction: Callable[[], Tensor | float]) -> Tensor:
        """Returns the norm of the true gradient: the sum times `correction`."""
        self._summed, self._factor, self._is_on_its_way = self._sums(), correction(), False
        measure = self.reducer.norm if self.has_norm else self.reducer.finiteness
        self._norm = times(measure(self._summed), self._factor)
        return self._norm

    def _sums(self) -> list[Tensor]:
        return self.reducer.wait()

    def unscaled_copies(self) -> list[Tensor]:
        return [gradient * self._factor for gradient in self._summed]

    def drop(self) -> None:
        if self._is_on_its_way:
            self._sums()
        self._summed, self._is_on_its_way = [], False
        self.reducer.begin()

    def hand_over(self, unused: list[bool]) -> None:
        """Gives the parameters their true gradients, clipped, if those `are_final`. It does not wait for the device."""
        _multiply(self._summed, times(self._clipping(self._norm), self._factor))
        self._summed = []
        self.reducer.hand_over(unused)

    def finish(self, results: Results, unused: list[bool]) -> Results:
        """The same for any gradients. Hooks and `combine` may change their norm."""
        if self.are_final():
            self.hand_over(unused)
            return results
        _multiply(self._summed, self._factor)
        self._summed = []
        if not self._distribute(results, unused):
            return results
        if hooked := [p for p in self.reducer.parameters if p.grad is not None and any(gradient_hooks(p))]:
            with self._alike_on_all_ranks("hooks") if world.size() > 1 else nullcontext():
                _run_hooks(hooked)
        gradients = [parameter.grad for parameter in self.reducer.parameters if parameter.grad is not None]
        norm = self.reducer.norm(gradients)
        _multiply(list(map(local, gradients)), self._clipping(norm))
        return results._replace(gradient_norm=float(norm))

    def _distribute(self, results: Results, unused: list[bool]) -> bool:
        """Returns whether the parameters have got gradients."""
        self.reducer.hand_over(unused)
        return True

    def _clipping(self, norm: Tensor) -> Tensor | float:
        limit = self._window.program.config.max_grad_norm
        # As clip_grad_norm_ has it.
        return 1.0 if limit is None else (limit / (norm + 1e-6)).clamp_(max=1)

    def _alike_on_all_ranks(self, purpose: str) -> AbstractContextManager[None]:
        # Gradient noise and aggregators such as PCGrad draw at random, and every rank must get the same update.
        return shared_stream(self._window.device, self._window.program.config.seed, purpose, self._window.step)


def _multiply(gradients: list[Tensor], factor: Tensor | float) -> None:
    if gradients and isinstance(factor, Tensor):
        # One launch serves all only if the factor has their dtype, which half precision might round to zero.
        is_single = set(map(attrgetter("dtype"), gradients)) == {torch.float32}
        multiply_all(gradients, factor.float() if is_single else factor)
    elif gradients and factor != 1:
        multiply_all(gradients, factor)


class CombinedGradients(Gradients):
    def __init__(self, window: Window, reducer: Reducer, combine: Combine) -> None:
        super().__init__(window, reducer)
        self._parameters, self._combine = reducer.parameters, combine
        self._rows: dict[str, list[Tensor | None]] = {
            group: [None] * len(self._parameters) for group in window.plan.groups
        }

    def can_take(self, groups: list[str]) -> bool:
        return groups == list(self._rows)

    def backward(self, weighted: dict[TermKey, Tensor], is_last: bool) -> None:
        for number, group in enumerate(self._rows, 1):
            put_gradients(self._parameters, self._rows[group])
            terms = [value for key, value in weighted.items() if key.group == group]
            self.reducer.backward(terms, retain_graph=number < len(self._rows))
            self._rows[group] = take_gradients(self._parameters)

    def are_final(self) -> bool:
        return False

    def start_sum(self) -> list[bool]:
        idle = []
        for group in self._rows:
            self.reducer.begin()
            put_gradients(self._parameters, self._rows[group])
            self._rows[group] = []
            idle += self.reducer.start_sum()
            self.reducer.wait()
            self.reducer.hand_over([False] * len(self._parameters))
            self._rows[group] = take_gradients(self._parameters)
        return idle

    def _sums(self) -> list[Tensor]:
        return [gradient for row in self._rows.values() for gradient in row if gradient is not None]

    def _distribute(self, results: Results, unused: list[bool]) -> bool:
        """Each parameter gets its one group's gradient, or its slice of the combined vector."""
        if not math.isfinite(results.gradient_norm):
            return False
        flags, present = iter(unused), sorted({key.group for key in results.values})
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
            return True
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
        for parameter, values in zip(
            parameters, vector.detach().split([_real(p).numel() for p in parameters]), strict=True
        ):
            parameter.grad = torch.empty_like(parameter)
            _real(parameter.grad).copy_(values.view(_real(parameter).shape))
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
