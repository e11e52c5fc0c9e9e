"""What each rank does with a recipe. A command has the launcher call one of these functions on its ranks."""

import json
import os
import socket
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from safedist._cli.analysis import write_analysis
from safedist._cli.export import export as export_model
from safedist._cli.launch import inspection
from safedist._cli.recipe import data_summary, predicting
from safedist._cli.recipe.building import Builder, early_config
from safedist._cli.recipe.loading import STORED, Recipe
from safedist._cli.recipe.resuming import resumed
from safedist._cli.recipe.storing import StoredRun, read_stored
from safedist._reporting.report import write_report
from safedist._reporting.run_files import SAMPLES, read_data_record, strict
from safedist._runtime import notices, world
from safedist._runtime.communication import broadcast_object, gather_objects
from safedist._runtime.environment import has_other_machines
from safedist._runtime.tuning import keep_freed_memory
from safedist._wording import printable
from safedist.errors import SafedistError, SafedistWarning
from safedist.trainer import SafeTrainer


def _build(recipe: Recipe, *, lazy_data: bool = False) -> Any:
    with _building(recipe):
        return Builder(recipe).trainer(lazy_data=lazy_data)


def _warning_once() -> AbstractContextManager[Any]:
    """Every rank reads the same data, and would give the same warnings about it."""
    is_first = os.environ.get("RANK", "0") == "0"
    return nullcontext() if is_first else warnings.catch_warnings(action="ignore", category=SafedistWarning)


@contextmanager
def _building(recipe: Recipe) -> Iterator[None]:
    """Machines meet before they build. Else the others would wait for minutes on one that lacks a folder or module."""
    config = early_config(recipe, "device", "timeout_seconds")
    # A loader that pins memory before this would open the first GPU on every rank.
    device = world.choose_device(config.device)
    if has_other_machines():
        world.join(device, config.timeout_seconds)
    try:
        with _warning_once():
            yield
    except SafedistError as error:
        if not has_other_machines():
            raise
        raise type(error)(f"{error}\nSeen by rank {world.rank()}, on {socket.gethostname()}.") from None


def train(recipe: Recipe, resume: str | None) -> None:
    if all(recipe.values["run"].get(name) is None for name in ("max_steps", "max_epochs", "max_time")):
        raise SafedistError("the run has no end. Set run.max_steps or run.max_epochs, or run.max_time.")
    # Only here: the allocator of a program that imports safedist is its own.
    if world.choose_device(early_config(recipe, "device").device).type == "cpu":
        keep_freed_memory()
    with _building(recipe):
        if stored := _run_to_resume(recipe, resume):
            recipe = resumed(
                recipe, stored.recipe, stored.folder, early_config(recipe, "resume_settings").resume_settings
            )
            recipe = recipe if resume == "auto" else recipe.with_run(init_from=None)
        builder = Builder(recipe)
        if stored:
            data_summary.tell_changes(builder.data, stored, resuming=True)
        elif source := _run_around(early_config(recipe, "init_from").init_from):
            data_summary.follow(builder.data, source)
        trainer = builder.trainer()
    if trainer.rank == 0 and hasattr(builder.data, "data_summary"):
        trainer._recipe_text += data_summary.describe(builder.data)
        data_summary.keep_record(builder.data, Path(trainer.config.output_dir))
    folder = Path(trainer.config.output_dir)
    earlier = set(folder.glob("checkpoints/step-*"))
    scores = trainer.fit(resume=resume)
    is_as_it_was = earlier == set(folder.glob("checkpoints/step-*")) and (folder / SAMPLES).exists()
    # Rank 0 needs the others' rows of a sharded model.
    with trainer._running():
        if trainer.rank == 0 and not is_as_it_was:
            _predict_samples(trainer, getattr(builder.data, "samples", None))
    if trainer.rank == 0:
        print(json.dumps(strict(scores)), flush=True)


