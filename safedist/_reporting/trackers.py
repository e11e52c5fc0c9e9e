"""Experiment trackers, through accelerate's classes. Only a run that has some imports accelerate."""

import io
import json
import os
import sys
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from operator import attrgetter, methodcaller
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from safedist._reporting.describing import as_setting
from safedist._reporting.run_files import RunInfo
from safedist._runtime import notices
from safedist._runtime.randomness import streams_preserved
from safedist._wording import printable, suggestion
from safedist.config import TrainerConfig
from safedist.errors import SafedistError

_WORLD_SIZES = ("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
_PROJECT_VARIABLES = {"wandb": "WANDB_PROJECT", "comet_ml": "COMET_PROJECT_NAME", "clearml": "CLEARML_PROJECT"}
# How a library gives the run that the program has opened itself, and where accelerate's class keeps it.
_OPEN_RUNS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "wandb": (attrgetter("run"), "run"),
    "mlflow": (methodcaller("active_run"), "active_run"),
    "comet_ml": (methodcaller("get_running_experiment"), "writer"),
}
_IDS = {"wandb": "run.id", "mlflow": "active_run.info.run_id", "aim": "writer.hash", "clearml": "task.id"}


def check_installed(names: Iterable[str]) -> None:
    for name in names:
        from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers
        from accelerate.utils import LoggerType

        if name not in LOGGER_TYPE_TO_CLASS:
            raise SafedistError(f"there is no tracker named {name!r}. {suggestion(name, LOGGER_TYPE_TO_CLASS)}")
        if name in set(map(str, LoggerType)) - set(map(str, get_available_trackers())):
            raise SafedistError(f"the tracker {name} is not installed. Run pip install {name}, or take it out.")


@contextmanager
def _lone_process_state() -> Iterator[None]:
    """The trackers ask accelerate's singleton for the main process. Left to itself, it would make a process group."""
    from accelerate import PartialState
    from accelerate.utils import patch_environment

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
        self._borrowed: set[str] = set()
        """Those that the program has opened, and will close."""

    def start(self, config: TrainerConfig, info: RunInfo, step: int) -> None:
        """Notes in `info` the id by which a resume finds each tracker's run again."""
        wanted = config.trackers if isinstance(config.trackers, Mapping) else {name: {} for name in config.trackers}
        for name, options in wanted.items():
            with _lone_process_state(), streams_preserved():
                try:
                    self._running[name] = self._open(name, dict(options), Path(config.output_dir or ""), info, step)
                except Exception as error:
                    raise SafedistError(f"the tracker {name} could not start: {error}") from error

    def _open(self, name: str, options: dict[str, Any], folder: Path, info: RunInfo, step: int) -> Any:
        from accelerate.tracking import LOGGER_TYPE_TO_CLASS

        settings, known_id = info.settings | as_setting(options.pop("config", {})), info.tracker_ids.get(name)
        first, defaults = _arguments(name, options, folder, known_id, step)
        kind: Any = LOGGER_TYPE_TO_CLASS[name]
        tracker = kind(
            first, **({"logging_dir": folder} if kind.requires_logging_directory else {}) | defaults | options
        )
        find_run, attribute = _OPEN_RUNS.get(name, (None, ""))
        if find_run and name in sys.modules and (run := find_run(sys.modules[name])):
            setattr(tracker, attribute, run)
            self._borrowed.add(name)
        else:
            tracker.start()
            info.tracker_ids[name] = (
                attrgetter(_IDS[name])(tracker) if name in _IDS else defaults.get("experiment_key", "")
            )
        if "live" in options:
            self._borrowed.add(name)
        if name == "tensorboard":
            _write_hyperparameters(tracker.writer, settings, info.monitor)
        # MLflow refuses another value for a setting, such as a later end.
        elif not (name == "mlflow" and step):
            tracker.store_init_configuration(settings)
        return tracker

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._call(self._running, "log", dict(values), step=step)

    def log_texts(self, step: int, texts: Mapping[str, str]) -> None:
        """The other trackers take only numbers."""
        self._call(["tensorboard", "wandb"], "log", dict(texts), step=step)

    def log_pictures(self, step: int, pngs: Mapping[str, bytes]) -> None:
        """The other trackers each want pictures in a form of their own."""
        if "tensorboard" in self._running:
            batches = {printable(name): np.asarray(Image.open(io.BytesIO(png)))[None] for name, png in pngs.items()}
            self._call(["tensorboard"], "log_images", batches, step=step, dataformats="NHWC")

    def finish(self) -> None:
        self._call(self._running.keys() - self._borrowed, "finish")
        self._running.clear()

    def _call(self, names: Collection[str], method: str, *args: Any, **kwargs: Any) -> None:
        for name in [name for name in names if name in self._running]:
            with _lone_process_state(), streams_preserved():
                try:
                    getattr(self._running[name], method)(*args, **kwargs)
                except Exception as error:
                    del self._running[name]
                    notices.warn(f"the tracker {name} failed, and the run goes on without it: {error}")


def _arguments(
    name: str, options: dict[str, Any], folder: Path, known_id: str | None, step: int
) -> tuple[str, dict[str, Any]]:
    """The project, the run's name and its id, as this tracker takes them. The first two are taken out of `options`."""
    given = [options.pop(key, None) for key in ("project", "name")]
    project = str(given[0] or os.environ.get(_PROJECT_VARIABLES.get(name, "")) or "safedist")
    run = str(given[1] or folder.resolve().name)
    own_id = known_id or uuid.uuid4().hex
    wandb = {"name": given[1] or os.environ.get("WANDB_NAME", run), "id": os.environ.get("WANDB_RUN_ID", own_id)}
    by_tracker: dict[str, tuple[str, dict[str, Any]]] = {
        # The purge hides the steps that a resume repeats.
        "tensorboard": (os.path.join(name, *map(str, filter(None, given))), {"purge_step": step + 1}),
        "wandb": (project, wandb | {"resume": "allow", "dir": os.environ.get("WANDB_DIR", str(folder))}),
        "mlflow": (project, {"run_name": run, "run_id": known_id}),
        "comet_ml": (project, {"experiment_key": own_id}),
        "clearml": (project, {"task_name": run, "continue_last_task": known_id or False}),
        "trackio": (project, {"name": run, "resume": "allow"}),
        "swanlab": (project, {"experiment_name": run}),
        "aim": (run, {"experiment": project, "run_hash": known_id}),
        # Without `resume` it empties its folder, which by default all runs share.
        "dvclive": (run, {"dir": str(folder / name), "resume": step > 0}),
    }
    return by_tracker.get(name, (run, {}))


def _write_hyperparameters(writer: Any, settings: Mapping[str, Any], monitor: str | None) -> None:
    """Into the run's own events. The writer's `add_hparams` would show them as a second run."""
    from torch.utils.tensorboard.summary import hparams

    flat = {name: json.dumps(value) if isinstance(value, list | dict) else value for name, value in settings.items()}
    for summary in hparams(flat, {f"val/{monitor}" if monitor else "loss": 0}):
        writer.file_writer.add_summary(summary)
