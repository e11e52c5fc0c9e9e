"""One process records a few steps of a real `fit`, and an evaluation. N processes repeat each from its weights."""

import copy
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from safedist._checks.activations import DATA, Activations, Summaries, locate
from safedist._checks.comparison import Measured, Measurements, Quantity, Tolerance, differences, size_of
from safedist._checks.drift import DriftWatch
from safedist._checks.float64 import float64_by_default, in_float64, widened
from safedist._checks.frozen_rng import FrozenRNG, unfrozen_marks
from safedist._checks.steps import Watcher
from safedist._data.parts import Part
from safedist._parallel.forward_pass import current_pass
from safedist._runtime import world
from safedist._runtime.communication import any_rank, on_rank
from safedist._runtime.randomness import shared_stream
from safedist._step.rehearsal import uncompiled
from safedist._step.window import Window
from safedist._wording import counted, printable
from safedist.errors import SafedistError

Fit = Callable[[Callable[[Any], None]], object]
"""Runs a fit, and hands the function its trainer first."""


_TOLERANCE = Tolerance(1e-9, 1e-9, 0.0)
# Metrics often keep float32 states.
_METRIC_TOLERANCE = Tolerance(1e-6, 1e-6, 0.0)
_WORDS = {
    "term": (
        "the loss term",
        "A scalar term must be a mean over this rank's samples. Return a sum, or a mean over some tokens, pixels or "
        "boxes, as Mean(total, count). Use all_gather or all_sum where samples meet.",
    ),
    "gradient": (
        "the gradient of",
        "The losses agree, so the cause is a hook, a custom backward, or a collective that passes no gradient.",
    ),
    "weight": ("the value of", "It is changed outside the optimizer. Update it from safedist.all_sum or all_gather."),
    "metric": ("the metric", "Its updates depend on how batches are split. Update it with each sample's values."),
}


class Run(Protocol):
    """What `verify` needs of a trainer's run."""

    config: Any
    program: Any
    model: nn.Module
    device: torch.device
    optimizers: Any
    progress: Any
    average: Any

    def parts(self) -> dict[str, Any]: ...


@dataclass
class Stage:
    """One step, or the evaluation."""

    name: str
    activations: Summaries = field(default_factory=dict)
    measurements: Measurements = field(default_factory=dict)
    drew_at_random: bool = False
    state_after: dict[str, Any] | None = None


class Verdict(NamedTuple):
    same: bool
    text: str


class Done(BaseException):
    """Ends the fit."""


def record(program: Fit, folder: Path, steps: int) -> None:
    stages: list[bool] = []

    def save(state: Run, stage: Stage) -> None:
        stage.state_after = {"model": state.model.state_dict()} | {n: p.state_dict() for n, p in _shared(state).items()}
        torch.save(stage, folder / f"stage-{len(stages)}.pt")
        stages.append(any(key.kind == "gradient" for key in stage.measurements))

    folder.mkdir(parents=True, exist_ok=True)
    _watch_fit(program, steps, save)
    if not any(stages):
        raise SafedistError("no step of one process gave a finite gradient, so there is nothing to compare. Run check.")


def compare(program: Fit, folder: Path, steps: int) -> Verdict:
    lines: list[str] = []
    verdicts: list[bool] = []

    def compare_stage(state: Run, stage: Stage) -> None:
        # The file is the one that `record` has just written, in a private folder.
        expected = torch.load(folder / f"stage-{len(verdicts)}.pt", map_location="cpu", weights_only=False, mmap=True)
        same, text = on_rank("the verdict", partial(_judge, state.model, expected, stage))
        lines.extend([f"{stage.name}: {text}"] * bool(stage.measurements))
        try:
            if same:
                DriftWatch(state.program, set()).compare()
        except SafedistError as error:
            same = False
            lines.append(f"But {error}")
        verdicts.append(same)
        if not same:
            raise Done
        state.model.load_state_dict(expected.state_after["model"])
        for name, part in _shared(state).items():
            part.load_state_dict(copy.deepcopy(expected.state_after[name]))

    _watch_fit(program, steps, compare_stage)
    if len(verdicts) < 2:
        raise SafedistError("fit ended before its first step, so there is nothing to compare.")
    # Only the program's trainer joins the ranks, so their number is not known before it has run.
    size = world.size()
    heading = f"One process against {size}, in float64, each step from shared weights. Random draws are frozen."
    lines += [f"Verified: {size} processes give the result of one."] * all(verdicts)
    return Verdict(all(verdicts), printable("\n".join([heading, *lines])))


def _shared(state: Run) -> dict[str, Any]:
    return {name: part for name, part in state.parts().items() if name in ("ema", "tracked", "own")} | {
        "optimizers": state.optimizers
    }


def _watch_fit(program: Fit, steps: int, on_stage: Callable[[Run, Stage], None]) -> None:
    with suppress(Done), uncompiled():
        program(lambda trainer: trainer._watch(partial(_Recorder, trainer, steps, on_stage)))


