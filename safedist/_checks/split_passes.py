"""The two passes of the split check: a batch as the ranks share it, and the same samples on one process."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from safedist._checks.exact_mode import in_float64, widened
from safedist._checks.frozen_rng import FrozenRNG, unfrozen_marks
from safedist._compat import BatchNorm, Inventory, is_sharded, unseen_by_modes
from safedist._data.parts import Part, count_samples, tensors_in
from safedist._parallel.backward_pass import backward
from safedist._parallel.forward_pass import current_pass
from safedist._parallel.strategy import take_gradients
from safedist._parallel.sync_batch_norm import GlobalBatchNorm
from safedist._run.state import RunState
from safedist._runtime import world
from safedist._runtime.activity import now
from safedist._runtime.communication import AbandonedError, gather_objects, giving_up_together
from safedist._runtime.randomness import derive_seed, seed_streams
from safedist._step.micro_batches import pieces
from safedist._step.rehearsal import rehearsal, uncompiled
from safedist._step.terms import Reading, TermKey
from safedist._step.window import Window

_PROBES = 256
OWN_BACKWARD = TermKey("", "backward()", "sum")
"""Stands for the gradients that a loss has left on the parameters by itself."""
_MOST_BYTES_FOR_GRADIENTS = 2**29


class CannotTellError(Exception):
    """Raised on every rank, with the reason."""


class Cut(NamedTuple):
    """One way of giving samples to this rank."""

    make: Callable[[], Any]
    samples: int
    total: int
    largest: int
    """As in a `Part`. With zero, the samples go through the loss at once."""


class Trial(NamedTuple):
    precision: str
    """That of a TrainerConfig, or "float64"."""
    with_gradients: bool
    quantile: float
    reading: Reading


@dataclass
class Pass:
    """What one rank saw. Tensors stand as a few numbers, which add up as the tensors do."""

    terms: dict[TermKey, tuple[float, float, Tensor]] = field(default_factory=dict)
    """The weighted total, the count, and the gradient."""
    trains: set[str] = field(default_factory=set)
    tensors: dict[str, tuple[Any, Tensor]] = field(default_factory=dict)
    """Those that the pass has changed."""
    data: tuple[float, float] = (0, 0)
    has_other_rows: bool = False
    draws: Any = None
    """Where the generators that cannot be held steady ended, or None if they made no draw."""
    collectives: set[str] = field(default_factory=set)
    mixes_samples: bool = False
    has_local_batch_norm: bool = False
    has_changed_rows: bool = False
    """Of a sharded weight."""
    bytes_made: int = 0


def both_passes(
    state: RunState, window: Window, split: Cut, whole: Cut, roots: Any, trial: Trial
) -> tuple[list[Pass], list[Pass]]:
    """Each rank's part of the split pass, and of the whole one."""
    is_local = state.config.batch_norm == "local"
    # The user has chosen that difference, and it must not hide the others.
    with GlobalBatchNorm(state.model).installed(window.inventory) if is_local else nullcontext():
        parts = _on_all_ranks(lambda: _run(state, window, split, roots, trial))
    collectives = set().union(*(part.collectives for part in parts))
    fits = (
        not state.micro_batch_size.samples and sum(part.bytes_made for part in parts[:3]) <= _MOST_BYTES_FOR_GRADIENTS
    )
    trial = trial._replace(with_gradients=trial.with_gradients and fits)
    if collectives - {"allreduce_", "barrier"} or (collectives and any(part.mixes_samples for part in parts)):
        raise CannotTellError("the loss uses collectives of torch.distributed, which one process cannot repeat")
    if any(part.has_changed_rows for part in parts):
        raise CannotTellError("the loss changes sharded weights, which one rank cannot do alone")
    if collectives:
        # With the whole batch on every rank, a mean that the program takes over the ranks is that of one process.
        everywhere = whole._replace(total=whole.total * world.size())
        return parts, _on_all_ranks(lambda: _run(state, window, everywhere, roots, trial))

    def on_first_rank() -> Pass | None:
        if world.rank() != 0:
            return None
        with world.pretending_to_be_alone():
            return _run(state, window, whole, roots, trial)

    return parts, _on_all_ranks(on_first_rank)[:1]


def _on_all_ranks(action: Callable[[], Any]) -> list[Any]:
    result = problem = None
    try:
        with warnings.catch_warnings(action="ignore"), giving_up_together():
            result = action()
    except AbandonedError:
        problem = ""
    except Exception as error:
        problem = f"a trial pass raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"
    results, problems = zip(*gather_objects("a pass of the split check", (result, problem)), strict=True)
    if any(problem is not None for problem in problems):
        raise CannotTellError(next(filter(None, problems), "the ranks took different collectives"))
    return list(results)


