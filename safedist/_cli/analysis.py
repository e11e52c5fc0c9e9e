"""`eval --out`: one pass that scores the whole and each sample, and then the trainer's analysis of its errors."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safedist._reporting import run_files
from safedist._reporting.analysis import KINDS, write_files
from safedist._runtime import world
from safedist._runtime.activity import phase
from safedist._runtime.communication import on_rank
from safedist._runtime.drafts import make_out_folder, writing_to
from safedist.errors import SafedistError


def write_analysis(trainer: Any, out: Path) -> dict[str, float]:
    """Every rank calls this, and gets the scores. Rank 0 writes."""
    owner = type(trainer).__name__
    if not callable(getattr(trainer, "score_samples", None)):
        raise SafedistError(
            f"--out: {owner} has no method score_samples(batch, outputs). Add one that returns a dict of scores for "
            "each sample. `outputs` is what eval_step has returned."
        )

    def score(batch: Any, outputs: Any) -> list[dict[str, Any]]:
        rows = trainer.score_samples(batch, outputs)
        if not isinstance(rows, list) or not all(isinstance(row, Mapping) for row in rows):
            raise SafedistError(f"{owner}.score_samples must return a list, with a dict for each sample.")
        return rows

    on_rank("the folder for the analysis", lambda: _prepare(out))
    scores, sets = trainer._evaluate_samples(score)
    with trainer._running(), phase("analysing the samples"):
        on_rank("the analysis", lambda: _write(trainer, scores, sets, out))
    return scores


def _prepare(out: Path) -> None:
    if (out / run_files.LOG).exists():
        raise SafedistError(f"--out: {out} is a run's folder, and its report would be lost. Give {out / 'eval'}.")
    make_out_folder(out)


def _write(trainer: Any, scores: dict[str, float], sets: dict[str, list[Any]], out: Path) -> None:
    rows: list[dict[str, Any]] = []
    found: dict[str, dict[str, Any]] = {kind: {} for kind in KINDS}
    for prefix, samples in sets.items():
        with world.pretending_to_be_alone(), trainer._inferring():
            own = trainer.analyse(samples) if hasattr(trainer, "analyse") else {}
        for number, row in enumerate(own.get("samples", samples)):
            rows.append({**({"set": prefix.removesuffix("/")} if prefix else {}), "sample": number, **row})
        for kind in KINDS:
            found[kind] |= {f"{prefix}{title}": value for title, value in own.get(kind, {}).items()}
    with writing_to(out, "--out"):
        write_files(out, Path(trainer.config.output_dir).resolve().name, scores, rows, found)
