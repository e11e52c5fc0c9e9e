"""Experiment trackers, through accelerate's classes."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from accelerate import PartialState
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers
from accelerate.utils import LoggerType, patch_environment
from PIL import Image

from safedist._runtime import notices
from safedist._runtime.randomness import streams_preserved
from safedist._wording import printable, suggestion
from safedist.config import TrainerConfig
from safedist.errors import SafedistError

_WORLD_SIZES = ("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")


def check_installed(names: Sequence[str]) -> None:
    missing = set(map(str, LoggerType)) - set(map(str, get_available_trackers()))
    for name in names:
        if name not in LOGGER_TYPE_TO_CLASS:
            raise SafedistError(f"there is no tracker named {name!r}. {suggestion(name, LOGGER_TYPE_TO_CLASS)}")
        if name in missing:
            raise SafedistError(f"the tracker {name} is not installed. Run pip install {name}, or take it out.")


@contextmanager
def _lone_process_state() -> Iterator[None]:
    """The trackers ask accelerate's singleton for the main process. Left to itself, it would make a process group."""
    if PartialState._shared_state:
        yield
        return
    with patch_environment(LOCAL_RANK=-1, **dict.fromkeys(_WORLD_SIZES, 1)):
        PartialState(cpu=True)
    try:
        yield
    finally:
        PartialState._reset_state()


class Trackers:
    """A tracker that cannot start is an error. One that fails later is dropped, since the training matters more."""

    def __init__(self) -> None:
        self._running: dict[str, Any] = {}

    def start(self, config: TrainerConfig, folder: Path, step: int) -> None:
        for name in dict.fromkeys(config.trackers):
            kind: Any = LOGGER_TYPE_TO_CLASS[name]
            with _lone_process_state(), streams_preserved():
                try:
                    if name == "tensorboard":
                        # Its hyperparameters would show as a second run. The purge hides steps that a resume repeats.
                        tracker = kind(name, folder, purge_step=step + 1)
                        tracker.start()
                    else:
                        tracker = kind(folder.resolve().name, *[folder] * kind.requires_logging_directory)
                        tracker.start()
                        tracker.store_init_configuration(_settings(config))
                except Exception as error:
                    raise SafedistError(f"the tracker {name} could not start: {error}") from error
            self._running[name] = tracker

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._call("log", dict(values), step=step)

    def log_pictures(self, step: int, pngs: Mapping[str, bytes]) -> None:
        """The other trackers each want pictures in a form of their own."""
        if "tensorboard" in self._running:
            batches = {printable(name): np.asarray(Image.open(io.BytesIO(png)))[None] for name, png in pngs.items()}
            self._call("log_images", batches, step=step, dataformats="NHWC", only="tensorboard")

    def finish(self) -> None:
        self._call("finish")
        self._running.clear()

    def _call(self, method: str, *args: Any, only: str | None = None, **kwargs: Any) -> None:
        for name, tracker in list(self._running.items()):
            if only not in (None, name):
                continue
            with _lone_process_state(), streams_preserved():
                try:
                    getattr(tracker, method)(*args, **kwargs)
                except Exception as error:
                    del self._running[name]
                    notices.warn(f"the tracker {name} failed, and the run goes on without it: {error}")


def _settings(config: TrainerConfig) -> dict[str, Any]:
    return {name: value if isinstance(value, int | float) else str(value) for name, value in asdict(config).items()}
