"""A rehearsal of one update, with a backward pass for each term, that records which parameters each one trains."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum

import torch
from torch import Tensor, nn

from safedist._checks.dataflow import Dataflow, Path
from safedist._checks.first_use import keeping_hooks
from safedist._compat import local, unseen_by_modes
from safedist._data.parts import Part
from safedist._parallel.backward_pass import backward, reaches_every_collective
from safedist._parallel.forward_pass import Exchange, current_pass
from safedist._parallel.strategy import take_gradients
from safedist._runtime.activity import phase
from safedist._runtime.communication import gather_objects
from safedist._step.micro_batches import learn_side_effects, micro_batches
from safedist._step.optimizers import refuse_foreign_tensors
from safedist._step.plan import Plan
from safedist._step.rehearsal import rehearsing, uncompiled
from safedist._step.terms import Reading, TermKey
from safedist._step.window import Window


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
    is_detached: bool = True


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
    keys: set[TermKey] = field(default_factory=set)
    exchanges: set[tuple[Exchange, ...]] = field(default_factory=set)
    """Each sequence of `all_gather` and `all_sum` that a pass has made."""
    is_regular: bool = True

    def absorb(self, other: "Observation", label: str | None = None) -> None:
        for name, theirs in other.terms.items():
            ours = self.terms.setdefault(f"{label}/{name}" if label else name, TermTrace())
            ours.reach |= {key: max(value, ours.reach.get(key, value)) for key, value in theirs.reach.items()}
            ours.paths = theirs.paths | ours.paths
            ours.is_detached &= theirs.is_detached
            ours.count += theirs.count
        self.keys |= other.keys
        self.exchanges |= other.exchanges
        self.is_regular &= other.is_regular
        self.trained |= other.trained
        self.mixes_samples |= other.mixes_samples
        self.last_use = other.last_use | self.last_use
        self.exits = other.exits | self.exits
        self.awaiting_zero_weights |= other.awaiting_zero_weights

    def count_of_sole_term(self) -> float:
        return (next(iter(self.terms.values())).count if len(self.terms) == 1 else 0.0) or 1.0

    def best_reach(self, parameter: str) -> Reach:
        return max((term.reach.get(parameter, Reach.NONE) for term in self.terms.values()), default=Reach.NONE)


def dry_run(window: Window) -> tuple[Plan, Observation]:
    """All ranks get the same result."""
    refuse_foreign_tensors(window.program.optimizers, window.program.model)
    ids = {
        id(parameter) for parameter in window.program.optimizers.tensors(window.optimizer) if parameter.requires_grad
    }
    parameters = {name: value for name, value in window.program.model.named_parameters() if id(value) in ids}
    with phase("in the dry run"):
        keeping_hooks(window, lambda: learn_side_effects(window))
        observation = keeping_hooks(window, lambda: _observe(parameters, window))
        zero = {name for name in parameters if observation.best_reach(name) == Reach.ZERO}
        if zero:
            # LoRA, zero-initialised residual blocks and gates all start with zero gradients, and are healthy.
            with _zero_weights_nudged(window.program.model):
                nudged = _observe(parameters, window)
            observation.awaiting_zero_weights = {name for name in zero if nudged.best_reach(name) > Reach.ZERO}
    plan = Plan(
        terms=tuple(sorted(observation.keys)),
        mixes_samples=observation.mixes_samples,
        idle=frozenset(own for name, own in parameters.items() if observation.best_reach(name) == Reach.NONE),
        exchanges=min(observation.exchanges) if len(observation.exchanges) == 1 else (),
        is_regular=observation.is_regular,
    )
    return plan, observation


def _observe(parameters: dict[str, nn.Parameter], window: Window) -> Observation:
    own, merged = Observation(trained=set(parameters)), Observation()
    with rehearsing(window), uncompiled():
        for part in micro_batches(window, Reading()):
            observed = _observe_part(parameters, window, part)
            if part.samples:
                own.absorb(observed)
    for observed in gather_objects("the dry run's results", own):
        merged.absorb(observed)
    return merged


def _observe_part(parameters: dict[str, nn.Parameter], window: Window, part: Part) -> Observation:
    flow = Dataflow({name: window.strategy.in_graph(parameter) for name, parameter in parameters.items()})
    watching = window.strategy.watching_gradients(list(parameters.values()), _reach_of)
    observation = Observation(last_use=flow.last_use)
    with watching as take_reaches, window.forward(part, Reading(), flow) as terms:
        keys = observation.keys = {*terms, *terms.carried} if part.samples else set()
        if part.cache is None:
            # Every rank goes through every term, because another rank's backward may need this one's collectives.
            keys = {key for keys in gather_objects("the dry run's terms", keys) for key in keys}
        observation.mixes_samples, observation.exchanges = (
            current_pass().mixes_samples,
            {tuple(current_pass().exchanges)},
        )
        observation.is_regular = reaches_every_collective(root for key in terms for root in terms.roots(key))
        for key in sorted(keys):
            term = terms.get(key)
            take_gradients(window.inventory.parameters)
            take_reaches()
            backward(terms.roots(key), retain_graph=True)
            reaches = zip(parameters, take_reaches(), strict=True)
            trace = TermTrace({name: max(own, default=Reach.NONE) for name, own in reaches})
            if term:
                trace.is_detached = not any(root.requires_grad for root in terms.roots(key))
                trace.count = part.samples if term.count is None else float(term.count)
                reached = {name for name, reach in trace.reach.items() if reach > Reach.ZERO}
                paths = flow.paths_to(term.total, reached)
                trace.paths = {name: path for name, path in paths.items() if name not in reached}
            observation.absorb(Observation({key.name: trace}))
    observation.exits = flow.paths_out_of_torch()
    return observation


def _reach_of(gradient: Tensor) -> Reach:
    with unseen_by_modes():
        values = gradient.coalesce().values() if gradient.is_sparse else gradient
        largest = float(values.detach().abs().max()) if values.numel() else 0.0
    return Reach.NON_FINITE if not math.isfinite(largest) else Reach.REACHED if largest else Reach.ZERO


@contextmanager
def _zero_weights_nudged(model: nn.Module) -> Iterator[None]:
    trained = [local(parameter).data for parameter in model.parameters() if parameter.requires_grad]
    are_set = gather_objects("the weights that are zero", [bool(values.any()) for values in trained])
    zero = [(values, values.clone()) for values, *flags in zip(trained, *are_set, strict=True) if not any(flags)]
    generator = torch.Generator().manual_seed(0)
    for values, _ in zero:
        values.copy_(0.01 + 0.01 * torch.rand(values.shape, generator=generator))
    try:
        yield
    finally:
        for values, zeros in zero:
            values.copy_(zeros)
