"""A pass of a check: a rehearsal with frozen RNG, which measures the terms, their gradients and the buffers."""

import random
import warnings
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from safedist._checks.alone import alone
from safedist._checks.float64 import in_float64, weights_in_float64, widened
from safedist._checks.frozen_rng import FrozenRNG, unfrozen_marks
from safedist._checks.together import failing_together
from safedist._compat import BatchNorm, Inventory, is_sharded, unseen_by_modes
from safedist._data.moving import to_device
from safedist._data.parts import Part
from safedist._parallel.backward_pass import backward
from safedist._parallel.forward_pass import current_pass, new_pass
from safedist._parallel.strategy import take_gradients
from safedist._parallel.sync_batch_norm import GlobalBatchNorm
from safedist._runtime import world
from safedist._runtime.communication import gather_objects
from safedist._runtime.randomness import derive_seed, seed_streams
from safedist._step.micro_batches import micro_batches
from safedist._step.program import Program
from safedist._step.rehearsal import rehearsal, uncompiled
from safedist._step.terms import Reading, TermKey
from safedist._step.window import Window

_PROBES = 256
OWN_BACKWARD = "backward()"
"""The name of a term that stands for the gradients which a loss has left on the parameters by itself."""


class Draws(NamedTuple):
    quantile: float
    """That of each of torch's uniform draws."""
    numpy_seed: int
    python_seed: int


# `if rand() < p` takes one branch under the first, and the other under the second. These seeds' first draws are
# 0.97 and 0.96, and 0.01 and 0.01.
HIGH_DRAWS, LOW_DRAWS = Draws(0.6, 4, 2), Draws(0.07, 9, 31)


class Trial(NamedTuple):
    """Says how a pass is run."""

    draws: tuple[Draws, ...] = (HIGH_DRAWS, LOW_DRAWS)
    """A pass takes the first. A comparison also tries the others, if the program may branch on a draw."""
    with_gradients: bool = True
    precision: str = "fp32"
    """That of a TrainerConfig, or "float64"."""
    reading: Reading = Reading(counts_all=True)
    repeats: int = 1
    """In a second round, state that the first has left shows in the terms."""
    spares_seeded_draws: bool = True
    tries_lopsided: bool = False
    """A mean over a mask is right by chance if the parts' counts are equal, and then shows in unequal parts."""


Subject = Callable[[list[Part], Callable[[Window], None]], object]
"""Runs the loss, or a whole train_step, on some parts. It hands each window to the function, in place of an update."""


class Batches(NamedTuple):
    """One way of giving samples to this rank."""

    make: Callable[[], list[Part]]
    roots: Any
    """What they are made from, and which a pass may change."""
    samples: int = 0
    """How many there are over all ranks and batches."""


@dataclass
class Pass:
    """What one rank saw. Tensors stand as a few numbers, which add up as the tensors do."""

    terms: dict[TermKey, tuple[float, float, Tensor]] = field(default_factory=dict)
    """The weighted total, the count, and the gradient, by the number of the batch and the term's full name."""
    trains: set[str] = field(default_factory=set)
    tensors: dict[str, tuple[Any, Tensor]] = field(default_factory=dict)
    """Those that the pass has changed."""
    unfrozen_draws: Any = None
    """Where the generators that cannot be frozen ended, or None if they made no draw."""
    may_branch_on_draws: bool = False
    seeds: frozenset[int] = frozenset()
    """Those that the program has set by itself."""
    collectives: set[str] = field(default_factory=set)
    mixes_samples: bool = False
    has_changed_shards: bool = False
    bytes_made: int = 0
    work: tuple[int, int] = (0, 0)
    """The operations of forward on this rank's rows, and on the whole batch."""


def on_all_ranks(window: Window, subject: Subject, batches: Batches, trial: Trial) -> list[Pass]:
    program = window.program
    # The user has chosen that difference, and it must not hide the others.
    is_local = program.config.batch_norm == "local"
    with GlobalBatchNorm(program.model).installed(window.inventory) if is_local else nullcontext():
        return _gathered(lambda: _run(window, subject, batches, trial))


