"""Which ranks call a trainer's `predict`, and how its files stay the same on any number of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from safedist._runtime import notices, world
from safedist._runtime.drafts import make_out_folder

_SHARED = "predict_on_all_ranks"


def predict_alone(trainer: Any, inputs: list[Path], out: Path) -> None:
    """The other ranks may have gone, so a `predict` that calls `collect` must not wait for them."""
    make_out_folder(out)
    with world.pretending_to_be_alone(), trainer._inferring():
        trainer.predict(inputs, out)


def predict(trainer: Any, inputs: list[Path], out: Path) -> None:
    with trainer._running():
        if _shares_its_work(trainer):
            make_out_folder(out)
            with _one_thread(), trainer._inferring():
                getattr(trainer, _SHARED)(inputs, out)
        elif world.rank() == 0:
            if world.size() > 1:
                kind = type(trainer).__name__
                notices.say(f"One process predicts. To share the work, give {kind} a {_SHARED} method.")
            predict_alone(trainer, inputs, out)


def _shares_its_work(trainer: Any) -> bool:
    """Not where a subclass has replaced `predict` alone: the inherited method would pass it by."""
    owners = (vars(owner) for owner in (trainer, *type(trainer).__mro__))
    return _SHARED in next(names for names in owners if "predict" in names or _SHARED in names)


@contextmanager
def _one_thread() -> Iterator[None]:
    """Threads divide a sum between them, so its rounding follows their number."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
