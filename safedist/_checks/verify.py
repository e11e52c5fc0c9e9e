"""One process records a few steps of a real `fit`, and an evaluation. N processes repeat each from its weights."""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safedist._checks.comparison import DATA, Activations, Stage, judge
from safedist._checks.drift import DriftWatch
from safedist._checks.exact_mode import float64_by_default, in_float64, widened
from safedist._checks.frozen_rng import FrozenRNG, unfrozen_marks
from safedist._data.parts import Part
from safedist._parallel.forward_pass import current_pass
from safedist._run.state import RunState
from safedist._run.stepper import Watcher
from safedist._runtime import world
from safedist._runtime.activity import now
from safedist._runtime.communication import any_rank, on_rank
from safedist._runtime.randomness import shared_stream
from safedist._step.rehearsal import uncompiled
from safedist._step.window import Window
from safedist._wording import printable
from safedist.errors import SafedistError

Program = Callable[[Callable[[Any], None]], object]
"""Runs a fit, and hands the function its trainer first."""


class Verdict(NamedTuple):
    same: bool
    text: str


class Done(BaseException):
    """Ends the fit."""


def record(program: Program, folder: Path, steps: int) -> None:
    stages: list[bool] = []

    def save(state: RunState, stage: Stage) -> None:
        stage.state_after = {"model": state.model.state_dict()} | {n: p.state_dict() for n, p in _shared(state).items()}
        torch.save(stage, folder / f"stage-{len(stages)}.pt")
        stages.append(bool(stage.tables.get("gradients")))

    folder.mkdir(parents=True, exist_ok=True)
    _watch_fit(program, steps, save)
    if not any(stages):
        raise SafedistError("no step of one process gave a finite gradient, so there is nothing to compare. Run check.")


def compare(program: Program, folder: Path, steps: int) -> Verdict:
    lines: list[str] = []
    verdicts: list[bool] = []

    def compare_stage(state: RunState, stage: Stage) -> None:
        # The file is the one that `record` has just written, in a private folder.
        expected = torch.load(folder / f"stage-{len(verdicts)}.pt", map_location="cpu", weights_only=False, mmap=True)
        same, text = on_rank("the verdict", partial(judge, state.model, expected, stage))
        lines.extend([f"{stage.name}: {text}"] * bool(stage.tables))
        try:
            if same:
                DriftWatch(state, set()).compare()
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
    heading = f"One process against {size}, in float64, each step from shared weights. Random draws are held steady."
    lines += [f"Verified: {size} processes give the result of one."] * all(verdicts)
    return Verdict(all(verdicts), printable("\n".join([heading, *lines])))


def _shared(state: RunState) -> dict[str, Any]:
    return {name: part for name, part in state.parts().items() if name in ("ema", "tracked", "own")} | {
        "optimizers": state.optimizers
    }


def _watch_fit(program: Program, steps: int, on_stage: Callable[[RunState, Stage], None]) -> None:
    with suppress(Done), uncompiled():
        program(lambda trainer: trainer._watch(partial(_Recorder, trainer, steps, on_stage)))


class _Recorder(Watcher):
    """Hands `on_stage` the start, each step, and the evaluation."""

    keeps_the_run = False

    def __init__(self, trainer: Any, steps: int, on_stage: Callable[[RunState, Stage], None], state: RunState) -> None:
        self._trainer, self._steps, self._on_stage, self._state = trainer, steps, partial(on_stage, state), state
        self._activations, self._stage = Activations(state.model), Stage("the start")
        config, never = state.config, sys.maxsize
        ends: Any = {name: max(end, steps) for name in ("max_steps", "max_epochs") if (end := getattr(config, name))}
        state.config = state.program.config = replace(
            config,
            precision="fp32",
            compile=False,
            split_check="off",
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
            with float64_by_default(), self._steady():
                yield [part._replace(batch=widened(part.batch)) for part in parts]
            tensors = self._state.model.state_dict().items()
            stage.tables["weights"] = {name: value.clone() for name, value in tensors if isinstance(value, Tensor)}
        if progress.step < self._steps and not progress.stop_requested:
            return
        if self._trainer.val_loader is not None:
            with self._recording("evaluation") as stage:
                stage.tables["metrics"] = _as_tensors(self._trainer.evaluate())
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
    def _steady(self) -> Iterator[None]:
        with shared_stream(self._state.device, "verify", now.step), FrozenRNG() as steady:
            before = unfrozen_marks()
            yield
            has_drawn = unfrozen_marks() != before
        self._stage.drew_at_random |= steady.has_unknown_draws or has_drawn

    def wrap(self, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def run(batch: Any) -> Any:
            self._activations.add(DATA, batch := widened(batch))
            with self._steady() if current_pass().mode == "evaluation" else nullcontext():
                return in_float64(function)(batch)

        return run

    def after_update(self, window: Window, losses: dict[str, float]) -> None:
        suffix, tables = f" (optimizer {window.optimizer})" if window.optimizer else "", self._stage.tables
        tables.setdefault("loss terms", {}).update(_as_tensors({term + suffix: loss for term, loss in losses.items()}))
        held = set(map(id, self._state.optimizers.tensors(window.optimizer)))
        # From the loss backwards, so that the first to differ is the nearest to the cause.
        tables.setdefault("gradients", {}).update(
            (key, parameter.grad.to_dense().clone())
            for key, parameter in reversed(list(self._state.model.named_parameters()))
            if id(parameter) in held and parameter.grad is not None
        )


def _as_tensors(numbers: dict[str, float]) -> dict[str, Tensor]:
    return {name: torch.tensor(value, dtype=torch.float64) for name, value in numbers.items()}
