"""One process records a few steps and an evaluation. N processes repeat each from its weights."""

import copy
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safedist._diagnosis.activations import DATA, Activations
from safedist._diagnosis.comparison import Stage, judge
from safedist._diagnosis.drift import refuse_drift
from safedist._diagnosis.exact_mode import ExactMode, float64_by_default, switch_dropout_off, widen
from safedist._runtime import world
from safedist._runtime.activity import now
from safedist._runtime.communication import any_rank, on_rank
from safedist._runtime.fingerprints import fingerprint
from safedist._runtime.randomness import capture_streams
from safedist._wording import printable
from safedist.errors import SafedistError


class Verdict(NamedTuple):
    same: bool
    text: str


def record(trainer: Any, folder: Path, steps: int) -> None:
    rehearsal = _Rehearsal(trainer)
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(rehearsal.shared_state(), folder / "start.pt")
    applied = False
    for index, stage in enumerate(rehearsal.stages(steps)):
        stage.state_after = rehearsal.shared_state() if index < steps else None
        applied |= bool(stage.tables.get("gradients"))
        torch.save(stage, folder / f"stage-{index}.pt")
    if not applied:
        raise SafedistError("no step of one process gave a finite gradient, so there is nothing to compare. Run check.")


def compare(trainer: Any, folder: Path, steps: int) -> Verdict:
    rehearsal = _Rehearsal(trainer)
    rehearsal.load_shared_state(_load(folder / "start.pt"))
    lines = [f"One process against {world.size()}, in float64, each step from shared weights. Dropout is switched off."]
    with closing(rehearsal.stages(steps)) as stages:
        for index, stage in enumerate(stages):
            expected = _load(folder / f"stage-{index}.pt")
            same, text = on_rank("the verdict", partial(judge, trainer.model, expected, stage))
            lines.append(f"{stage.name}: {text}")
            if not same:
                return Verdict(False, printable("\n".join(lines)))
            try:
                refuse_drift(trainer.model)
            except SafedistError as error:
                return Verdict(False, printable("\n".join([*lines, f"But {error}"])))
            if expected.state_after:
                rehearsal.load_shared_state(expected.state_after)
    lines.append(f"Verified: {world.size()} processes give the result of one.")
    return Verdict(True, printable("\n".join(lines)))


def _load(path: Path) -> Any:
    # The file is the one that `record` has just written, in a private folder.
    return torch.load(path, map_location="cpu", weights_only=False, mmap=True)


class _Rehearsal:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._state, self._stepper = trainer._machinery()
        self._activations = Activations(trainer.model)
        self._stage = Stage("")
        switch_dropout_off(trainer.model.double())
        self._state.optimizers.move_state_to_parameters()
        self._optimize = trainer.optimize
        trainer.optimize, trainer.eval_step = self._recorded_optimize, self._exactly(trainer.eval_step)

    def shared_state(self) -> dict[str, Any]:
        state = self._state
        return {"model": state.model.state_dict(), "own": state.get_own_state(), **state.optimizers.state_dict()}

    def load_shared_state(self, shared: dict[str, Any]) -> None:
        self._state.model.load_state_dict(shared["model"])
        self._state.optimizers.load_state_dict(copy.deepcopy({k: v for k, v in shared.items() if k != "model"}))
        self._state.set_own_state(copy.deepcopy(shared["own"]))

    def stages(self, steps: int) -> Generator[Stage]:
        state, progress = self._state, self._state.progress
        with closing(state.feed):
            for _ in range(steps):
                parts = state.feed.take(progress.epoch, progress.position, state.config.accumulation_steps)
                parts = [part._replace(batch=widen(part.batch)) for part in parts]
                with self._recording(f"step {progress.step + 1}") as stage, float64_by_default():
                    self._stepper.step(self._trainer.train_step, parts, is_custom=True)
                progress.count_step(len(parts), parts[-1].is_last)
                progress.settle()
                now.step = progress.step
                tensors = state.model.state_dict().items()
                stage.tables["weights"] = {name: value for name, value in tensors if isinstance(value, Tensor)}
                yield stage
        if self._trainer.val_loader is not None:
            with self._recording("evaluation") as stage:
                stage.tables["metrics"] = _as_tensors(self._trainer.evaluate())
            yield stage

    @contextmanager
    def _recording(self, name: str) -> Iterator[Stage]:
        stage = self._stage = Stage(name)
        with self._activations.watching():
            yield stage
        stage.activations = self._activations.collect()
        (stage.drew_at_random,) = any_rank("random draws", stage.drew_at_random)

    def _exactly(self, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def run(batch: Any) -> Any:
            batch, streams = widen(batch), fingerprint(capture_streams(self._state.device))
            self._activations.add(DATA, batch)
            with float64_by_default(), ExactMode():
                result = function(batch)
            self._stage.drew_at_random |= streams != fingerprint(capture_streams(self._state.device))
            return result

        return run

    def _recorded_optimize(self, loss_fn: Callable[[Any], Any], batches: Iterable[Any], **options: Any) -> bool:
        applied = self._optimize(self._exactly(loss_fn), batches, **options)
        name = options.get("optimizer")
        suffix, tables = f" (optimizer {name})" if name else "", self._stage.tables
        losses = {term + suffix: value for term, value in self._stepper.last_outcome.losses.items()}
        tables.setdefault("loss terms", {}).update(_as_tensors(losses))
        held = set(map(id, self._state.optimizers.tensors(name)))
        # From the loss backwards, so that the first to differ is the nearest to the cause.
        tables.setdefault("gradients", {}).update(
            (key, parameter.grad.to_dense().clone())
            for key, parameter in reversed(list(self._state.model.named_parameters()))
            if id(parameter) in held and parameter.grad is not None
        )
        return applied


def _as_tensors(numbers: dict[str, float]) -> dict[str, Tensor]:
    return {name: torch.tensor(value, dtype=torch.float64) for name, value in numbers.items()}
