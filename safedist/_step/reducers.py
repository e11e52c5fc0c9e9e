"""Keeping a reducer for each optimizer. Freezing, replacing and adding parameters are allowed, and need a new one."""

from operator import attrgetter, is_
from typing import Any, NamedTuple

from torch import Tensor, nn

from safedist._parallel.strategy import Reducer, clear_gradients
from safedist._runtime import world
from safedist._runtime.activity import phase
from safedist._runtime.communication import require_agreement
from safedist._step.optimizers import refuse_foreign_tensors
from safedist._step.window import Window

_is_trained, _layout_of = attrgetter("requires_grad"), attrgetter("dtype", "shape")


class _Built(NamedTuple):
    reducer: Reducer
    sources: list[Any]
    """The objects that it was built from."""
    traits: tuple[list[Any], list[Any]]
    frozen: list[nn.Parameter]


class Reducers:
    def __init__(self) -> None:
        self._built: dict[str | None, _Built] = {}

    def for_window(self, window: Window) -> Reducer:
        """Finding that nothing has changed takes no loop in Python."""
        held = window.program.optimizers.tensors(window.optimizer)
        sources = [*held, *window.inventory.parameters, window.plan.idle or None]
        # Only buckets depend on a parameter's layout.
        layouts = [*map(_layout_of, held), *map(Tensor.stride, held)] if world.size() > 1 else []
        traits = list(map(_is_trained, held)), layouts
        built = self._built.get(window.optimizer)
        is_same = built and len(sources) == len(built.sources) and all(map(is_, sources, built.sources))
        if built is None or not is_same or traits != built.traits:
            # The old one's buckets go first.
            built = self._built.pop(window.optimizer, None) and None
            frozen = [parameter for parameter in held if not parameter.requires_grad]
            built = self._built[window.optimizer] = _Built(_new_reducer(window, held), sources, traits, frozen)
        clear_gradients(built.frozen)
        return built.reducer


def _new_reducer(window: Window, held: list[nn.Parameter]) -> Reducer:
    program, trained = window.program, [parameter for parameter in held if parameter.requires_grad]
    refuse_foreign_tensors(program.optimizers, program.model)
    names = {parameter: name for name, parameter in program.model.named_parameters()}
    # A rank that froze a parameter alone waits here, and the watchdog's report gives this phase.
    with phase("with a new set of trained parameters (frozen, unfrozen, cast or added)"):
        require_agreement(
            "which parameters are trained",
            {
                names[p]: f"number {index}, {p.dtype} {list(p.shape)}, strides {p.stride()}"
                for index, p in enumerate(trained)
            },
            "Freeze, unfreeze, cast and add parameters on every rank at the same step, in the same order.",
        )
    return window.strategy.reducer(trained, window.plan.idle)
