"""Finding where a loss or its gradient stops being finite, by going through the last batch again."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn

from safedist._checks.modules import modules_that_take_hooks, owner_of
from safedist._data.walking import tensors_in
from safedist._parallel.backward_pass import backward
from safedist._parallel.strategy import take_gradients
from safedist._runtime.communication import gather_objects
from safedist._step.micro_batches import micro_batches
from safedist._step.program import Program
from safedist._step.rehearsal import rehearsing, uncompiled
from safedist._step.window import Window
from safedist._wording import name_ranks
from safedist.errors import SafedistError


@dataclass
class _Symptoms:
    facts: list[str] = field(default_factory=list)
    outputs_seen: int = 0
    first_output: tuple[int, str] | None = None
    first_gradient: str | None = None


def explain_divergence(window: Window) -> SafedistError:
    symptoms, plan = _Symptoms(), window.plan
    # The scale has already been halved.
    scale = window.scaler.fp16_scale * 2 if window.precision == "fp16" else 1.0
    with rehearsing(window), uncompiled(), _watching(window.program, symptoms):
        for part in micro_batches(window, plan.reading):
            facts = [] if _is_finite(part.batch) else ["the batch itself holds NaN or infinity"]
            with window.forward(part, plan.reading) as terms:
                for key in plan.terms:
                    term, symptoms.first_gradient = terms.get(key), None
                    take_gradients(window.inventory.parameters)
                    backward(terms.roots(key, scale), retain_graph=True)
                    if term and not math.isfinite(value := float(term.local_value.detach())):
                        facts.append(f"the term {key.name} is {value}")
                    elif term and symptoms.first_gradient:
                        module = symptoms.first_gradient
                        facts.append(f"the term {key.name} is finite, but its gradient is not, first in {module}")
            symptoms.facts += facts if part.samples else []
    lines = "".join(f"\n  {line}" for line in _summarise(gather_objects("the causes of divergence", symptoms)))
    return SafedistError(
        f"{window.scaler.skipped_in_a_row} updates in a row were skipped, up to step {window.step}, because the loss "
        f"or its gradient was non-finite (max_skipped_steps).{lines}\n"
        "Check the data, and any log, sqrt or division near zero. Try a lower learning rate, max_grad_norm or bf16."
    )


def _summarise(all_symptoms: list[_Symptoms]) -> list[str]:
    # Batch norm hands a NaN on to the other ranks, so only the earliest output tells where it arose.
    earliest = min((symptoms.first_output for symptoms in all_symptoms if symptoms.first_output), default=None)
    ranks: dict[str, set[int]] = {}
    for rank, symptoms in enumerate(all_symptoms):
        if earliest and symptoms.first_output == earliest:
            symptoms.facts.append(f"the first module with a non-finite output is {earliest[1]}")
        for fact in symptoms.facts:
            ranks.setdefault(fact, set()).add(rank)
    lines = [f"{name_ranks(holders)}: {fact}" for fact, holders in ranks.items()]
    return lines or ["Each term and its gradient were finite on a second try: look at combine, and at random draws."]


@contextmanager
def _watching(program: Program, symptoms: _Symptoms) -> Iterator[None]:
    def see_output(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        symptoms.outputs_seen += 1
        if symptoms.first_output is None and not _is_finite(output):
            symptoms.first_output = symptoms.outputs_seen, name or type(module).__name__

    def see_gradient(name: str, gradient: Tensor | None) -> None:
        if symptoms.first_gradient is None and not _is_finite(gradient):
            symptoms.first_gradient = owner_of(name)

    with ExitStack() as hooks:
        for name, module in modules_that_take_hooks(program.model):
            hooks.enter_context(module.register_forward_hook(partial(see_output, name)))
        for name, parameter in program.model.named_parameters():
            if (used := program.strategy.in_graph(parameter)).requires_grad:
                hooks.enter_context(used.register_hook(partial(see_gradient, name)))
        yield


def _is_finite(value: Any) -> bool:
    return all(tensor.to_dense().isfinite().all() for tensor in tensors_in(value))