def on_one_process(window: Window, subject: Subject, batches: Batches, trial: Trial) -> Pass:
    def run() -> Pass:
        with alone():
            return _run(window, subject, batches, trial)

    return _gathered(run if world.rank() == 0 else lambda: None)[0]


def _gathered(action: Callable[[], Any]) -> list[Any]:
    with warnings.catch_warnings(action="ignore"), failing_together():
        result = action()
    return gather_objects("a pass of the split check", result)


def _run(window: Window, subject: Subject, batches: Batches, trial: Trial) -> Pass:
    program, seen = window.program, Pass()
    seed = derive_seed(program.config.seed, "split check", window.step)
    frozen = FrozenRNG(trial.draws[0].quantile, own_seed=seed if trial.spares_seeded_draws else None)
    with ExitStack() as stack:
        stack.enter_context(weights_in_float64(program) if trial.precision == "float64" else nullcontext())
        traces = stack.enter_context(rehearsal(program, [batches.roots], window.loss_fn))
        stack.enter_context(new_pass(is_whole=False))
        seed_streams(seed, program.device)
        np.random.seed(trial.draws[0].numpy_seed)
        random.seed(trial.draws[0].python_seed)
        marks, parameters = unfrozen_marks(), list(program.model.parameters())
        if window.micro_batch_size.samples and program.config.batch_norm == "local":
            # Each micro-batch has statistics of its own, by the user's choice.
            for module in window.inventory.batch_norms:
                module.training = False
        if world.is_pretending() and not trial.with_gradients:
            # With no graph, several ranks' samples fit where one rank's did.
            for parameter in parameters:
                parameter.requires_grad_(False)
        with uncompiled(), traces.under(frozen):
            for _ in range(trial.repeats):
                parts = [part._replace(batch=_prepared(part.batch, program, trial)) for part in batches.make()]
                subject(parts, lambda own: _measure_window(own, parameters, trial, seen))
        seen.tensors = {name: summary_of(own) for name, own in traces.changed(tensors_of(program)).items()}
        seen.has_changed_shards = bool(traces.changed({str(n): p for n, p in enumerate(parameters) if is_sharded(p)}))
        seen.collectives, seen.bytes_made, seen.work = frozen.collectives, frozen.bytes_made, frozen.work
        if frozen.has_unknown_draws or traces.has_drawn_unseen():
            seen.unfrozen_draws = "unknown"
        elif (after := unfrozen_marks()) != marks:
            seen.unfrozen_draws = after
        seen.may_branch_on_draws = frozen.has_uniform_draws or seen.unfrozen_draws is not None
        seen.seeds = frozenset(frozen.seeds)
    return seen


def _prepared(batch: Any, program: Program, trial: Trial) -> Any:
    batch = batch if program.device.type == "cpu" else to_device(batch, program.device)
    return widened(batch) if trial.precision == "float64" else batch


def _measure_window(window: Window, parameters: list[nn.Parameter], trial: Trial, seen: Pass) -> None:
    is_exact = trial.precision == "float64"
    own = replace(
        window,
        loss_fn=in_float64(window.loss_fn) if is_exact else window.loss_fn,
        precision="fp32" if is_exact else trial.precision,
        inventory=Inventory(*window.program.modules.values()),
    )
    if world.is_pretending():
        own = replace(own, parts=[part._replace(largest=0) for part in own.parts], is_whole=False, around_pass=None)
    # Each batch of the window is measured by itself, since only the split inside a batch is in question.
    for number, batch in enumerate(own.parts):
        for part in micro_batches(replace(own, parts=[batch]), trial.reading, with_gradients=trial.with_gradients):
            _measure(own, part, str(number), parameters, trial, seen)


