"""What each rank does for a command. The launcher sends one of these functions to its ranks."""

import json
import math
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safedist._cli.building import Builder
from safedist._cli.recipe import Recipe
from safedist._runtime import notices
from safedist._wording import printable
from safedist.errors import SafedistError, SafedistWarning
from safedist.trainer import SafeTrainer


def _build(recipe: Recipe, *, lazy_data: bool = False) -> tuple[Any, Builder]:
    # Every rank reads the same data, and would give the same warnings about it.
    if os.environ.get("RANK", "0") != "0":
        warnings.simplefilter("ignore", SafedistWarning)
    builder = Builder(recipe)
    trainer = builder.trainer(lazy_data=lazy_data)
    if not isinstance(trainer, SafeTrainer):
        raise SafedistError(f"trainer: {type(trainer).__name__} is not a subclass of safedist.SafeTrainer.")
    return trainer, builder


def train(recipe: Recipe, resume: str | None) -> None:
    trainer, builder = _build(recipe)
    scores = trainer.fit(resume=resume)
    if trainer.rank == 0:
        _predict_samples(trainer, getattr(builder.data, "samples", None))
        _print_scores(scores)


def _predict_samples(trainer: Any, samples: Any) -> None:
    from safedist._reporting.report import write_report

    are_paths = isinstance(samples, list | tuple) and all(isinstance(path, str | os.PathLike) for path in samples)
    if not (are_paths and samples) or type(trainer).predict is SafeTrainer.predict:
        return
    folder = Path(trainer.config.output_dir)
    try:
        trainer._predict_into([Path(path) for path in samples], folder / "samples")
        write_report(folder)
    except Exception as error:
        notices.warn(f"the run is saved, but its report has no sample predictions: {type(error).__name__}: {error}")


def evaluate(recipe: Recipe, run: Path, checkpoint: str | None) -> None:
    with _stdout_reserved():
        trainer, _ = _build(recipe)
        trainer._load_run(run, checkpoint)
        scores = trainer.evaluate()
    if trainer.rank == 0:
        _print_scores(scores)


def predict(recipe: Recipe, run: Path, checkpoint: str | None, inputs: list[Path], out: Path) -> None:
    trainer, _ = _build(recipe, lazy_data=True)
    trainer._load_run(run, checkpoint)
    trainer._predict_into(inputs, out)
    print(printable(f"The predictions are in {out}"), file=sys.stderr)


def check(recipe: Recipe, as_json: bool) -> None:
    with _stdout_reserved():
        report = _build(recipe)[0].check()
    print(json.dumps(report.as_dict()) if as_json else printable(str(report)))
    if report.findings:
        raise SystemExit(1)


def record(recipe: Recipe, folder: Path, steps: int) -> None:
    from safedist._diagnosis import verify

    verify.record(_build(recipe)[0], folder, steps)


def compare(recipe: Recipe, folder: Path, steps: int, verdict_file: Path) -> None:
    from safedist._diagnosis import verify

    trainer, _ = _build(recipe)
    verdict = verify.compare(trainer, folder, steps)
    if trainer.rank == 0:
        verdict_file.write_text(json.dumps({"same": verdict.same, "text": verdict.text}))


def _print_scores(scores: dict[str, float]) -> None:
    # JSON has no NaN.
    print(json.dumps({name: score if math.isfinite(score) else None for name, score in scores.items()}), flush=True)


@contextmanager
def _stdout_reserved() -> Iterator[None]:
    """Sends all that is printed to stderr, by C++ too, so that stdout can be piped to a reader of JSON."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
