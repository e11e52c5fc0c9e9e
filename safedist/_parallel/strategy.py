"""The seam between an update and the ranks. What stands behind it here is one process."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from safedist._compat import Inventory, flag_non_finite, gradient_hooks_held, norms_of_all
from safedist._parallel.backward_pass import backward
from safedist._runtime.fingerprints import tensor_fingerprint
from safedist.config import TrainerConfig

Summary = TypeVar("Summary")


@dataclass
class Surprises:
    """What a reducer has met on this rank, for the update to act on."""

    has_late_gradient: bool = False
    """One came after its bucket had been filled, so the sum is void."""
    was_cast: bool = False


class Reducer:
    """Makes the gradients of some parameters, and sums them over the ranks."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self.parameters = parameters
        self._gradients: list[Any] = []

    def begin(self) -> None:
        self._gradients = []
        clear_gradients(self.parameters)

    def backward(self, terms: Iterable[Tensor], *, is_last: bool = False, retain_graph: bool = False) -> None:
        """Adds this rank's gradients. The last backward of an update may start their sum."""
        # A hook is meant for the whole gradient, and gets it later.
        with gradient_hooks_held(self.parameters):
            backward(terms, retain_graph=retain_graph)

    def start_sum(self) -> list[bool]:
        """Returns which parameters were idle on this rank."""
        self._gradients = list(map(attrgetter("grad"), self.parameters))
        return [gradient is None for gradient in self._gradients]

    def wait(self) -> list[Tensor]:
        """Tensors that hold all the summed gradients, and may be changed in place."""
        gradients, self._gradients = self._gradients, []
        return [gradient for gradient in gradients if gradient is not None]

    def norm(self, gradients: list[Tensor]) -> Tensor:
        """Of the whole summed gradient, of which these are this rank's tensors."""
        return total_norm(gradients)

    def finiteness(self, gradients: list[Tensor]) -> Tensor:
        """As `norm`, where it only matters whether that is finite. For many tensors it takes a fifth of the time."""
        is_plain = type(self) is Reducer and set(map(attrgetter("dtype", "is_sparse"), gradients)) == {
            (torch.float32, False)
        }
        if not is_plain or not gradients[0].is_cuda:
            return self.norm(gradients)
        found = gradients[0].new_zeros(())
        flag_non_finite(gradients, found, found + 1)
        # Zero, or infinity.
        return found.div_(1 - found)

    def hand_over(self, unused: list[bool]) -> None:
        """Gives each parameter a gradient that its user may keep or change, or None if no rank used it."""


class Strategy:
    divides_state = divides_gradients = False
    """Whether a rank has only a share of the optimizer's state, and of the weights and their gradients."""

    def __init__(self, model: nn.Module, config: TrainerConfig, device: torch.device) -> None:
        self._model, self._config, self._device = model, config, device
        self.surprises = Surprises()

    # The start.

    def check(self, optimizers: Mapping[str, Optimizer]) -> None:
        """Refuses those that it cannot work with."""

    def prepare(self) -> None:
        """Gives every rank the same model, on its device."""
        self._move_to_device()

    def _move_to_device(self) -> None:
        self._model.to(self._device)

    def running(self, optimizers: Mapping[str, Optimizer], average: nn.Module | None) -> AbstractContextManager[None]:
        """Surrounds all that uses the model, on every rank."""
        return nullcontext()

    def describe_state(self) -> str:
        return "all of the optimizer's state"

    # A pass.

    def stepping(self, inventory: Inventory) -> AbstractContextManager[object]:
        """Surrounds each `train_step`."""
        # On one thread, backward takes its nodes in the reverse of their making, and so its collectives too.
        return torch.autograd.set_multithreading_enabled(False)

    def forward(self) -> AbstractContextManager[None]:
        """Surrounds each call of the loss, and of `eval_step`."""
        return nullcontext()

    def call(self, loss_fn: Callable[[Any], Any], batch: Any) -> Any:
        return loss_fn(batch)

    def in_graph(self, parameter: Tensor) -> Tensor:
        """The tensor that forward uses for it."""
        return parameter

    @contextmanager
    def watching_gradients(
        self, parameters: list[nn.Parameter], summarise: Callable[[Tensor], Summary]
    ) -> Iterator[Callable[[], list[list[Summary]]]]:
        """For a rehearsal. The function takes away this rank's gradients, and summarises the parts of each."""
        yield lambda: [[] if own is None else [summarise(own)] for own in take_gradients(parameters)]

    def gathering_in_float64(self) -> AbstractContextManager[None]:
        """For a rehearsal, which can widen only the weights that are whole."""
        return nullcontext()

    def refuse_lost_writes(self, written: list[Tensor]) -> None:
        """`written` has the tensors that a loss has changed."""

    # An update.

    def reducer(self, parameters: list[nn.Parameter], idle: frozenset[Tensor]) -> Reducer:
        return Reducer(parameters)

    def step(self, optimizer: Optimizer, *closure: Any) -> None:
        optimizer.step(*closure)

    def own_share(self, optimizer: Optimizer) -> AbstractContextManager[None]:
        """Surrounds whatever the optimizer does to the weights."""
        return nullcontext()

    def owned_among(self, parameters: list[Tensor]) -> set[Tensor]:
        """Those whose state this rank keeps, whole or in part."""
        return set(parameters)

    def keep_own_state(self, optimizer: Optimizer) -> None:
        """After the optimizer has been given all of it."""

    def fingerprint(self, parameter: Tensor) -> Tensor:
        """It differs between ranks whose values have come apart."""
        return tensor_fingerprint(parameter)


def held_by(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def total_norm(gradients: list[Tensor]) -> Tensor:
    """Finite only if every element is. It does not wait for the device."""
    if not gradients:
        return torch.zeros((), dtype=torch.float64)
    if any(map(attrgetter("is_sparse"), gradients)):
        gradients = [own.coalesce().values() if own.is_sparse else own for own in gradients]
    dtypes = set(map(attrgetter("dtype"), gradients))
    # On the CPU, widening first would take several times as long, and looking at the result costs nothing.
    if gradients[0].is_cpu and dtypes == {torch.float32} and (norm := _joined(norms_of_all(gradients))).isfinite():
        return norm
    # Squares of finite numbers may overflow in their own dtype.
    if len(dtypes) == 1 and not gradients[0].is_complex():
        return _joined(norms_of_all(gradients, 2, torch.float64))
    wide = [torch.promote_types(own.dtype, torch.float64) for own in gradients]
    return _joined([torch.linalg.vector_norm(own, dtype=dtype) for own, dtype in zip(gradients, wide, strict=True)])


def _joined(norms: Sequence[Tensor]) -> Tensor:
    return torch.linalg.vector_norm(torch.stack(list(norms)), dtype=torch.float64)


def take_gradients(parameters: Iterable[Tensor]) -> list[Tensor | None]:
    parameters = list(parameters)
    gradients = [parameter.grad for parameter in parameters]
    clear_gradients(parameters)
    return gradients


def clear_gradients(parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        parameter.grad = None


def put_gradients(parameters: Iterable[Tensor], gradients: Iterable[Tensor | None]) -> None:
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