def _measure(window: Window, part: Part, batch: str, parameters: list[nn.Parameter], trial: Trial, seen: Pass) -> None:
    optimizers = window.program.optimizers
    held, label = set(optimizers.tensors(window.optimizer)), optimizers.label(window.optimizer)
    copies = trial.repeats * (world.size() if window.is_whole else 1)

    def note(key: TermKey, value: float, count: float, gradient: Tensor, trains: bool) -> None:
        key = TermKey(batch, f"{label}/{key.name}" if label else key.name, key.kind)
        before = seen.terms.get(key, (0.0, 0.0, 0))
        seen.terms[key] = before[0] + value, before[1] + count, before[2] + gradient
        seen.trains |= {key.name} if trains else set()

    take_gradients(parameters)
    with (
        window.strategy.watching_gradients(parameters, _probe) as take_probes,
        window.forward(part, trial.reading) as terms,
    ):
        left = take_probes()
        if trial.with_gradients and part.samples and held.intersection(compress(parameters, left)):
            note(TermKey("", OWN_BACKWARD, "sum"), 0.0, 0.0, _joined(parameters, left, window.device), trains=True)
        seen.mixes_samples |= current_pass().mixes_samples
        own = keys = {*terms, *terms.carried} if part.samples else set()
        if part.cache is None:
            keys = {key for keys in gather_objects("the split check's terms", own) for key in keys}
        for key in sorted(keys):
            term = terms.get(key) if key in own else None
            share = part.samples / part.total if key.is_by_share else 1
            total = None if term is None else term.total * (share / copies)
            carried = terms.carried[key] / copies if key in terms.carried else None
            roots, gradient = [root for root in (total, carried) if root is not None], torch.zeros(())
            if trial.with_gradients:
                backward(roots, retain_graph=True)
                gradient = _joined(parameters, take_probes(), window.device)
            if part.samples:
                # Without gradients, what a micro-batch takes from the gradient cache is constant.
                is_cached = part.cache is not None and bool(part.cache.seen)
                count = 0.0 if term is None or term.count is None else float(term.count) / copies
                value = 0.0 if total is None else float(total.detach())
                note(key, value, count, gradient, is_cached or any(root.requires_grad for root in roots))


def _stride(tensor: Tensor) -> int:
    return tensor.numel() // _PROBES | 1


def _probe(gradient: Tensor) -> Tensor | float:
    """Returns some of its elements."""
    with unseen_by_modes():
        return gradient.reshape(-1)[:: _stride(gradient)].clone() if gradient.layout == torch.strided else 0.0


def _joined(parameters: list[nn.Parameter], probes: list[list[Any]], device: torch.device) -> Tensor:
    with unseen_by_modes():
        lengths = (len(range(0, parameter.numel(), _stride(parameter))) for parameter in parameters)
        found = (sum(own, torch.zeros(length, device=device)) for own, length in zip(probes, lengths, strict=True))
        return torch.cat([values.real.to(torch.float64) for values in found]).cpu()


def tensors_of(program: Program) -> dict[str, Tensor]:
    """Buffers, and parameters too, since a loss may update one by hand. Batch norm's are safedist's own business."""
    return {
        f"{path}.{name}".lstrip("."): tensor
        for path, module in program.named_modules()
        if not isinstance(module, BatchNorm)
        for name, tensor in (*module.named_buffers(recurse=False), *module.named_parameters(recurse=False))
        if tensor.layout == torch.strided and not tensor.is_quantized and not nn.parameter.is_lazy(tensor)
        if not is_sharded(tensor)
    }


def summary_of(tensor: Tensor) -> tuple[tuple[int, ...], Tensor]:
    """Returns its shape, and three sums, of which the last notices a change of order."""
    with unseen_by_modes():
        values = tensor.detach().reshape(-1).real.double().nan_to_num(0, 0, 0)
        weights = torch.arange(len(values), dtype=torch.float64, device=values.device).sin_()
        return tuple(tensor.shape), torch.stack([values.abs().sum(), values.sum(), values @ weights]).cpu()
