"""One update: backward over the window, sum over the ranks, unscale, clip, step. Or a skip on every rank."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from safedist._gradients.combine import GroupGradients
from safedist._gradients.inventory import Inventory
from safedist._gradients.ledger import Ledger, settle, sum_of_all
from safedist._gradients.optimizers import Optimizers
from safedist._gradients.plan import Plan
from safedist._gradients.reducer import LocalReducer, Reducer
from safedist._gradients.rewind import Rewind, gradients_set_aside, take_gradients, uncompiled
from safedist._gradients.strangers import refuse_strangers
from safedist._gradients.weighting import Weighting
from safedist._gradients.window import Window
from safedist._runtime import world
from safedist._runtime.activity import now, phase
from safedist._runtime.agreement import require_agreement
from safedist._runtime.communication import gather_objects
from safedist._runtime.randomness import derive_seed, seed_streams, streams_preserved
from safedist._runtime.signals import Requests
from safedist.config import TrainerConfig

Combine = Callable[[Tensor], Tensor]


class Outcome(NamedTuple):
    applied: bool
    non_finite: bool
    losses: dict[str, float]
    gradient_norm: Tensor | None
    requests: Requests


class Updater:
    """Updates the parameters of one optimizer, or of all if `name` is None."""

    def __init__(
        self, model: nn.Module, optimizers: Optimizers, name: str | None, plan: Plan, config: TrainerConfig
    ) -> None:
        self.plan = plan
        self._model, self._optimizers, self._name, self._config = model, optimizers, name, config
        self._reducer = LocalReducer([])
        self._built_for: Any = None

    @property
    def scale(self) -> float:
        return self.plan.fp16_scale if self._config.precision == "fp16" else 1.0

    def update(self, window: Window, inventory: Inventory, requests: Requests, combine: Combine | None) -> Outcome:
        held = self._optimizers.tensors(self._name)
        self._follow_changes(held, inventory, window.device)
        rewind = Rewind(inventory, window.device)
        try:
            with uncompiled() if combine else nullcontext():
                ledger, weighting, groups = self._differentiate(window, held, rewind, requests, combine is not None)
        except BaseException:
            # DDP may be left in the middle of a reduction.
            self._built_for = None
            raise
        losses: dict[str, float] = {}
        for key, value in ledger.values.items():
            losses[key.name] = losses.get(key.name, 0.0) + value
        if not losses:
            take_gradients(held)
            return Outcome(False, False, losses, None, ledger.requests)

        finite_gradients = _all_finite(ledger.gradients, ledger.gradient_sum)
        is_finite = finite_gradients and math.isfinite(sum(losses.values()))
        if is_finite:
            self._unscale(ledger, weighting)
            if groups and combine:
                is_finite = self._combine(groups, combine, ledger, window.device)
            else:
                self._forget_unused(ledger)
        if self._config.precision == "fp16":
            self.plan.adapt_scale(overflowed=not finite_gradients)
        self.plan.skipped_in_a_row = 0 if is_finite else self.plan.skipped_in_a_row + 1
        if not is_finite:
            rewind.restore_buffers()
            take_gradients(held)
            return Outcome(False, True, losses, None, ledger.requests)

        with phase("in the optimizer"):
            limit = self._config.max_grad_norm
            norm = None if limit is None else nn.utils.clip_grad_norm_(self._reducer.parameters, limit)
            self._optimizers.step(self._name)
        return Outcome(True, False, losses, norm, ledger.requests)

    def _follow_changes(self, held: list[nn.Parameter], inventory: Inventory, device: torch.device) -> None:
        """DDP knows only the parameters that it was built on, so freezing or adding one needs a new DDP."""
        trainable = [parameter for parameter in held if parameter.requires_grad]
        state = [(id(parameter), parameter.dtype) for parameter in trainable], list(map(id, inventory.parameters))
        if state == self._built_for:
            return
        refuse_strangers(self._optimizers, self._model)
        names = {id(parameter): name for name, parameter in self._model.named_parameters()}
        # A rank that froze a parameter alone waits here, and the watchdog's report gives this phase.
        with phase("with a new set of trained parameters (frozen, unfrozen or added)"):
            require_agreement(
                "which parameters are trained",
                {names[id(p)]: f"number {index}, {p.dtype} {list(p.shape)}" for index, p in enumerate(trainable)},
                "Freeze, unfreeze and add parameters on every rank at the same step, in the same order.",
            )
        # The old DDP goes first, with its buckets and its hooks.
        self._reducer = LocalReducer(trainable)
        if trainable and world.size() > 1:
            with torch.enable_grad():
                self._reducer = Reducer(trainable, device, self.plan.find_unused_parameters)
        self._built_for = state

    def _differentiate(
        self, window: Window, held: list[nn.Parameter], rewind: Rewind, requests: Requests, by_group: bool
    ) -> tuple[Ledger, Weighting, GroupGradients | None]:
        plan, reducer = self.plan, self._reducer
        while True:
            take_gradients(held)
            weighting = Weighting(window, plan, rewind)
            groups = GroupGradients(plan.groups, reducer) if by_group else None
            idle = self._backward_by_group(window, weighting, groups) if groups else self._backward(window, weighting)
            with phase("summing gradients"):
                wait = groups.tensors if groups else reducer.wait
                ledger = settle(window, plan.terms, weighting, idle, requests, wait)
                if not ledger.has_new_terms:
                    return ledger, weighting, groups
                means = plan.means
                plan.add_terms(key for keys in gather_objects("new loss terms", list(weighting.totals)) for key in keys)
                # A new scalar had its right weight, and only lacked a slot in the ledger.
                if plan.means == means and weighting.provisional_count is None and not groups:
                    return settle(window, plan.terms, weighting, idle, requests, ledger.gradients.copy), weighting, None
            rewind.restore()

    def _backward(self, window: Window, weighting: Weighting) -> list[bool]:
        idle: list[bool] = []
        for number, part in enumerate(window.parts, 1):
            with window.forward(part) as forward:
                root = forward.root(weighting.weigh(part, forward, self.scale).values())
                if root is not None and forward.tape.is_placeholder:
                    # It must take part in backward's collectives, and leave nothing: zero times NaN is NaN.
                    with gradients_set_aside(self._reducer.parameters):
                        root.backward()
                    root = None
                if number == len(window.parts):
                    idle = self._reducer.backward(root)
                elif root is not None:
                    root.backward()
        return idle

    def _backward_by_group(self, window: Window, weighting: Weighting, groups: GroupGradients) -> list[bool]:
        for part in window.parts:
            with window.forward(part) as forward:
                groups.backward(forward, weighting.weigh(part, forward, self.scale))
        del forward
        with phase("summing gradients"), torch.enable_grad():
            return groups.reduce()

    def _unscale(self, ledger: Ledger, weighting: Weighting) -> None:
        factor = 1 / self.scale
        if weighting.provisional_count is not None:
            (count,) = ledger.counts.values()
            factor *= weighting.provisional_count / count if count else 0.0
            self.plan.expected_count = count or self.plan.expected_count
        if factor != 1 and ledger.gradients:
            torch._foreach_mul_(ledger.gradients, factor)

    def _forget_unused(self, ledger: Ledger) -> None:
        for parameter, unused in zip(self._reducer.parameters, ledger.unused, strict=True):
            if unused:
                # Zeros are not None: weight decay would move a parameter that no rank used.
                parameter.grad = None

    def _combine(self, groups: GroupGradients, combine: Combine, ledger: Ledger, device: torch.device) -> bool:
        ledger.gradients.clear()
        # Aggregators such as PCGrad draw at random, and every rank must get the same update.
        with phase("in combine"), streams_preserved(device):
            seed_streams(derive_seed(self._config.seed, "combine", now.step), device)
            groups.merge(combine, {key.group for key in ledger.values}, ledger.unused)
        gradients = [parameter.grad for parameter in self._reducer.parameters if parameter.grad is not None]
        return _all_finite(gradients, float(sum_of_all(gradients, device)))


def _all_finite(gradients: list[Tensor], their_sum: float) -> bool:
    # The sum of finite numbers can overflow, so only a finite sum settles it.
    return math.isfinite(their_sum) or all(bool(gradient.to_dense().isfinite().all()) for gradient in gradients)
