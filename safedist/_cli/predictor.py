"""`safedist.load`: a run's model, ready to be called on pictures."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from safedist._cli.recipe.building import Builder
from safedist._cli.recipe.loading import load_run
from safedist._runtime import world
from safedist._runtime.randomness import streams_preserved
from safedist.errors import SafedistError


class Predictor:
    """Call it with a list of paths, PIL images or arrays. It gives a dict of tensors on the CPU for each."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.model: torch.nn.Module = trainer.model.eval()
        self.device: torch.device = trainer.device
        names = getattr(trainer, "class_names", None)
        self.class_names: list[str] | None = None if names is None else list(names)

    def __call__(self, inputs: Sequence[Any]) -> list[dict[str, Tensor]]:
        if not isinstance(inputs, list | tuple):
            raise SafedistError(
                f"a predictor takes a list, and was given a {type(inputs).__name__}. Call it with [picture]."
            )
        with (
            world.pretending_to_be_alone(),
            self._trainer._inferring(),
            torch.autocast(self.device.type, enabled=False),
        ):
            results = self._trainer.predict_step(list(inputs)) if inputs else []
        return [{name: value.cpu() for name, value in result.items()} for result in results]


def load(
    run: str | Path,
    *,
    checkpoint: str | Path | None = None,
    ema: bool = False,
    device: str = "auto",
    trust: bool = False,
) -> Predictor:
    """The model of a recipe's run. It needs neither the data set nor a process group.

    `checkpoint` is "best" or a path, and the default is the last weights. `device` may have a number, as in "cuda:1".
    With `trust`, the run's recipe may name any code, and not only safedist's, torch's and the working folder's.
    """
    folder = Path(run).expanduser()
    kind, _, number = str(device).partition(":")
    recipe = load_run(folder, [], trust).with_run(device=kind, compile=False, deterministic=False)
    recipe = replace(recipe, fixed=recipe.fixed | {("metrics",): None})
    # A trainer seeds the random streams and reports uncaught errors, and this program is not a job.
    hook = sys.excepthook
    try:
        with world.pretending_to_be_alone(), _on_device(kind, number), streams_preserved(world.choose_device(kind)):
            trainer = Builder(recipe).trainer(lazy_data=True)
            if not callable(getattr(trainer, "predict_step", None)):
                raise SafedistError(
                    f"{type(trainer).__name__} has no method predict_step. Add one that takes a list of inputs, and "
                    "returns a dict of tensors for each."
                )
            trainer._load_run(folder, checkpoint and str(checkpoint), ema)
    finally:
        sys.excepthook = hook
    return Predictor(trainer)


def _on_device(kind: str, number: str) -> AbstractContextManager[Any]:
    if not number or world.choose_device(kind).type == "cpu":
        return nullcontext()
    if number not in map(str, range(count := torch.accelerator.device_count())):
        raise SafedistError(f"there is no device {kind}:{number}. This machine's are numbered from 0 to {count - 1}.")
    return torch.accelerator.device_index(int(number))
