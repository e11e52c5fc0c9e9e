"""A rehearsal of one update, with a backward pass for each term, that records which parameters each one trains."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum

import torch
from torch import Tensor, nn

from safedist._data.parts import Part
from safedist._diagnosis.dataflow import Dataflow, Path
from safedist._gradients.plan import Plan
from safedist._gradients.rewind import leaving_no_trace, take_gradients
from safedist._gradients.terms import TermKey
from safedist._gradients.window import Window
from safedist._runtime.activity import phase
from safedist._runtime.communication import gather_objects


class Reach(IntEnum):
    """Between ranks and between batches, the greater one stands."""

    NONE = 0
    ZERO = 1
    REACHED = 2
    NON_FINITE = 3


@dataclass
class TermTrace:
    reach: dict[str, Reach] = field(default_factory=dict)
    paths: dict[str, Path] = field(default_factory=dict)
    """For parameters whose value flows into the term, and which get no gradient or a zero one."""
    count: float = 0.0


@dataclass
class Observation:
    """Parameters go by their names in the model."""

    terms: dict[str, TermTrace] = field(default_factory=dict)
    trained: set[str] = field(default_factory=set)
    """The trainable parameters of the optimizers in question."""
    last_use: dict[str, int] = field(default_factory=dict)
    exits: dict[str, Path] = field(default_factory=dict)
    awaiting_zero_weights: set[str] = field(default_factory=set)
    """Parameters whose gradient is zero only because other weights start at zero."""
    mixes_samples: bool = False

    def absorb(self, other: "Observation", prefix: str = "") -> None:
        for name, theirs in other.terms.items():
            ours = self.terms.setdefault(prefix + name, TermTrace())
            ours.reach |= {key: max(value, ours.reach.get(key, value)) for key, value in theirs.reach.items()}
            ours.paths = theirs.paths | ours.paths
            ours.count += theirs.count
        self.trained |= other.trained
        self.mixes_samples |= other.mixes_samples
        self.last_use = other.last_use | self.last_use
        self.exits = other.exits | self.exits
        self.awaiting_zero_weights |= other.awaiting_zero_weights

    def best_reach(self, parameter: str) -> Reach:
        return max((term.reach.get(parameter, Reach.NONE) for term in self.terms.values()), default=Reach.NONE)


def dry_run(model: nn.Module, held: list[nn.Parameter], window: Window) -> tuple[Plan, Observation]:
    """Weights, buffers, gradients and random streams are left as they were. All ranks get the same result."""
    ids = {id(parameter) for parameter in held if parameter.requires_grad}
    parameters = {name: value for name, value in model.named_parameters() if id(value) in ids}
    plan = Plan()
    with phase("in the dry run"):
        observation = _observe(model, parameters, window, plan)
        zero = {name for name in parameters if observation.best_reach(name) == Reach.ZERO}
        if zero:
            # LoRA, zero-initialised residual blocks and gates all start with zero gradients, and are healthy.
            with _zero_weights_nudged(model):
                nudged = _observe(model, parameters, window, Plan())
            observation.awaiting_zero_weights = {name for name in zero if nudged.best_reach(name) > Reach.ZERO}
    plan.find_unused_parameters = any(observation.best_reach(name) == Reach.NONE for name in parameters)
    if len(plan.terms) == 1:
        plan.expected_count = observation.terms[plan.terms[0].name].count or 1.0
    return plan, observation


def _observe(model: nn.Module, parameters: dict[str, nn.Parameter], window: Window, plan: Plan) -> Observation:
    own, merged = Observation(trained=set(parameters)), Observation()
    with leaving_no_trace(model, window.device):
        for part in window.parts:
            observed = _observe_part(model, parameters, window, part, plan)
            if part.samples:
                own.absorb(observed)
    for observed in gather_objects("the dry run's results", own):
        merged.absorb(observed)
    return merged


def _observe_part(
    model: nn.Module, parameters: dict[str, nn.Parameter], window: Window, part: Part, plan: Plan
) -> Observation:
    flow, everything = Dataflow(parameters), list(model.parameters())
    observation = Observation(last_use=flow.last_use)
    with window.forward(part, rehearsal=True, watcher=flow) as forward:
        own_keys: list[TermKey] = list(forward.terms) if part.samples else []
        keys = sorted({key for keys in gather_objects("the dry run's terms", own_keys) for key in keys})
        plan.add_terms(keys)
        observation.mixes_samples = forward.tape.mixes_samples
        # Every rank goes through every term, because another rank's backward may need this one's collectives.
        for key in keys:
            term = forward.terms.get(key)
            take_gradients(everything)
            if (root := forward.root([_as_weighted(term.total, term.count)] if term else [])) is not None:
                root.backward(retain_graph=True)
            trace = TermTrace({name: _reach_of(value.grad) for name, value in parameters.items()})
            if term:
                trace.count = part.samples if term.count is None else float(term.count)
                reached = {name for name, reach in trace.reach.items() if reach > Reach.ZERO}
                paths = flow.paths_to(term.total, reached)
                trace.paths = {name: path for name, path in paths.items() if name not in reached}
            observation.absorb(Observation({key.name: trace}))
    observation.exits = flow.paths_out_of_torch()
    return observation


def _as_weighted(total: Tensor, count: Tensor | None) -> Tensor:
    # A sum over a million pixels would overflow in half precision.
    return total if count is None else total / count.clamp(min=1)


def _reach_of(gradient: Tensor | None) -> Reach:
    if gradient is None:
        return Reach.NONE
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    return Reach.NON_FINITE if not values.isfinite().all() else Reach.REACHED if values.any() else Reach.ZERO


@contextmanager
def _zero_weights_nudged(model: nn.Module) -> Iterator[None]:
    zero = [(value, value.data) for value in model.parameters() if value.requires_grad and not value.any()]
    generator = torch.Generator().manual_seed(0)
    for parameter, data in zero:
        parameter.data = torch.empty_like(data).copy_(0.01 + 0.01 * torch.rand(data.shape, generator=generator))
    try:
        yield
    finally:
        for parameter, data in zero:
            parameter.data = data