def _run(state: RunState, window: Window, cut: Cut, roots: Any, trial: Trial) -> Pass:
    seen, steady, is_exact = Pass(), FrozenRNG(trial.quantile), trial.precision == "float64"
    with ExitStack() as stack:
        stack.enter_context(_in_float64(state) if is_exact else nullcontext())
        traces = stack.enter_context(rehearsal(state.program, [roots], window.loss_fn))
        seed_streams(derive_seed(state.config.seed, "split check", now.step), state.device)
        marks = unfrozen_marks()
        parameters = list(state.model.parameters())
        with uncompiled(), traces.under(steady):
            batch = state.feed.to_device(cut.make())
            seen.has_other_rows = count_samples(batch) != max(cut.samples, 1)
            if cut.samples:
                data = [tensor.detach().to_dense().real.double().nan_to_num(0, 0, 0) for tensor in tensors_in(batch)]
                seen.data = sum(map(torch.numel, data)), sum(float(values.abs().sum()) for values in data)
            if world.is_pretending() and not trial.with_gradients:
                # With no graph, several ranks' samples fit where one rank's did.
                for parameter in parameters:
                    parameter.requires_grad_(False)
            loss_fn = in_float64(window.loss_fn) if is_exact else window.loss_fn
            part = Part(widened(batch) if is_exact else batch, cut.samples, cut.total, largest=cut.largest)
            precision = "fp32" if is_exact else trial.precision
            own = replace(
                window,
                loss_fn=loss_fn,
                parts=[part],
                precision=precision,
                inventory=Inventory(*state.program.modules.values()),
            )
            for piece in pieces(own, trial.reading, with_gradients=trial.with_gradients):
                _measure(state, own, piece, parameters, trial, seen)
        seen.tensors = {name: summary_of(own) for name, own in traces.changed(tensors_of(state)).items()}
        seen.has_changed_rows = bool(traces.changed({str(n): p for n, p in enumerate(parameters) if is_sharded(p)}))
        seen.collectives, seen.bytes_made = steady.collectives, steady.bytes_made
        seen.has_local_batch_norm = steady.has_local_batch_norm
        if steady.has_unknown_draws or traces.has_drawn_unseen():
            seen.draws = "unknown"
        elif (after := unfrozen_marks()) != marks:
            seen.draws = after
    return seen


def _measure(
    state: RunState, window: Window, piece: Part, parameters: list[nn.Parameter], trial: Trial, seen: Pass
) -> None:
    held = set(state.optimizers.tensors(window.optimizer))
    take_gradients(parameters)
    with (
        state.strategy.watching_gradients(parameters, _probe) as take_probes,
        window.forward(piece, trial.reading) as terms,
    ):
        left = take_probes()
        if trial.with_gradients and piece.samples and held.intersection(compress(parameters, left)):
            seen.trains.add(OWN_BACKWARD.name)
            earlier = seen.terms.get(OWN_BACKWARD, (0.0, 0.0, 0))[2]
            seen.terms[OWN_BACKWARD] = 0.0, 0.0, earlier + _joined(parameters, left, window.device)
        seen.mixes_samples |= current_pass().mixes_samples
        own = keys = {*terms, *terms.carried} if piece.samples else set()
        if piece.relay is None:
            keys = {key for keys in gather_objects("the split check's terms", own) for key in keys}
        for key in sorted(keys):
            term = terms.get(key) if key in own else None
            share = piece.samples / piece.total if key.is_by_share else 1
            total = None if term is None else term.total * share
            roots = [root for root in (total, terms.carried.get(key)) if root is not None]
            gradient = torch.zeros(())
            if trial.with_gradients:
                backward(roots, retain_graph=True)
                gradient = _joined(parameters, take_probes(), window.device)
            if piece.samples:
                # Without gradients, a piece's results are constants.
                is_relayed = piece.relay is not None and bool(piece.relay.seen)
                seen.trains |= {key.name} if is_relayed or any(root.requires_grad for root in roots) else set()
                count = 0.0 if term is None or term.count is None else float(term.count)
                before = seen.terms.get(key, (0.0, 0.0, 0))
                value = 0.0 if total is None else float(total.detach())
                seen.terms[key] = before[0] + value, before[1] + count, before[2] + gradient


def _stride(tensor: Tensor) -> int:
    return tensor.numel() // _PROBES | 1


def _probe(gradient: Tensor) -> Tensor | float:
    """Some of its elements."""
    with unseen_by_modes():
        return gradient.reshape(-1)[:: _stride(gradient)].clone() if gradient.layout == torch.strided else 0.0


def _joined(parameters: list[nn.Parameter], probes: list[list[Any]], device: torch.device) -> Tensor:
    with unseen_by_modes():
        lengths = (len(range(0, parameter.numel(), _stride(parameter))) for parameter in parameters)
        found = (sum(own, torch.zeros(length, device=device)) for own, length in zip(probes, lengths, strict=True))
        return torch.cat([values.real.to(torch.float64) for values in found]).cpu()


def tensors_of(state: RunState) -> dict[str, Tensor]:
    """Buffers, and parameters too, since a loss may update one by hand. Batch norm's are safedist's own business."""
    return {
        f"{path}.{name}".lstrip("."): tensor
        for path, module in state.program.named_modules()
        if not isinstance(module, BatchNorm)
        for name, tensor in (*module.named_buffers(recurse=False), *module.named_parameters(recurse=False))
        if tensor.layout == torch.strided and not tensor.is_quantized and not nn.parameter.is_lazy(tensor)
        if not is_sharded(tensor)
    }


def summary_of(tensor: Tensor) -> tuple[tuple[int, ...], Tensor]:
    """Its shape, and three sums, of which the last notices a change of order."""
    with unseen_by_modes():
        values = tensor.detach().reshape(-1).real.double().nan_to_num(0, 0, 0)
        weights = torch.arange(len(values), dtype=torch.float64, device=values.device).sin_()
        return tuple(tensor.shape), torch.stack([values.abs().sum(), values.sum(), values @ weights]).cpu()


@contextmanager
def _in_float64(state: RunState) -> Iterator[None]:
    """On copies. A cast would replace the accumulators of the user's parameters."""
    slots = [
        (module, name, tensor)
        for _, module in state.program.named_modules()
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        if tensor.is_floating_point() and tensor.dtype != torch.float64 and not is_sharded(tensor)
    ]
    copies: dict[Tensor, Tensor] = {}
    try:
        for module, name, tensor in slots:
            if tensor not in copies:
                wide = tensor.detach().double()
                copies[tensor] = nn.Parameter(wide, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else wide
            setattr(module, name, copies[tensor])
        with state.strategy.gathering_in_float64():
            yield
    finally:
        for module, name, tensor in slots:
            setattr(module, name, tensor)