def _run_to_resume(recipe: Recipe, resume: str | None) -> StoredRun | None:
    """`resume` may name the run, or one of its checkpoints."""
    source = early_config(recipe, "output_dir").output_dir if resume == "auto" else resume
    if source is None:
        return None
    path = Path(source).expanduser()
    holders = [folder for folder in path.resolve().parents[:2] if folder.name == "checkpoints"]
    run = holders[0].parent if holders and not (path / STORED).exists() else path
    return _shared(run if (run / STORED).is_file() and any(run.glob("checkpoints/*/manifest.json")) else None)


def _run_around(weights: str | Path | None) -> StoredRun | None:
    """The run that has written these weights, which may be its folder, a checkpoint or a file in either."""
    if weights is None:
        return None
    path = Path(weights).resolve()
    holders = [folder.parent for folder in path.parents[:2] if folder.name == "checkpoints"]
    run = holders[0] if holders else path if path.is_dir() else path.parent
    return _shared(run if (run / STORED).is_file() and read_data_record(run) else None)


def _shared(run: Path | None) -> StoredRun | None:
    """From the first rank that can see it."""
    everyones = gather_objects("the stored recipe", run is not None)
    if not any(everyones):
        return None
    reader = everyones.index(True)
    return broadcast_object("the stored recipe", read_stored(run) if run and world.rank() == reader else None, reader)


def _predict_samples(trainer: Any, samples: Any) -> None:
    are_paths = isinstance(samples, list | tuple) and all(isinstance(path, str | os.PathLike) for path in samples)
    if not (are_paths and samples) or type(trainer).predict is SafeTrainer.predict:
        return
    folder = Path(trainer.config.output_dir)
    try:
        predicting.predict_alone(trainer, [Path(path) for path in samples], folder / SAMPLES)
        write_report(folder)
    except Exception as error:
        notices.warn(f"the run is saved, but its report has no sample predictions: {type(error).__name__}: {error}")


def evaluate(recipe: Recipe, run: Path, checkpoint: str | None, ema: bool, out: Path | None = None) -> None:
    with inspection.stdout_reserved():
        with _building(recipe):
            builder = Builder(recipe)
            data_summary.tell_changes(builder.data, read_stored(run), resuming=False)
            trainer = builder.trainer()
        trainer._load_run(run, checkpoint, ema)
        scores = write_analysis(trainer, out) if out else trainer.evaluate()
    if trainer.rank == 0:
        if out:
            notices.say(f"Each sample's scores and the report are in {out}")
        print(json.dumps(strict(scores)), flush=True)


def predict(recipe: Recipe, run: Path, checkpoint: str | None, ema: bool, inputs: list[Path], out: Path) -> None:
    trainer = _build(recipe, lazy_data=True)
    trainer._load_run(run, checkpoint, ema)
    with _warning_once():
        predicting.predict(trainer, inputs, out)
    if world.rank() == 0:
        notices.say(f"The predictions are in {out}")


def export(recipe: Recipe, run: Path, checkpoint: str | None, ema: bool, out: Path) -> None:
    trainer = _build(recipe, lazy_data=True)
    trainer._load_run(run, checkpoint, ema)
    notices.say(export_model(trainer, out))


def describe_data(recipe: Recipe, as_json: bool, out: Path | None) -> None:
    with inspection.stdout_reserved():
        data = Builder(recipe).data
        summary = data_summary.summary_of(data, full=True)
        drawn = data_summary.draw_samples(data, out) if out else []
    print(json.dumps(summary) if as_json else printable(data_summary.long_form(summary)))
    if out:
        notices.say(f"Drew {len(drawn)} samples with their labels in {out}")


def inspect(recipe: Recipe, function: str, *arguments: Any) -> None:
    inspection.on_fit(function, partial(_fit, recipe), *arguments)


def _fit(recipe: Recipe, take: Callable[[Any], None]) -> None:
    trainer = _build(recipe)
    take(trainer)
    trainer.fit()