class _Recorder(Watcher):
    """Hands `on_stage` the start, each step, and the evaluation."""

    keeps_the_run = False

    def __init__(self, trainer: Any, steps: int, on_stage: Callable[[Run, Stage], None], state: Run) -> None:
        self._trainer, self._steps, self._on_stage, self._state = trainer, steps, partial(on_stage, state), state
        self._activations, self._stage = Activations(state.model), Stage("the start")
        config, never = state.config, sys.maxsize
        ends: Any = {name: max(end, steps) for name in ("max_steps", "max_epochs") if (end := getattr(config, name))}
        state.config = state.program.config = replace(
            config,
            precision="fp32",
            compile=False,
            # A cure is a part of what is verified. Any other finding would only cut the comparison short.
            split_check="cure" if config.split_check == "cure" else "off",
            max_time=None,
            eval_every=never,
            checkpoint_every=never,
            **ends,
        )
        for module in (*state.program.modules.values(), *([state.average.model] if state.average else [])):
            module.double()
        state.optimizers.move_state_to_parameters()
        self._on_stage(self._stage)

    @contextmanager
    def around_step(self, parts: list[Part]) -> Iterator[list[Part]]:
        progress = self._state.progress
        with self._recording(f"step {progress.step + 1}") as stage:
            with float64_by_default(), self._frozen():
                yield [part._replace(batch=widened(part.batch)) for part in parts]
            tensors = self._state.model.state_dict().items()
            stage.measurements |= _measured("weight", {n: own.clone() for n, own in tensors if isinstance(own, Tensor)})
        if progress.step < self._steps and not progress.stop_requested:
            return
        if self._trainer.val_loader is not None:
            with self._recording("evaluation") as stage:
                stage.measurements |= _measured("metric", self._trainer.evaluate())
        raise Done

    @contextmanager
    def _recording(self, name: str) -> Iterator[Stage]:
        stage = self._stage = Stage(name)
        with self._activations.watching():
            yield stage
        stage.activations = self._activations.collect()
        (stage.drew_at_random,) = any_rank("random draws", stage.drew_at_random)
        self._on_stage(stage)

    @contextmanager
    def _frozen(self) -> Iterator[None]:
        with shared_stream(self._state.device, "verify", self._state.progress.step), FrozenRNG() as frozen:
            before = unfrozen_marks()
            yield
            has_drawn = unfrozen_marks() != before
        self._stage.drew_at_random |= frozen.has_unknown_draws or has_drawn

    def wrap(self, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def run(batch: Any) -> Any:
            self._activations.add(DATA, batch := widened(batch))
            with self._frozen() if current_pass().mode == "evaluation" else nullcontext():
                return in_float64(function)(batch)

        return run

    def after_update(self, window: Window, losses: dict[str, float]) -> None:
        suffix = f" (optimizer {window.optimizer})" if window.optimizer else ""
        held = set(map(id, self._state.optimizers.tensors(window.optimizer)))
        # From the loss backwards, so that the first to differ is the nearest to the cause.
        gradients = {
            name: parameter.grad.clone().to_dense()
            for name, parameter in reversed(list(self._state.model.named_parameters()))
            if id(parameter) in held and parameter.grad is not None
        }
        self._stage.measurements |= _measured("term", {term + suffix: loss for term, loss in losses.items()})
        # A gradient that is zero by rights holds only the rounding errors of the large ones.
        self._stage.measurements |= _measured("gradient", gradients, max(map(size_of, gradients.values()), default=1.0))


def _measured(kind: Any, values: dict[str, Any], scale: float = 1.0) -> Measurements:
    return {
        Quantity(kind, name): Measured(
            own if isinstance(own, Tensor) else torch.tensor(own, dtype=torch.float64), scale
        )
        for name, own in values.items()
    }


def _judge(model: nn.Module, one: Stage, many: Stage) -> tuple[bool, str]:
    """Names the first thing that differs."""
    has_metrics = any(key.kind == "metric" for key in one.measurements)
    expected, actual = one.measurements, _without_noise(many.measurements, one.measurements)
    found = list(differences(expected, actual, _METRIC_TOLERANCE if has_metrics else _TOLERANCE))
    if first := next((difference for difference in found if difference.counts), None):
        what, cure = _WORDS[first.quantity.kind]
        symptom = f"{what} {first.quantity.name}: {_show(first.one)} on one process, {_show(first.many)} on "
        symptom += f"{world.size()} (relative difference {first.relative:.1e})."
        if many.drew_at_random and first.quantity.kind == "term":
            cure = f"The loss draws random numbers, which differ between ranks and cannot be compared. Or: {cure}"
        place = locate(model, one.activations, many.activations, many.drew_at_random)
        account = f"{place}\nIt shows in {symptom}" if place else f"{symptom}\n{cure}"
        return False, f"DIFFERENT. The first thing that differs is {account}"
    sizes = ", ".join(counted(number, kind) for kind, number in Counter(key.kind for key in expected).items())
    outputs = counted(sum(kind == "output" for kind, _ in one.activations), "module")
    worst = max((difference.relative for difference in found), default=0.0)
    return True, f"same ({sizes}; {outputs} watched), largest relative difference {worst:.1e}"


def _without_noise(actual: Measurements, expected: Measurements) -> Measurements:
    """Adam and its like blow a gradient that is mere rounding up to a whole step, so there the gradient decides."""
    result = dict(actual)
    for key, (gradient, _) in expected.items():
        weight = Quantity("weight", key.name)
        if key.kind == "gradient" and weight in actual and actual[weight].value.shape == gradient.shape:
            is_noise = (gradient.abs() < 1e-6) & (gradient != 0) | (size_of(gradient) == 0)
            result[weight] = actual[weight]._replace(
                value=expected[weight].value.where(is_noise, actual[weight].value.cpu())
            )
    return result


def _show(tensor: Tensor | None) -> str:
    if tensor is None:
        return "absent"
    return f"{tensor.item():.10g}" if tensor.numel() == 1 else f"norm {size_of(tensor):.10g}"
